"""Where state goes. This layer knows names, tensors and paths, and nothing of models."""
