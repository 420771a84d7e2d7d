"""The running statistics of vector observations and of returns, in one pass each instead of a dozen NumPy calls."""

from functools import cache
from typing import Any

import numpy as np

from rightnet.fast import lessons

from .numba_common import Array, kernel


def exact_kernel(function: Any) -> Any:
    return kernel(function, exact=True)


@exact_kernel
def merge(mean: Array, var: Array, count: float, batch: Array) -> tuple[Array, Array]:
    sums, squares, total = np.zeros(len(mean)), np.zeros(len(mean)), count + len(batch)
    for i in range(len(batch)):
        for j in range(len(mean)):
            deviation = batch[i, j] - mean[j]
            sums[j] += deviation
            squares[j] += deviation * deviation
    for j in range(len(mean)):
        shift = sums[j] / total
        sums[j], squares[j] = mean[j] + shift, (count * var[j] + squares[j]) / total - shift * shift
    return sums, squares


@exact_kernel
def scale(x: Array, var: Array, least: float) -> Array:
    result, deviations = np.empty(x.shape), np.empty(len(var))
    for j in range(len(var)):
        deviations[j] = max(np.sqrt(abs(var[j])), least) or np.inf
    for i in range(len(x)):
        for j in range(len(var)):
            scaled = np.divide(x[i, j], deviations[j])  # without Python's test for 0, which would prevent SIMD
            result[i, j] = -10 if scaled < -10 else 10 if scaled > 10 else scaled
    return result


@cache
def faster_class(plain: Any) -> Any:
    """A subclass of the script's RunningStats, if that is unedited; otherwise the class itself."""

    class Stats(plain):
        mean: Array
        var: Array
        count: float

        def update(self, batch: Array) -> None:
            if not self.count or batch.shape[1:] != self.mean.shape:
                super().update(batch)
                return
            mean, var = merge(self.mean.ravel(), self.var.ravel(), float(self.count), batch.reshape(len(batch), -1))
            self.mean, self.var = mean.reshape(self.mean.shape), var.reshape(self.mean.shape)
            self.count = self.count + len(batch)

        def scale(self, x: Array, least: Any = 0) -> Array:
            if x.shape[1:] != self.var.shape:
                return super().scale(x, least)
            return scale(x.reshape(len(x), -1), self.var.ravel(), float(least)).reshape(x.shape)

    return Stats if lessons.is_unedited(plain) else plain


def convert(envs: Any) -> None:
    """Change the statistics of the script's `Envs` in place."""
    for stats in (envs.observer.stats, envs.return_stats):
        if type(stats).__name__ == "RunningStats":
            stats.__class__ = faster_class(stats.__class__)
