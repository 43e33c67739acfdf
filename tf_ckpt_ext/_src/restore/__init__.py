"""The one restore: match, plan, check, read, assign."""
