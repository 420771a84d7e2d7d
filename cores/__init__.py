"""Memory cores for ppo_core.py. Each file needs only torch, so you can copy one and make it your own."""
