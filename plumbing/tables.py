"""Lets the scripts whose networks take a vector play tables and boards of any rank."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SCRIPTS = ("sac", "cql", "dreamer", "maml", "mbmpo")


def leaves(space: Any, batch: Any) -> Iterator[tuple[gym.Space, Any]]:
    """The innermost spaces, each with its part of the batch. Any Box but a picture is flattened."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, batch[key])
    elif isinstance(space, spaces.Box) and len(space.shape) > 1 and not has_picture_size(space):
        yield space, np.reshape(batch, (len(batch), -1))
    elif type(space).__name__ != "MissionSpace":  # MiniGrid's instruction is text, which no network here reads
        yield space, batch


def has_picture_size(space: spaces.Box) -> bool:
    """Whether two of its sides have 36 entries or more."""
    return sorted(space.shape)[-2] >= 36
