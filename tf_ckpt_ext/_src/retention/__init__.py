"""Which checkpoints a directory keeps, for the manager and the Saver."""
