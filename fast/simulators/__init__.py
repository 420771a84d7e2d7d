"""Faster batches of environments that play as the Python ones do."""
