"""The agent's actions → the task's, as torch modules. The file has an output for each part of a Tuple or Dict."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rightnet.plumbing.action_units import Ranges, action_units
from rightnet.plumbing.actions import action_parts, boxes_of, count_numbers

from .inputs import AsVector, flatten, leaves_of


class Choices(nn.Module):
    """A discrete part, from these columns of the agent's action."""

    start: Tensor

    def __init__(self, space: Any, columns: slice) -> None:
        super().__init__()
        self.space, self.columns = space, columns
        self.register_buffer("start", torch.tensor(np.array(getattr(space, "start", 0), int)))

    def forward(self, actions: Tensor) -> Tensor:
        choices = actions[:, self.columns].long().reshape(-1, *self.space.shape)
        return (choices + self.start).to(dtype_of(self.space))


class Numbers(nn.Module):
    """A Box, from these columns of the agent's action. `units` are for all its numbers."""

    def __init__(self, space: Any, columns: slice, units: list[np.ndarray]) -> None:
        super().__init__()
        self.space, self.columns = space, columns
        middle, radius, shift, slope = (x[columns] for x in units)
        high = space.high if space.dtype.kind == "f" else np.minimum(space.high, np.nextafter(2.0**63, 0))
        numbers = {"middle": middle, "radius": radius, "low": space.low, "high": high}
        for name, x in (numbers | {"shift": shift, "slope": slope} if slope.any() else numbers).items():
            self.register_buffer(name, torch.tensor(np.array(x, float).ravel()))

    def forward(self, actions: Tensor) -> Tensor:
        middle, radius, low, high, *bends = self.buffers()
        x = actions[:, self.columns].double()
        if bends:
            shift, slope = bends
            grown = (shift + slope * x).exp()  # the runtime's own sinh is only for float32
            x = torch.where(slope > 0, (grown - 1 / grown) / 2, x)
        x = middle + radius * x
        x = x if self.space.dtype.kind == "f" else x.round()
        return torch.minimum(torch.maximum(x, low), high).reshape(-1, *self.space.shape).to(dtype_of(self.space))


def dtype_of(space: Any) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, space.dtype)).dtype


class TaskActions(nn.Module):
    """As `to_env_actions` makes them, but in a list of parts."""

    def __init__(self, space: Any, units: tuple[Any, ...]) -> None:
        super().__init__()
        size = count_numbers(space)
        middle, radius = units[:2]
        bends = units[2] if len(units) > 2 else None  # a script of the user's may know no bends
        flat = [np.broadcast_to(np.ravel(x), size) for x in (middle, radius, *(bends or (0, 0)))]
        widths = flat[1] if np.ndim(radius) else action_units(Ranges(boxes_of(space)))[1]
        self.names = [".".join(["action", *map(str, leaf.path)]) for leaf in leaves_of(space)]
        self.parts = nn.ModuleList()
        self.scales: list[Any] = []  # for each part, the half widths by which a difference is judged
        ends = {True: 0, False: size}  # of the numbers and of the choices that have been dealt out
        for part in action_parts(space):
            is_box = isinstance(part, spaces.Box)
            columns = slice(ends[is_box], ends[is_box] + math.prod(part.shape))
            ends[is_box] = columns.stop
            self.parts.append(Numbers(part, columns, flat) if is_box else Choices(part, columns))
            self.scales.append(widths[columns].reshape(part.shape) if is_box else 0)

    def forward(self, actions: Tensor) -> list[Tensor]:
        return [part(flatten(actions)) for part in self.parts]


class ShownAction(nn.Module):
    """The parts of an action as one vector, for --observe-action."""

    def __init__(self, script: Any, space: Any) -> None:
        super().__init__()
        self.readers = nn.ModuleList(AsVector(script, part) for part in action_parts(space))

    def forward(self, parts: list[Tensor]) -> Tensor:
        return torch.cat([read(part) for read, part in zip(self.readers, parts)], 1)


def nested(space: Any, parts: Iterator[Any]) -> Any:
    """The parts, in the space's Tuples and Dicts."""
    if isinstance(space, spaces.Dict):
        return {key: nested(part, parts) for key, part in space.items()}
    return tuple(nested(part, parts) for part in space) if isinstance(space, spaces.Tuple) else next(parts)
