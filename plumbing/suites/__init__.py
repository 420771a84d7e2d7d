"""A file for each suite of tasks."""
