"""`rightnet speed`: the benchmark of training."""
