"""Dataset snapshots that are saved atomically and validated when loaded."""
