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
    low = np.clip(space.low.astype(float), -1e30, 1e30)
    high = np.clip(space.high.astype(float), -1e30, 1e30)
    is_open = np.maximum(-low, high) == 1e30
    middle = np.where(is_open, np.clip(0, low + 1, high - 1), (high + low) / 2)
    radius = np.where(is_open, 1, (high - low) / 2)
    return middle, radius


def to_env_actions(space: Any, actions: Tensor, units: tuple[Any, Any] = (0, 1)) -> np.ndarray:
    """The policy's actions as the task takes them. `units` are those of `action_units`."""
    batch = actions.cpu().numpy().reshape(len(actions), *space.shape)
    if not isinstance(space, spaces.Box):
        return (batch + getattr(space, "start", 0)).astype(space.dtype)
    require(bool(np.isfinite(batch).all()), "the policy gave a non-finite action: lower --learning-rate")
    middle, radius = units
    batch = middle + radius * batch
    if space.dtype.kind != "f":
        batch = batch.round()
    return batch.clip(space.low, space.high).astype(space.dtype)
