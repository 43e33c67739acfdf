"""tce.warm_start: a client of the restore plan."""
