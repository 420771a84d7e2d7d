"""What a run needs of its machine, and what it records of it."""
