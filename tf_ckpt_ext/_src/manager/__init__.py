"""CheckpointManager and what it is made of."""
