"""Optional fast paths. Each has a plain definition elsewhere, and every script is correct without them."""
