"""Saver and what it is made of."""
