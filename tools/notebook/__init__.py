"""Sweeps, advice and reports as functions, for tasks and cores that a notebook defines."""
