"""Tasks that are a whole batch already: a Gymnasium VectorEnv, in NumPy, torch or JAX."""
