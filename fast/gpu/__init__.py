"""CUDA graphs of the lessons' own code, and the rollout that keeps a GPU fed."""
