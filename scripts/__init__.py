"""The commands, a few lines each, and `policy`, which loads a trained agent."""
