"""What can be found out about a pipeline without reading it."""
