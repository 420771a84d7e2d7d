"""Turns a task's observations into the network's inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from .actions import discrete_range
from .errors import UsageError, require
from .lesson import Args, Tensors


class Observer:
    """Turns raw observations into the agent's: split into parts, masked, normalised, and stacked on the last axis."""

    def __init__(self, args: Args, vector: gym.vector.VectorEnv) -> None:
        self.args, self.space = args, vector.single_observation_space
        parts = split_observations(self.space, vector.observation_space.sample(), args.gym_id)
        size = parts["vector"].shape[1] if "vector" in parts else 0
        fix = f"choose from 0 to {size - 1}" if size else "this task shows only images, so drop the flag"
        for index in args.masked_indices:
            require(0 <= index < size, f"--masked-indices {index} is out of range: {fix}")
        self.stats, self.frozen = RunningStats((size,)), False
        images = [name for name in parts if name != "vector" and args.norm_images]
        self.image_stats = {name: RunningStats(parts[name].shape[1:]) for name in images}
        parts |= {name: parts[name].astype(np.float32) for name in images}
        self.stacks = {name: np.tile(x, args.frame_stack) for name, x in parts.items()}

    def __call__(self, raw: Any, starts: np.ndarray, keep: bool = True) -> Tensors:
        """With `keep` off this is only a look ahead, which leaves the stacks and the statistics as they were."""
        parts = split_observations(self.space, raw, self.args.gym_id)
        if self.args.masked_indices:
            parts["vector"][:, self.args.masked_indices] = 0
        for name, x in parts.items():
            check_finite(x, "observation")
            if stats := self.stats if name == "vector" and self.args.norm_obs else self.image_stats.get(name):
                if keep and not self.frozen:
                    stats.update(x)
                x = stats.scale(x - stats.mean).astype(np.float32)
            if self.args.frame_stack > 1:
                frame, newest = x, x.shape[-1]
                x = np.roll(self.stacks[name], -newest)  # as one flat array, which is far faster than along the axis
                x[starts], x[..., -newest:] = 0, frame
            parts[name] = x
        if keep:
            self.stacks = parts
        return {name: torch.from_numpy(x) for name, x in parts.items()}


class RunningStats:
    """The mean and deviation of each feature, over all batches so far (Chan et al.'s parallel update)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.mean, self.var, self.count = np.zeros(shape), np.ones(shape), 1e-4

    def scale(self, x: np.ndarray) -> np.ndarray:
        """Divide by the deviation, and clip to ±10. An image's pixels share one, as most hardly ever change."""
        var = self.var.mean() if self.var.ndim > 1 else self.var
        return np.minimum(np.maximum(x / np.sqrt(var + 1e-8), -10), 10)

    def update(self, batch: np.ndarray) -> None:
        total, deviations = self.count + len(batch), batch - self.mean
        shift = deviations.sum(0) / total
        self.var = (self.count * self.var + np.square(deviations).sum(0)) / total - np.square(shift)
        self.mean, self.count = self.mean + shift, total

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self.mean.tolist(), "var": self.var.tolist(), "count": self.count}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.mean, self.var, self.count = np.array(saved["mean"]), np.array(saved["var"]), saved["count"]


def split_observations(space: gym.Space, batch: Any, gym_id: str) -> dict[str, np.ndarray]:
    """Copy a batch into its images, channels last, and one float vector of all the rest, discrete values one-hot."""
    parts: dict[str, np.ndarray] = {}
    vector = []
    for leaf, x in leaves(space, batch):
        pixels = isinstance(leaf, spaces.Box) and x.ndim > 2 and x.dtype == np.uint8 and leaf.high.max() == 255
        if pixels and x.ndim == 5:  # colour frames that the environment has stacked itself
            x = np.concatenate(x.swapaxes(0, 1), -1)
        if isinstance(leaf, spaces.Box) and (x.ndim == 4 or (pixels and x.ndim == 3)):
            image = x[..., None] if x.ndim == 3 else x
            a, b, c = image.shape[1:]  # the channels are the axis beside a square, or else the shorter of a and c
            image = np.moveaxis(image, 1, 3) if x.ndim == 4 and a != b and (b == c or a < c) else image
            parts[f"image{len(parts)}"] = np.array(image, np.uint8 if pixels else np.float32, order="C")
        elif isinstance(leaf, (spaces.Box, spaces.MultiBinary)):
            vector.append(x.reshape(len(x), -1))
        elif isinstance(leaf, (spaces.Discrete, spaces.MultiDiscrete)):
            first, options = discrete_range(leaf)
            vector.append(np.zeros((len(x), options.sum()), np.float32))
            np.put_along_axis(vector[-1], x.reshape(len(x), -1) - first + options.cumsum() - options, 1, axis=1)
        else:
            raise UsageError(f"--gym-id {gym_id} observes {leaf}: wrap it to show a Box or discrete values instead")
    return parts | ({"vector": np.concatenate(vector, 1, dtype=np.float32)} if vector else {})


def leaves(space: Any, batch: Any) -> Iterator[tuple[gym.Space, Any]]:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, batch[key])
    else:
        yield space, batch


def check_finite(batch: np.ndarray, what: str) -> None:
    if batch.dtype.kind == "f" and np.count_nonzero(np.isfinite(batch)) < batch.size:
        where = np.argwhere(~np.isfinite(batch))[0]
        entry = f" at index {where[1:].tolist()}" if batch.ndim > 1 else ""
        raise UsageError(f"environment {where[0]} returned a non-finite {what}: {batch[*where]}{entry}")
