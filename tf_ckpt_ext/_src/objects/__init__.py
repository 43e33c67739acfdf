"""Object-based checkpoints: what Checkpoint and CheckpointManager are made of."""
