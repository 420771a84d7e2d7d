"""The processes behind --env-workers. A run meets their environments as if they were its own."""
