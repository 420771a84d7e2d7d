"""A script's frozen Observer as torch modules, which can go into an exported graph.

No rule of scaling is written here. Each number is read off the script's own functions, also an edited script's.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

RESERVED = ("state", "reward", "action", "next_state")
FAR = 1e300


class Leaf(NamedTuple):
    """One array of an observation."""

    path: tuple[Any, ...]  # the keys and places that lead to it
    space: Any

    @property
    def name(self) -> str:
        """Of its input: `obs`, a Dict's key, or such as `arm.angle` and `obs.0`."""
        words = [*map(str, self.path)]
        is_key = self.path and isinstance(self.path[0], str) and ".".join(words) not in (*RESERVED, "")
        return ".".join(words if is_key else ["obs", *words])

    def of(self, obs: Any) -> np.ndarray:
        for key in self.path:
            obs = obs[key]
        return np.asarray(obs, self.space.dtype).reshape(self.space.shape)


def leaves_of(space: Any, path: tuple[Any, ...] = ()) -> Iterator[Leaf]:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves_of(part, (*path, key))
    elif type(space).__name__ != "MissionSpace":  # text, which no network here reads
        yield Leaf(path, space)


class Scale(nn.Module):
    """A frozen normaliser. For each entry it is a straight line between two limits, in float64.

    The lines are read off the script's own `standardise`.
    """

    def __init__(self, script: Any, stats: Any, wanted: bool, entries: Any = ...) -> None:
        super().__init__()
        centre = np.array(stats.mean, float)

        def scaled(x: Any) -> np.ndarray:
            with np.errstate(over="ignore"):
                return script.standardise(stats, np.broadcast_to(x, centre.shape)[None], wanted)[0]

        low, level, high = scaled(-FAR), scaled(centre), scaled(FAR)
        slope = np.zeros_like(centre)
        for power in range(-300, 301, 4):  # the farthest point that is not clipped gives the most digits
            x = centre + 2.0**power
            y = scaled(x)
            np.divide(y - level, x - centre, out=slope, where=(y < high) & (x > centre))
        if not np.any(slope != 1) and np.array_equal(level, centre):
            centre, level = np.zeros_like(centre), np.zeros_like(centre)  # left as they are, to the last digit
        for name, x in {"centre": centre, "slope": slope, "level": level, "low": low, "high": high}.items():
            same = np.ndim(x) > 1 and not np.ptp(x)  # an image's limits would only swell the file
            self.register_buffer(name, torch.tensor(x.flat[0] if same else x[entries], dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        centre, slope, level, low, high = self.buffers()
        return torch.minimum(torch.maximum((x.double() - centre) * slope + level, low), high).float()


class AsVector(nn.Module):
    """Values of a space [B, ...] → [B, n] float64. Discrete ones become one-hot."""

    choice: Tensor
    value: Tensor

    def __init__(self, script: Any, space: Any) -> None:
        super().__init__()
        self.is_discrete = isinstance(space, (spaces.Discrete, spaces.MultiDiscrete))
        if self.is_discrete:
            first, options = script.discrete_range(space)
            values = np.concatenate([start + np.arange(count) for start, count in zip(first, options)])
            self.register_buffer("choice", torch.tensor(np.repeat(np.arange(len(options)), options)))
            self.register_buffer("value", torch.tensor(values))

    def forward(self, x: Tensor) -> Tensor:
        if self.is_discrete:
            return (flatten(x).long().index_select(1, self.choice) == self.value).double()
        return flatten(x).double()


def flatten(x: Tensor) -> Tensor:
    return x.flatten(1) if x.ndim > 1 else x[:, None]


class Image(nn.Module):
    """Puts the channels last. `shape` is the one that the script gives the image."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 5:  # colour frames that the environment has stacked itself
            if (*x.shape[3:], x.shape[1] * x.shape[2]) == self.shape:  # their channels come first
                return x.flatten(1, 2).permute(0, 2, 3, 1)
            x = x.permute(0, 2, 3, 1, 4).flatten(3)
        if x.ndim == 3:
            return x[..., None]
        return x if x.shape[1:] == self.shape else x.permute(0, 2, 3, 1)


class Frames(nn.Module):
    """The arrays of an observation → its images and its vector, masked and normalised."""

    def __init__(self, script: Any, observer: Any) -> None:
        super().__init__()
        args = observer.args
        layout = {"joins": args.join_frames} if hasattr(args, "join_frames") else {}  # a user's script may lack it
        self.names: list[str] = []  # of the part that each array goes into
        self.readers = nn.ModuleList()
        self.scales = nn.ModuleDict()
        for leaf in leaves_of(observer.space):
            blank = np.broadcast_to(getattr(leaf.space, "start", 0), (1, *leaf.space.shape)).astype(leaf.space.dtype)
            ((kind, part),) = script.split_observations(leaf.space, blank, args.gym_id, **layout).items()
            images = sum(name != "vector" for name in self.names)
            self.names.append(kind if kind == "vector" else f"image{images}")
            self.readers.append(AsVector(script, leaf.space) if kind == "vector" else Image(part.shape[1:]))
        self.are_bytes = {name: stack.dtype == np.uint8 for name, stack in observer.stacks.items()}  # for the network
        for name, stats in observer.image_stats.items():
            if not self.are_bytes[name]:
                self.scales[name] = Scale(script, stats, args.norm_obs or args.norm_images)
        if "vector" in self.names:
            self.scales["vector"] = Scale(script, observer.stats, args.norm_obs)
        hidden = np.isin(np.arange(observer.stats.mean.size), args.masked_indices)
        self.register_buffer("hidden", torch.tensor(hidden) if hidden.any() else None)

    def joined(self, arrays: list[Tensor]) -> dict[str, Tensor]:
        read = [(name, reader(x)) for name, reader, x in zip(self.names, self.readers, arrays)]
        parts = {name: x for name, x in read if name != "vector"}
        if "vector" in self.names:
            parts["vector"] = torch.cat([x for name, x in read if name == "vector"], 1)
        return parts

    def masked(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.hidden is None:
            return parts
        return parts | {"vector": torch.where(self.get_buffer("hidden"), 0, parts["vector"])}

    def scaled(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        parts = parts | {name: scale(parts[name]) for name, scale in self.scales.items()}
        return {name: x if self.are_bytes[name] else x.float() for name, x in parts.items()}

    def forward(self, arrays: list[Tensor]) -> dict[str, Tensor]:
        return self.scaled(self.masked(self.joined(arrays)))
