"""Takes a large constant part out of a task's rewards."""

from __future__ import annotations

from typing import Any

import numpy as np

from .lesson import Args


def centre(reward: np.ndarray, terminated: np.ndarray, lengths: np.ndarray, known: Any, args: Args) -> np.ndarray:
    """Subtract the mean of the first 1,000 rewards, if it dwarfs their spread and the episodes are equally long."""
    known["lengths"] = list({*known["lengths"], *lengths.tolist()})[:2]
    uneven = len(known["lengths"]) > 1
    if len(known["rewards"]) < 1000:
        known["rewards"] = rewards = known["rewards"] + reward.tolist()
        size, spread = abs(np.mean(rewards)), np.std(np.subtract(rewards, rewards[0]))
        large = size > 5 * spread and (size > 10 or (args.norm_reward and spread > 0))
        known["offset"] = float(np.mean(rewards)) if large and not uneven else 0.0
    # If lengths differ only later, an episode's end is charged the rest of the series, so the best policy is the same.
    return reward - known["offset"] * (1 + uneven * terminated * args.gamma / max(1 - args.gamma, 1e-3))
