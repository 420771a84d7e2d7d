"""Takes a large constant part out of a task's rewards."""

from __future__ import annotations

from typing import Any

import numpy as np

from .lesson import Args


def centre(reward: np.ndarray, terminated: np.ndarray, lengths: np.ndarray, known: Any, args: Args) -> np.ndarray:
    """While episodes are equally long, subtract a mean that dwarfs the spread: of all steps, then of the last steps."""
    known["lengths"] = list({*known["lengths"], *lengths.tolist()})[:2]
    for constant, sample, rows in (("offset", "rewards", np.ones_like(terminated)), ("bonus", "ends", terminated)):
        if len(known[sample]) < 1000 and rows.any():
            known[sample] = seen = known[sample] + reward[rows].tolist()
            size, spread = abs(np.mean(seen)), np.std(np.subtract(seen, seen[0]))
            large = len(seen) > 1 and size > 5 * spread and (size > 2 or (args.norm_reward and spread > 0))
            known[constant] = float(np.mean(seen)) if large else 0.0
        known[constant] *= len(known["lengths"]) < 2  # otherwise it is the pay for living long, or for finishing
        reward = reward - known[constant] * rows
    return reward
