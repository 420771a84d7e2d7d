"""Turns a task's observations into the network's inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from .actions import boxes_of, count_options, discrete_range
from .errors import UsageError, require
from .lesson import Args, Tensors
from .masks import legal_actions
from .private_keys import actors_space, find_privileged
from .seam import faster
from .statistics import RobustStats, RunningStats, standardise


class Observer:
    """Turns raw observations into the agent's: split into parts, masked, normalised, and stacked on the last axis.

    The parts are "vector", "image0", "image1" and so on, the action "mask", and what is "privileged" for a critic, as
    far as the task has them.
    """

    blank: float = 0  # what is shown of the time before an episode

    def __init__(self, args: Args, vector: Any) -> None:
        self.args = args
        self.space = actors_space(vector.single_observation_space, args)
        self.actions = vector.single_action_space
        self.frozen = False  # whether the statistics stay as they are, as for a trained agent
        self.normalise = faster(normalise, args)

        is_python = isinstance(vector, gym.vector.SyncVectorEnv) or hasattr(vector, "rows")  # which may have masks
        first = vector.reset(seed=0)[0] if is_python else vector.observation_space.sample()
        can_mask = is_python and args.action_mask and count_options(self.actions)
        tasks = (getattr(vector, "rows", None) or vector.envs) if can_mask else []
        self.maskers = tasks if tasks and tasks[0].legal() is not None else []

        parts = self.split(first, np.float32)
        size = parts.pop("vector").shape[1] if "vector" in parts else 0
        check_masked_indices(args, size)
        boxes = boxes_of(self.space)
        self.allows_inf = not all(box.is_bounded() for box in boxes)
        has_numbers = any(box.dtype != bool for box in boxes)  # flags and one-hot values have no outliers
        self.stats = (RobustStats if has_numbers else RunningStats)((size,))
        self.image_stats = {}
        for name, images in parts.items():
            kind = RobustStats if has_numbers and images.dtype != np.uint8 else RunningStats
            if args.norm_images:
                self.image_stats[name] = kind(images[0].shape, pooled=(0, 1, 2))
            elif args.rescale_obs and not self.is_picture(images[0]):
                self.image_stats[name] = kind(images[0].shape, pooled=(0, 1) if is_large(images[0]) else ())

        # The last action and reward, for --observe-action and --observe-reward.
        width = spaces.flatdim(self.actions) * args.observe_action + args.observe_reward
        self.last = np.zeros((args.num_envs, width))
        self.last_stats = RobustStats((width,))

        frames = self.frames(first, np.ones(args.num_envs, bool), learn=False)
        self.stacks = {name: np.tile(frame, args.frame_stack) for name, frame in frames.items()}
        self.privileged = find_privileged(self, vector, first)

    def split(self, raw: Any, dtype: Any = float) -> dict[str, np.ndarray]:
        return split_observations(self.space, raw, self.args.gym_id, dtype, self.args.join_frames)

    def is_picture(self, image: np.ndarray) -> bool:
        """A picture needs no statistics. The network divides it by 255."""
        contrast = getattr(self.space, "contrast", 64)
        return bool(is_large(image) and image.dtype == np.uint8 and np.ptp(image) >= contrast)

    def remember(self, actions: Any, reward: np.ndarray) -> None:
        """Keep the action and the reward, if the next observation is to show them."""
        if not self.last.size:
            return
        columns: list[Any] = []
        if self.args.observe_action:
            columns += [as_columns(part, x) for part, x in leaves(self.actions, actions)]
        if self.args.observe_reward:
            columns.append(reward)
        self.last = np.column_stack(columns).astype(float)
        if not self.frozen:
            self.last_stats.update(self.last)

    def frames(self, raw: Any, starts: np.ndarray, learn: bool) -> dict[str, np.ndarray]:
        """One step's parts, before they are stacked."""
        args = self.args
        parts = self.split(raw)
        if args.masked_indices:
            parts["vector"][:, args.masked_indices] = 0
        for name, x in parts.items():
            if name == "vector":
                parts[name] = self.show(self.stats, x, learn, args.norm_obs)
            else:
                parts[name] = self.show(self.image_stats.get(name), x, learn, args.norm_obs or args.norm_images)
        if self.last.size:
            last = self.show(self.last_stats, self.last, False, args.norm_obs)
            last[starts] = self.blank
            columns = [parts["vector"], last] if "vector" in parts else [last]
            parts["vector"] = np.hstack(columns)
        if self.maskers:
            parts["mask"] = legal_actions(self.actions, [task.legal() for task in self.maskers])
        return parts

    def show(self, stats: Any, x: np.ndarray, learn: bool, wanted: bool) -> np.ndarray:
        return self.normalise(stats, x, learn, wanted, self.allows_inf)

    def __call__(self, raw: Any, starts: np.ndarray, keep: bool = True) -> Tensors:
        """With `keep` off this is only a look ahead, which leaves the stacks and the statistics as they were."""
        parts = self.frames(raw, starts, learn=keep and not self.frozen)
        if self.args.frame_stack > 1:
            parts = {name: pushed(self.stacks[name], frame, starts, self.blank) for name, frame in parts.items()}
        if keep:
            self.stacks = parts
        if self.privileged and not self.frozen:  # a trained agent needs no critic
            parts = parts | {"privileged": self.privileged(raw, learn=keep)}
        return {name: torch.from_numpy(x) for name, x in parts.items()}


