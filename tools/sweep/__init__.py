"""`rightnet sweep`: architectures, tasks and seeds, on this machine or on Ray."""
