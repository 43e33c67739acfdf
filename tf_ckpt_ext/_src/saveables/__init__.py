"""The state of one object as tensors: how it is read, and how it is assigned."""
