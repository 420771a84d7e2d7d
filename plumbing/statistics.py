"""Running statistics, by which observations and rewards lose their units."""

from __future__ import annotations

from typing import Any

import numpy as np


class RunningStats:
    """The mean and deviation of each feature, over all batches so far (Chan et al.'s parallel update)."""

    def __init__(self, shape: tuple[int, ...], pooled: tuple[int, ...] = ()) -> None:
        self.pooled = pooled  # the axes that share a deviation
        self.mean = np.zeros(shape)
        self.var = np.ones(shape)
        self.count = 0

    def scale(self, x: np.ndarray, least: Any = 0) -> np.ndarray:
        """Divide by the deviation, or by `least`, and clip to ±10. A feature that has never varied gives 0."""
        var = self.var.mean(self.pooled) if self.pooled else self.var
        deviation = np.maximum(np.sqrt(abs(var)), least)
        scaled = x / np.where(deviation, deviation, np.inf)
        return np.minimum(np.maximum(scaled, -10), 10)

    def update(self, batch: np.ndarray) -> None:
        mean = self.mean if self.count else batch[0].astype(float)  # far from the data, rounding would swamp it
        total = self.count + len(batch)
        deviations = batch - mean
        shift = deviations.sum(0) / total
        self.var = (self.count * self.var + np.square(deviations).sum(0)) / total - np.square(shift)
        self.mean = mean + shift
        self.count = total

    def state_dict(self) -> dict[str, Any]:
        return {name: np.asarray(x).tolist() for name, x in vars(self).items() if name != "pooled"}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, x in saved.items():
            setattr(self, name, np.array(x))


FeatureStats = RunningStats  # for observations; the scripts that keep a replay have their own


def standardise(stats: RunningStats, x: np.ndarray, wanted: bool) -> np.ndarray:
    return stats.scale(x - stats.mean) if wanted else x
