"""The object graph: which objects a checkpoint reaches, and what each of them is."""
