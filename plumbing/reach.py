"""Finds out whether the wide bounds of a Box action are meant, by a short spell of random play."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from .action_units import IS_SQUASHED, action_units
from .actions import count_options, to_env_actions
from .envs import Envs
from .masks import legal_actions

TRIAL_STEPS = 512  # at each scale, over all environments
FAR_WORSE = 6  # deviations of the reward. Commands that are ten times too large lose 9 to 40, and fitting ones 1 to 4


def choose_reach(envs: Envs) -> None:
    """For a new run. Entries with ranges of one order of magnitude are tried together, while the others rest."""
    ranges = envs.ranges
    in_doubt = ranges.is_wide | (ranges.is_open & IS_SQUASHED)  # any other policy can move as far as it needs
    if envs.reach is not None or not envs.args.rescale_actions or not in_doubt.any():
        return
    reach = np.where(ranges.is_open, 1, np.inf)
    resting = np.where(in_doubt, 0.01, reach)
    widest = np.where(ranges.is_open, 1e7, ranges.radius)
    for magnitude in np.unique(np.log10(widest[in_doubt]).round()):
        group = in_doubt & (np.log10(widest.clip(1)).round() == magnitude)
        if scale := fitting_scale(envs, group, resting, widest[group].max()):
            reach[group] = max(1, scale)
    envs.ended.clear()
    envs.set_reach(reach.tolist())


def fitting_scale(envs: Envs, group: np.ndarray, resting: np.ndarray, widest: float) -> float | None:
    """Play at 0.01, 0.1, 1 and so on, until the next scale is clearly too large. None if none ever is."""
    scales = [10.0**power for power in range(-2, math.ceil(math.log10(widest / 3)))] + [widest]
    before = play_at_random(envs, np.where(group, scales[0], resting))
    changes: list[float] = []
    for scale, larger in pairwise(scales):
        after = play_at_random(envs, np.where(group, larger, resting))
        if is_far_worse(after, before, int(group.sum())):
            return scale if changes else None  # where every action only costs, no scale stands out
        changes.append(abs(usual(after) - usual(before)).mean())
        if changes[-1] < max(changes) / 5:  # the size has ceased to matter, as when the task clips its commands
            return scales[np.argmax(changes)]
        before = after
    return None


def is_far_worse(after: np.ndarray, before: np.ndarray, entries: int) -> bool:
    """The loss from too large commands grows with their number, and the deviation with its root."""
    if not np.isfinite(after).all():
        return True
    deviation = usual(before).std()
    finds_more = after.max() > before.max() + deviation
    loss = usual(before).mean() - usual(after).mean()
    return bool(loss > FAR_WORSE * math.sqrt(entries) * deviation > 0 and not finds_more)


def usual(rewards: np.ndarray) -> np.ndarray:
    return rewards.clip(*np.quantile(rewards, (0.02, 0.98)))


def play_at_random(envs: Envs, reach: np.ndarray) -> np.ndarray:
    """The rewards. The episodes and the draws are the same at each call, so that only the reach differs."""
    count = envs.args.num_envs
    units = action_units(envs.ranges, reach)
    rng = np.random.default_rng(envs.args.seed)
    envs.vector.reset(seed=rng.integers(2**31, size=count).tolist())
    rewards = [random_step(envs, units, rng)[0] for _ in range(max(10, TRIAL_STEPS // count))]
    return np.concatenate(rewards)


def random_step(envs: Envs, units: Any, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A legal step of the raw environments, which no statistic sees. Returns rewards, terminated and truncated."""
    count, space = envs.args.num_envs, envs.action_space
    numbers = len(envs.ranges.radius)
    actions = rng.uniform(-1, 1, (count, numbers))
    if choices := len(count_options(space)):
        masks = [task.legal() for task in envs.observer.maskers] or [None] * count
        legal = legal_actions(space, masks)[:, numbers:].reshape(count, choices, -1)
        picks = (legal + rng.random(legal.shape)).argmax(-1)
        actions = np.hstack([actions, picks]) if numbers else picks
    taken = to_env_actions(space, torch.from_numpy(actions), units)
    reward, terminated, truncated = map(np.array, envs.vector.step(taken)[1:4])
    if (over := terminated | truncated).any():
        envs.vector.reset(options={"reset_mask": over})
    return reward, terminated, truncated
