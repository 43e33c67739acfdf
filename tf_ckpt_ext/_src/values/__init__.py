"""Plain Python values and random generators: how they are encoded, and put back in place."""
