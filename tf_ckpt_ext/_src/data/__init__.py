"""ResumableDataset and `reproducible`, which read a pipeline as a function of seed and epoch."""
