"""Playing a trained agent, or one that is still in training."""
