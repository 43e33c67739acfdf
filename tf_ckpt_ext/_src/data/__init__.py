"""tf.data: iterator state, pipeline descriptions, resumable datasets and snapshots."""
