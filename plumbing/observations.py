"""Turns a task's observations into the network's inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from .actions import discrete_range
from .companions import diagnose
from .errors import UsageError
from .lesson import Args, Tensors
from .masks import legal_actions
from .statistics import FeatureStats, standardise


class Observer:
    """Turns raw observations into the agent's: split into parts, masked, normalised, and stacked on the last axis."""

    def __init__(self, args: Args, vector: Any) -> None:
        self.args, self.space, self.actions = args, vector.single_observation_space, vector.single_action_space
        self.frozen = False
        tasks: Any = vector.envs if isinstance(vector, gym.vector.SyncVectorEnv) else []
        first = vector.reset(seed=0)[0] if tasks else vector.observation_space.sample()
        can_mask = tasks and args.action_mask and not isinstance(self.actions, spaces.Box)
        self.maskers = tasks if can_mask and tasks[0].legal() is not None else []
        parts = split_observations(self.space, first, args.gym_id)
        size = parts.pop("vector").shape[1] if "vector" in parts else 0
        diagnose("check_masked_indices", args, size)
        self.stats, self.image_stats = FeatureStats((size,)), {}
        for name, (image, *_) in parts.items():
            large = min(image.shape[:2]) >= 36
            picture = large and image.dtype == np.uint8 and np.ptp(image) >= getattr(self.space, "contrast", 64)
            if args.norm_images or not picture:  # for a picture, dividing by 255 will do
                pooled = (0, 1, 2) if args.norm_images else (0, 1) if large else ()
                self.image_stats[name] = FeatureStats(image.shape, pooled)
        self.last = np.zeros((args.num_envs, spaces.flatdim(self.actions) * args.observe_action + args.observe_reward))
        self.last_stats = FeatureStats(self.last.shape[1:])
        parts = self.frames(first, np.ones(args.num_envs, bool), learn=False)
        self.stacks = {name: np.tile(x, args.frame_stack) for name, x in parts.items()}

    def remember(self, actions: np.ndarray, reward: np.ndarray) -> None:
        """For --observe-action and --observe-reward, which show these with the next observation."""
        if self.last.size:
            shown: Any = [[spaces.flatten(self.actions, x) for x in actions]] if self.args.observe_action else []
            self.last = np.column_stack(shown + ([reward] if self.args.observe_reward else []))
            if not self.frozen:
                self.last_stats.update(self.last)

    def frames(self, raw: Any, starts: np.ndarray, learn: bool) -> dict[str, np.ndarray]:
        parts = split_observations(self.space, raw, self.args.gym_id, float)
        if self.args.masked_indices:
            parts["vector"][:, self.args.masked_indices] = 0
        for name, x in parts.items():
            check_finite(x, "observation")
            if stats := self.stats if name == "vector" else self.image_stats.get(name):
                if learn:
                    stats.update(x)
                x = standardise(stats, x, self.args.norm_obs or (self.args.norm_images and name != "vector"))
            parts[name] = x if x.dtype == np.uint8 else x.astype(np.float32)
        if self.last.size:
            last = ~starts[:, None] * standardise(self.last_stats, self.last, self.args.norm_obs)
            parts["vector"] = np.hstack([parts.get("vector", last[:, :0]), last], dtype=np.float32)
        masks = [task.legal() for task in self.maskers]
        return parts | ({"mask": legal_actions(self.actions, masks)} if masks else {})

    def __call__(self, raw: Any, starts: np.ndarray, keep: bool = True) -> Tensors:
        """With `keep` off this is only a look ahead, which leaves the stacks and the statistics as they were."""
        parts = self.frames(raw, starts, learn=keep and not self.frozen)
        for name, frame in parts.items() if self.args.frame_stack > 1 else ():
            parts[name] = x = np.roll(self.stacks[name], -frame.shape[-1])  # as one flat array, which is far faster
            x[starts], x[..., -frame.shape[-1] :] = 0, frame
        if keep:
            self.stacks = parts
        return {name: torch.from_numpy(x) for name, x in parts.items()}


def split_observations(space: gym.Space, batch: Any, gym_id: str, dtype: Any = np.float32) -> dict[str, np.ndarray]:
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
            parts[f"image{len(parts)}"] = np.array(image, np.uint8 if pixels else dtype, order="C")
        elif isinstance(leaf, (spaces.Box, spaces.MultiBinary)):
            vector.append(x.reshape(len(x), -1))
        elif isinstance(leaf, (spaces.Discrete, spaces.MultiDiscrete)):
            first, options = discrete_range(leaf)
            vector.append(np.zeros((len(x), options.sum()), np.float32))
            np.put_along_axis(vector[-1], x.reshape(len(x), -1) - first + options.cumsum() - options, 1, axis=1)
        else:
            raise UsageError(f"--gym-id {gym_id} observes {leaf}: wrap it to show a Box or discrete values instead")
    return parts | ({"vector": np.concatenate(vector, 1, dtype=dtype)} if vector else {})


def leaves(space: Any, batch: Any) -> Iterator[tuple[gym.Space, Any]]:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, batch[key])
    elif type(space).__name__ != "MissionSpace":  # MiniGrid's instruction is text, which no network here reads
        yield space, batch


def check_finite(batch: np.ndarray, what: str) -> None:
    if batch.dtype.kind == "f" and np.count_nonzero(np.isfinite(batch)) < batch.size:
        where = np.argwhere(~np.isfinite(batch))[0]
        entry = f" at index {where[1:].tolist()}" if batch.ndim > 1 else ""
        raise UsageError(f"environment {where[0]} returned a non-finite {what}: {batch[*where]}{entry}")
