"""Frees observations from odd units under --no-norm-obs, by a map that settles early, as a replay needs."""

from __future__ import annotations

import numpy as np

from .statistics import RunningStats

SCRIPTS = ("dqn_atari", "apex_dqn", "sac", "dreamer")


class FeatureStats(RunningStats):
    age = 0  # in observations, of which a step counts at most 10; the run is `early` until 1,000

    def update(self, batch: np.ndarray) -> None:
        """Also note each feature's lowest and highest value, both `early` in the run and `ever`."""
        super().update(batch)
        values: np.ndarray = np.concatenate([batch, self.ever]) if self.age else batch
        self.ever: np.ndarray = np.array([values.min(0), values.max(0)], float)
        if self.age < 1000:
            self.early = self.ever
            self.age = min(self.age + min(len(batch), 10), 1000)


def standardise(stats: RunningStats, x: np.ndarray, wanted: bool) -> np.ndarray:
    """Unless it is wanted, rescale only a feature whose early range is very wide, very narrow or far from 0."""
    if wanted:
        return stats.scale(x - stats.mean)
    if not isinstance(stats, FeatureStats):  # --no-rescale-obs
        return x
    early, ever = (stats.early, stats.ever) if stats.age else np.zeros((2, 2, *stats.mean.shape))
    middle = early.sum(0) / 2
    radius = (early[1] - early[0]).max(stats.pooled) / 2
    reach = abs(ever - middle).max(0).max(stats.pooled)  # of all values so far, from the middle
    widest = 32 if middle.ndim == 1 else 4  # MuJoCo's speeds reach 30
    near = (abs(middle) <= radius + 2) & (radius <= widest)
    plain = near & (radius > 0.05 * (stats.age / 1000) ** 2)  # at first, any range is narrow
    first_unit = np.where(plain, 1, np.where(radius, radius, np.minimum(reach, 1)))
    limit = np.where(plain, 100, 4)
    unit = np.maximum(first_unit, reach / limit)  # it grows only to keep later values within the limit
    scaled = (x - middle) / np.where(unit, unit, 1)
    return near * middle + scaled.clip(-2 * limit, 2 * limit)
