"""A dataset's actions, as the squashed policy would have had to choose them."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

from rightnet.cql import Args, Envs

from .files import load_checkpoint
from .seam import assistant

SCRIPTS = ("cql",)


def choose_reach(envs: Envs) -> None:
    """CQL plays nothing to learn from. Its data has chosen already."""


def settle_reach(actions: np.ndarray, args: Args, envs: Envs) -> None:
    """A range that is open, or wide and mostly unused, counts only as far as the data goes."""
    if args.resume:
        envs.set_reach(load_checkpoint(Path(args.resume))["envs"]["reach"])
    elif args.init_from:
        assistant().take_normalisers(envs)
    else:
        ranges = envs.ranges
        used = abs(actions - ranges.least).max(0)
        is_part = ranges.is_open | (ranges.is_wide & (used < ranges.radius / 3))
        envs.set_reach(np.where(is_part, np.where(used, used / 2, 1), np.inf).tolist())


def squashed_actions(episodes: list[dict[str, np.ndarray]], args: Args, envs: Envs) -> list[np.ndarray]:
    """Each episode's actions, moved from the task's units to [-1, 1]."""
    low, high = envs.ranges.low, envs.ranges.high
    logged = [episode["action"].reshape(-1, low.size) for episode in episodes]
    settle_reach(np.concatenate(logged), args, envs)
    middle, radius, bends = envs.units if args.rescale_actions else ((high + low) / 2, envs.ranges.radius, None)
    fixed = low == high
    rng = np.random.default_rng(args.seed)
    squashed = []
    for actions in logged:
        actions = (actions.clip(low, high) - middle) / np.where(fixed, 1, radius)
        if bends:
            shift, slope = bends
            actions = np.where(slope, (np.arcsinh(actions) - shift) / np.where(slope, slope, 1), actions)
        # Any number means the same in an entry that has one value. A constant would be cloned with infinite density.
        actions[:, fixed] = rng.uniform(-1, 1, actions[:, fixed].shape)
        squashed.append(actions.clip(-1, 1))
    if any((abs(actions - actions.clip(low, high)) > radius / 1000)[:, ~fixed].any() for actions in logged):
        print(f"warning: the dataset has actions beyond {envs.action_space}, which are clipped", file=sys.stderr)
    return squashed
