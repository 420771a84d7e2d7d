"""Finds the mistakes in a user's task, and says how it is played."""
