"""A bare tf.data iterator's state, as a saveable and as a string."""
