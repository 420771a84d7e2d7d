"""Reads what users have stored: run folders, checkpoints, and the scripts that made them."""
