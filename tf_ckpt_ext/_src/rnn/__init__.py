"""RNN cell wrappers that leave no trace in a checkpoint's structure."""
