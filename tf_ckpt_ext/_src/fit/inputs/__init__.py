"""The kinds of training data, each as a source of batches with an exact position."""
