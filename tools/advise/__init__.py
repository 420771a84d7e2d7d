"""`rightnet advise`: which network suits a task, found within a given time."""
