"""The bounds of a Box action, for the scripts whose policies are squashed to [-1, 1]."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SCRIPTS = ("sac", "cql", "dreamer")


def has_bounds(space: gym.Space) -> bool:
    """Whether this is a Box with finite bounds. Many tasks write the largest float where they mean no bound."""
    return isinstance(space, spaces.Box) and bool(np.all(space.low > -1e30) and np.all(space.high < 1e30))


def bounds_for_step(envs: Any) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest actions to give `envs.step`: ±1 if that stretches them itself, and else the task's."""
    space = envs.action_space
    if envs.args.rescale_actions:
        return -np.ones(space.shape), np.ones(space.shape)
    return space.low, space.high
