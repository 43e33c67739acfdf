"""Builds a pipeline again as a function of a seed and an epoch."""
