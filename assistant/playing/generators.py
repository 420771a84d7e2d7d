"""Keeps a tool's use of the global random generators from reaching its caller."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def own_generators(seed: int) -> Iterator[int]:
    """Seed the global generators for the block, and put them back after it. Gives a seed that any task takes."""
    seed, python_state, numpy_state = seed % 2**31, random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed | 2**63)  # as `seed_torch` does, which would reach the GPUs too
            yield seed
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
