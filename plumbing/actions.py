"""The action spaces, as the agent and as the task see them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from .errors import require


def discrete_range(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first value and the number of values of each choice in a Discrete, MultiDiscrete or MultiBinary space."""
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(math.prod(space.shape), int), np.full(math.prod(space.shape), 2)
    options = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(space.start).astype(int), np.ravel(options).astype(int)


def to_env_actions(space: Any, actions: Tensor) -> np.ndarray:
    batch = actions.cpu().numpy().reshape(len(actions), *space.shape)
    if isinstance(space, spaces.Box):
        require(bool(np.isfinite(batch).all()), "the policy gave a non-finite action: lower --learning-rate")
        batch = batch if space.dtype.kind == "f" else batch.round()
        return batch.clip(space.low, space.high).astype(space.dtype)
    return (batch + getattr(space, "start", 0)).astype(space.dtype)
