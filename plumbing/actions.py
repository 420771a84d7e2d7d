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


def action_units(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The middle and half the width of each entry's range. An open range counts as 2 wide, as near 0 as it can be."""
    low, high = (np.clip(bound.astype(float), -1e30, 1e30) for bound in (space.low, space.high))
    is_open = np.maximum(-low, high) == 1e30
    return np.where(is_open, np.clip(0, low + 1, high - 1), (high + low) / 2), np.where(is_open, 1, (high - low) / 2)


def to_env_actions(space: Any, actions: Tensor, units: tuple[Any, Any] = (0, 1)) -> np.ndarray:
    batch = actions.cpu().numpy().reshape(len(actions), *space.shape)
    if isinstance(space, spaces.Box):
        require(bool(np.isfinite(batch).all()), "the policy gave a non-finite action: lower --learning-rate")
        batch = units[0] + units[1] * batch
        return (batch if space.dtype.kind == "f" else batch.round()).clip(space.low, space.high).astype(space.dtype)
    return (batch + getattr(space, "start", 0)).astype(space.dtype)
