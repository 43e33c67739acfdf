"""What to save: specs, saveables and the object graph."""
