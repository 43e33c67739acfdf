"""The one save: collect, capture, write, commit."""
