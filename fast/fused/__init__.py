"""Imitations of a whole rollout, update or step of the environments, for small networks on a CPU."""
