"""Takes a large constant part out of a task's rewards, and scales them."""

from __future__ import annotations

from typing import Any

import numpy as np

from .lesson import Args
from .statistics import RunningStats


def centre(reward: np.ndarray, terminated: np.ndarray, lengths: np.ndarray, known: Any, args: Args) -> np.ndarray:
    """Subtract a constant that dwarfs the rewards' spread, if all episodes so far have been equally long.

    `lengths` are those of the episodes that this step ends, or 0 at a time limit. `known` is `Envs.centring`.
    """
    known["lengths"] = list({*known["lengths"], *lengths.tolist()})[:2]
    every_step = np.ones_like(terminated)
    for constant, sample, rows in (("offset", "rewards", every_step), ("bonus", "ends", terminated)):
        if len(known[sample]) < 1000 and rows.any():
            known[sample] = known[sample] + reward[rows].tolist()
            known[constant] = constant_part(known[sample], args)
        if len(known["lengths"]) > 1:  # then it is the pay for living long, or for finishing
            known[constant] = 0.0
        reward = reward - known[constant] * rows
    return reward


def constant_part(rewards: list[float], args: Args) -> float:
    """Their mean if that is large, and otherwise 0."""
    mean = float(np.mean(rewards))
    spread = np.std(np.subtract(rewards, rewards[0]))
    matters = abs(mean) > 2 or (args.norm_reward and spread > 0)
    return mean if len(rewards) > 1 and abs(mean) > 5 * spread and matters else 0.0


def scale_rewards(
    stats: RunningStats, discounted: np.ndarray, reward: np.ndarray, done: np.ndarray, gamma: float
) -> np.ndarray:
    """Divide by the deviation of the discounted returns. Those are kept in `discounted`, and move on a step."""
    discounted[:] = gamma * discounted + reward
    stats.update(discounted)
    discounted[done] = 0
    return stats.scale(reward, least=abs(stats.mean) / 8).astype(np.float32)
