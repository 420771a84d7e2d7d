"""Running statistics, by which observations and rewards lose their units."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

FAR = 20  # how many times the usual distance from the middle makes an outlier


class RunningStats:
    """The mean and deviation of each feature, over all batches so far (Chan et al.'s parallel update)."""

    def __init__(self, shape: tuple[int, ...], pooled: tuple[int, ...] = ()) -> None:
        self.pooled = pooled  # the axes that share a deviation
        self.mean = np.zeros(shape)
        self.var = np.ones(shape)
        self.count: Any = 0
        self.limits = np.array([-10.0, 10.0])

    def scale(self, x: np.ndarray, least: Any = 0) -> np.ndarray:
        """Divide by the deviation, or by `least`, and clip. A feature that has never varied gives 0, but for inf."""
        var = self.var.mean(self.pooled) if self.pooled else self.var
        deviation = np.maximum(np.sqrt(abs(var)), least)
        scaled = x / np.where(deviation, deviation, 1e100)
        return np.minimum(np.maximum(scaled, self.limits[0]), self.limits[1])

    def update(self, batch: np.ndarray) -> None:
        if not self.count:  # far from the data, rounding would swamp the mean
            self.mean = batch[0].astype(float)
        self.add(batch - self.mean, len(batch))

    def add(self, deviations: np.ndarray, count: Any) -> None:
        """Take in `count` values, given by their deviations from the present mean."""
        total = np.maximum(self.count + count, 1)
        shift = deviations.sum(0) / total
        self.var = (self.count * self.var + np.square(deviations).sum(0)) / total - np.square(shift)
        self.mean = self.mean + shift
        self.count = self.count + count

    def state_dict(self) -> dict[str, Any]:
        return {name: np.asarray(getattr(self, name)).tolist() for name in ("mean", "var", "count", "limits")}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, x in saved.items():
            setattr(self, name, np.array(x))


class RobustStats(RunningStats):
    """Leaves outliers out, such as an inf, or the -99999 of a failed sensor. They are then shown at the limits.

    It takes many values to tell an outlier, so rows are held back and counted a block at a time. Until the first block
    is full, the statistics are made afresh from it each time that it has doubled.
    """

    def __init__(self, shape: tuple[int, ...], pooled: tuple[int, ...] = ()) -> None:
        super().__init__(shape, pooled)
        self.block: float = np.clip(2**22 // max(1, math.prod(shape)), 64, 1024)  # in rows
        self.held: list[np.ndarray] = []
        self.rows = 0  # that are held
        self.early = 0  # how many of them have been counted for the time being

    def update(self, batch: np.ndarray) -> None:
        is_early = self.early or (not self.rows and not np.count_nonzero(self.count))
        self.held.append(batch)
        self.rows += len(batch)
        if is_early and self.rows >= min(2 * self.early, self.block):
            self.count = 0
            self.early = self.rows
            self.add_usual(np.concatenate(self.held, dtype=float))
        elif self.rows >= self.block:
            self.add_usual(np.concatenate(self.held, dtype=float))
        if self.rows >= self.block:
            self.release()

    def release(self) -> list[np.ndarray]:
        held = self.held
        self.held = []
        self.rows = self.early = 0
        return held

    def add_usual(self, rows: np.ndarray) -> None:
        """A value counts if it is near the mean so far, or near the others of its block."""
        counts = (abs(rows - self.mean) <= FAR * np.sqrt(abs(self.var))) & (self.count > 0)
        doubtful = ~counts.all(0)
        if doubtful.any():
            counts[:, doubtful] |= is_usual(rows[:, doubtful])
            self.mean = np.where(self.count, self.mean, rows.max(0, where=counts, initial=-1e99))
        self.add(np.where(counts, rows - self.mean, 0), counts.sum(0))


def is_usual(rows: np.ndarray) -> np.ndarray:
    """Which values lie near the middle of their column, as measured by all but its farthest tenth and two more.

    Equal values count once. So a flag that is seldom raised is usual, and a sentinel is not, however often it comes.
    """
    values = np.sort(np.where(abs(rows) < 1e99, rows, np.nan), 0)
    values[1:][values[1:] == values[:-1]] = np.nan
    count = np.count_nonzero(~np.isnan(values), 0, keepdims=True)
    middle = np.take_along_axis(np.sort(values, 0), (count - 1) // 2, 0)  # sorting puts NaN last
    farthest = count // 10 + np.minimum(count // 3, 2)
    reach = np.take_along_axis(np.sort(abs(values - middle), 0), count - farthest - 1, 0)
    return abs(rows - middle) <= FAR * reach


def standardise(stats: RunningStats, x: np.ndarray, wanted: bool) -> np.ndarray:
    return stats.scale(x - stats.mean) if wanted else x
