"""Name-based checkpoints: what Saver is made of."""
