"""tce.fit: a client of CheckpointManager and ResumableDataset."""
