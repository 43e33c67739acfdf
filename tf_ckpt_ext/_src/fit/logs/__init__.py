"""The callbacks' files, which a resume takes back to its checkpoint."""
