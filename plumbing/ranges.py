"""The range of each feature, from which comes a change of units that settles early, as a replay needs."""

from __future__ import annotations

from typing import Any

import numpy as np

from .statistics import RunningStats

SCRIPTS = ("dqn_atari", "apex_dqn", "sac", "dreamer")


class FeatureStats(RunningStats):
    """Also knows each feature's lowest and highest value, both `early` in the run and `ever`."""

    def __init__(self, shape: tuple[int, ...], exact: bool = False, pooled: tuple[int, ...] = ()) -> None:
        super().__init__(shape, exact, pooled)
        self.early = self.ever = np.zeros((2, *shape))
        self.age = 0  # in observations, of which a step counts at most 10; it is early until 1,000

    def update(self, batch: np.ndarray) -> None:
        super().update(batch)
        values = np.concatenate([batch, self.ever]) if self.age else batch
        self.ever = np.array([values.min(0), values.max(0)], float)
        if self.age < 1000:
            self.early, self.age = self.ever, min(self.age + min(len(batch), 10), 1000)

    def tame(self, x: np.ndarray) -> np.ndarray:
        """Map an early range that is very wide or narrow to a width of 2, and one that is far from 0 to around it."""
        low, high = self.early
        middle, radius = (high + low) / 2, (high - low).max(self.pooled) / 2
        reach = abs(self.ever - middle).max(0).max(self.pooled)
        plain = (radius > 0.05 * (self.age / 1000) ** 2) & (radius <= 32)  # at first, any range is narrow
        limit = np.where(plain, 100, 4)  # the unit grows only to keep later values within this
        unit = np.maximum(np.where(plain, 1, np.where(radius, radius, np.minimum(reach, 1))), reach / limit)
        kept = middle * ((radius <= 32) & (abs(middle) <= radius + 2))
        return kept + ((x - middle) / np.where(unit, unit, 1)).clip(-2 * limit, 2 * limit)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"ranges": [self.early.tolist(), self.ever.tolist()], "age": self.age}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        if "ranges" in saved:
            (self.early, self.ever), self.age = np.array(saved["ranges"]), saved["age"]
