"""The action spaces, as the agent and as the task see them.

The agent's action is one flat row: the numbers of every Box in the space, and then the choices of its discrete parts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from .action_units import in_task_units
from .errors import require


def action_parts(space: Any) -> list[Any]:
    """The innermost spaces of a Tuple or a Dict, or else the space itself."""
    if not isinstance(space, (spaces.Tuple, spaces.Dict)):
        return [space]
    parts = space.values() if isinstance(space, spaces.Dict) else space
    return [inner for part in parts for inner in action_parts(part)]


def boxes_of(space: Any) -> list[spaces.Box]:
    return [part for part in action_parts(space) if isinstance(part, spaces.Box)]


def count_numbers(space: Any) -> int:
    return sum(box.low.size for box in boxes_of(space))


def count_options(space: Any) -> list[int]:
    """For each choice in the space's discrete parts."""
    discrete = [part for part in action_parts(space) if not isinstance(part, spaces.Box)]
    return [count for part in discrete for count in discrete_range(part)[1].tolist()]


def discrete_range(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first value and the number of values of each choice in a Discrete, MultiDiscrete or MultiBinary space."""
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(math.prod(space.shape), int), np.full(math.prod(space.shape), 2)
    options = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(space.start).astype(int), np.ravel(options).astype(int)


def to_env_actions(space: Any, actions: Tensor, units: tuple[Any, ...] = (0, 1, None)) -> Any:
    """The policy's actions as a batch of tasks takes them. `units` are those of `action_units`."""
    batch = actions.cpu().numpy().reshape(actions.shape[0], -1)
    if isinstance(space, spaces.Box):
        return as_part(space, in_task_units(batch, units))
    if space.shape is not None:  # only a Tuple or a Dict has none
        return as_part(space, batch)
    numbers, choices = np.split(batch, [count_numbers(space)], axis=1)
    return assemble(space, iter(in_task_units(numbers, units).T), iter(choices.astype(int).T))


def assemble(space: Any, numbers: Iterator[np.ndarray], choices: Iterator[np.ndarray]) -> Any:
    """Deal the columns of a batch out to the parts of a space."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(part, numbers, choices) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(part, numbers, choices) for part in space)
    columns = numbers if isinstance(space, spaces.Box) else choices
    return as_part(space, np.column_stack([next(columns) for _ in range(math.prod(space.shape))]))


def as_part(space: Any, batch: np.ndarray) -> np.ndarray:
    """[B, entries] → values of a space that has no parts."""
    batch = batch.reshape(len(batch), *space.shape)
    if not isinstance(space, spaces.Box):
        return (batch + getattr(space, "start", 0)).astype(space.dtype)
    is_finite = np.count_nonzero(np.isfinite(batch)) == batch.size
    require(is_finite, "the policy gave a non-finite action: lower --learning-rate")
    if space.dtype.kind == "f":
        return np.minimum(np.maximum(batch, space.low), space.high).astype(space.dtype)
    highest = np.minimum(space.high, np.nextafter(2.0**63, 0))  # as a float, the largest int64 rounds up and overflows
    return batch.round().clip(space.low, highest).astype(space.dtype)