def is_large(image: np.ndarray) -> bool:
    return min(image.shape[:2]) >= 36


def check_masked_indices(args: Args, size: int) -> None:
    fix = f"choose from 0 to {size - 1}" if size else "this task shows only images, so drop the flag"
    for index in args.masked_indices:
        require(0 <= index < size, f"--masked-indices {index} is out of range: {fix}")


def normalise(stats: Any, x: np.ndarray, learn: bool, wanted: bool, allows_inf: bool) -> np.ndarray:
    """One part of an observation as the network takes it: in float32, or a picture's bytes. That has no `stats`."""
    check_observation(x, allows_inf and wanted and bool(stats))
    if stats:
        if learn:
            stats.update(x)
        x = standardise(stats, x, wanted)
    return x if x.dtype == np.uint8 else x.astype(np.float32)


def pushed(stack: np.ndarray, frame: np.ndarray, starts: np.ndarray, blank: float) -> np.ndarray:
    """A new stack, with this frame as its latest. An episode begins with a blank one."""
    width = frame.shape[-1]
    stack = np.roll(stack, -width)  # as one flat array, which is far faster
    stack[starts] = blank if stack.dtype.kind == "f" else 0
    stack[..., -width:] = frame
    return stack


def split_observations(
    space: gym.Space, batch: Any, gym_id: str, dtype: Any = np.float32, joins: bool = True
) -> dict[str, np.ndarray]:
    """Copy a batch into its images, and one float vector of all the rest, with discrete values one-hot."""
    if isinstance(space, spaces.Box) and len(space.shape) == 1:
        return {"vector": np.array(batch, dtype)}
    parts: dict[str, np.ndarray] = {}
    vectors = []
    for leaf, x in leaves(space, batch):
        if isinstance(leaf, spaces.Box) and (image := as_image(leaf, x, dtype, joins)) is not None:
            parts[f"image{len(parts)}"] = image
        elif isinstance(leaf, (spaces.Box, spaces.MultiBinary, spaces.Discrete, spaces.MultiDiscrete)):
            vectors.append(as_columns(leaf, x))
        else:
            raise UsageError(f"--gym-id {gym_id} observes {leaf}: wrap it to show a Box or discrete values instead")
    if vectors:
        parts["vector"] = np.concatenate(vectors, 1, dtype=dtype)
    return parts


def as_image(space: spaces.Box, x: np.ndarray, dtype: Any, joins: bool) -> np.ndarray | None:
    """A batch as [B, height, width, channels], or None if it holds no images."""
    are_pixels = x.ndim > 2 and x.dtype == np.uint8 and space.high.max() == 255
    if are_pixels and x.ndim == 3:  # grey
        return np.array(x[..., None], order="C")
    if x.ndim == 5 and joins and (are_pixels or sorted(x.shape[2:])[1] >= 36):  # the task has stacked them itself
        x = np.concatenate([channels_last(frames) for frames in x.swapaxes(0, 1)], -1)
    elif x.ndim == 5 and are_pixels:
        x = channels_last(np.concatenate(x.swapaxes(0, 1), -1))
    elif x.ndim == 4:
        x = channels_last(x)
    else:
        return None
    return np.array(x, np.uint8 if are_pixels else dtype, order="C")


def channels_last(images: np.ndarray) -> np.ndarray:
    """The channels are the axis beside a square, or else the shorter of the first and the last."""
    a, b, c = images.shape[1:]
    return np.moveaxis(images, 1, 3) if a != b and (b == c or a < c) else images


def as_columns(space: gym.Space, x: np.ndarray) -> np.ndarray:
    return one_hot(space, x) if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) else x.reshape(len(x), -1)


def one_hot(space: gym.Space, x: np.ndarray) -> np.ndarray:
    first, options = discrete_range(space)
    offsets = options.cumsum() - options  # where each value's options begin
    vector = np.zeros((len(x), options.sum()), np.float32)
    vector[np.arange(len(x))[:, None], x.reshape(len(x), -1) - first + offsets] = 1
    return vector


def leaves(space: Any, batch: Any) -> Iterator[tuple[gym.Space, Any]]:
    """The innermost spaces, each with its part of the batch."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, batch[key])
    elif type(space).__name__ != "MissionSpace":  # MiniGrid's instruction is text, which no network here reads
        yield space, batch


def check_observation(x: np.ndarray, allows_inf: bool) -> None:
    """An inf passes if the task's space allows it, and it will be scaled."""
    if x.dtype.kind == "f" and np.count_nonzero(np.isfinite(x)) < x.size:
        check_finite(np.where(np.isinf(x), 0, x) if allows_inf else x, "observation")


def check_finite(batch: np.ndarray, what: str) -> None:
    if batch.dtype.kind == "f" and np.count_nonzero(np.isfinite(batch)) < batch.size:
        where = np.argwhere(~np.isfinite(batch))[0]
        entry = f" at index {where[1:].tolist()}" if batch.ndim > 1 else ""
        raise UsageError(f"environment {where[0]} returned a non-finite {what}: {batch[*where]}{entry}")
