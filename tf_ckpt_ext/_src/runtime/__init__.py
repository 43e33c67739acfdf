"""The process itself: signals, threads, the garbage collector, workers and warnings."""
