"""Faster batches of environments that play as the Python ones do."""

from .batches import accelerate

__all__ = ["accelerate"]
