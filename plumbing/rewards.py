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
    if len(lengths):
        known["lengths"] = list({*known["lengths"], *lengths.tolist()})[:2]
    for constant, sample, rows in (("offset", "rewards", True), ("bonus", "ends", terminated)):
        if len(known[sample]) < 1000 and np.count_nonzero(rows):
            known[sample] = known[sample] + reward[rows].ravel().tolist()
            known[constant] = constant_part(known[sample], args)
        if len(known["lengths"]) > 1:  # then it is the pay for living long, or for finishing
            known[constant] = 0.0
        if known[constant]:
            reward = reward - known[constant] * rows
    return reward


def constant_part(rewards: list[float], args: Args) -> float:
    """Their mean if that is large, and otherwise 0."""
    mean, spread = mean_and_spread(rewards)
    is_large = len(rewards) > 1 and abs(mean) > 5 * spread
    return mean if is_large and constant_matters(mean, spread, args) else 0.0


def mean_and_spread(rewards: Any) -> tuple[float, float]:
    middle = float(np.median(rewards))
    deviations = Ceiling().cap(np.subtract(rewards, middle))
    return middle + float(deviations.mean()), float(deviations.std())


def constant_matters(mean: float, spread: float, args: Args) -> bool:
    return abs(mean) > 2 or (args.norm_reward and spread > 0)


class Ceiling:
    """Keeps a mishap, such as the -1e6 of a solver that diverged, from setting the scale of all other rewards.

    A size is the task's own once three rewards have reached it, and one more for each 10,000 steps. The ceiling is
    30 times the largest such size.
    """

    def __init__(self) -> None:
        self.largest = np.zeros(100)  # of the sizes so far, in falling order
        self.count = 0
        self.came_late = False  # whether the last call found the first ceiling, below a reward that had been let pass

    def cap(self, reward: np.ndarray) -> np.ndarray:
        """The very same array, unless some reward is beyond the ceiling."""
        self.count += len(reward)
        self.came_late = False
        size = np.maximum.reduce(abs(reward))
        if size <= self.largest[-1]:
            return reward
        let_pass = 0 if self.largest[2] else self.largest[0]
        self.largest = np.sort(np.append(self.largest, abs(reward)))[:-101:-1]
        if not self.largest[2]:
            return reward
        rank = min(3 + self.count // 10_000, int(np.count_nonzero(self.largest)))
        height = 30 * self.largest[rank - 1]
        self.came_late = let_pass > height
        return reward if size <= height else reward.clip(-height, height)

    def state_dict(self) -> dict[str, Any]:
        return {"largest": self.largest.tolist(), "count": self.count}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.largest = np.array(saved["largest"])
        self.count = saved["count"]


def scale_rewards(
    stats: RunningStats, discounted: np.ndarray, reward: np.ndarray, done: np.ndarray, gamma: float
) -> np.ndarray:
    """Divide by the deviation of the discounted returns. Those are kept in `discounted`, and move on a step."""
    discounted[:] = gamma * discounted + reward
    stats.update(discounted)
    discounted[done] = 0
    return in_deviations(stats, reward)


def in_deviations(stats: RunningStats, reward: np.ndarray) -> np.ndarray:
    return stats.scale(reward, least=abs(stats.mean) / 8).astype(np.float32)
