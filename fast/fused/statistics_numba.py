"""The plumbing's `normalise` and `scale_rewards`, each in one pass instead of a dozen NumPy calls.

The results are the same, bit for bit. Shapes: B environments, D entries.
"""

from functools import partial
from typing import Any

import numpy as np

from rightnet.fast.kernels import numba_common
from rightnet.fast.kernels.numba_common import Array

kernel = partial(numba_common.kernel, exact=True)


@kernel
def merge(mean: Array, var: Array, count: float, batch: Array) -> tuple[Array, Array]:
    sums, squares, total = np.zeros(len(mean)), np.zeros(len(mean)), count + len(batch)
    for i in range(len(batch)):
        for j in range(len(mean)):
            deviation = batch[i, j] - mean[j]
            sums[j] += deviation
            squares[j] += deviation * deviation
    for j in range(len(mean)):
        shift = sums[j] / total
        sums[j] = mean[j] + shift
        squares[j] = (count * var[j] + squares[j]) / total - shift * shift
    return sums, squares


@kernel
def scale(x: Array, var: Array, least: float, limits: Array) -> Array:
    result, deviations = np.empty(x.shape, np.float32), np.empty(len(var))
    low, high = limits
    for j in range(len(var)):
        deviations[j] = max(np.sqrt(abs(var[j])), least) or 1e100
    for i in range(len(x)):
        for j in range(len(var)):
            scaled = np.divide(x[i, j], deviations[j])  # without Python's test for 0, which would prevent SIMD
            result[i, j] = low if scaled < low else high if scaled > high else scaled
    return result


@kernel
def standardised(x: Array, mean: Array, var: Array, limits: Array) -> tuple[Array, bool]:
    """x [B, D], by these statistics; and whether all of it is finite."""
    return scale(x - mean, var, 0.0, limits), bool(np.isfinite(x).all())


@kernel
def observed(x: Array, mean: Array, var: Array, count: float, limits: Array) -> tuple[Array, Array, Array, bool]:
    """x [B, D], standardised by the statistics, which it joins first; those; and whether all is finite."""
    mean, var = merge(mean, var, count, x)
    return scale(x - mean, var, 0.0, limits), mean, var, bool(np.isfinite(var).all())


@kernel
def shaped(
    reward: Array, done: Array, discounted: Array, gamma: float, mean: float, var: float, count: float, limits: Array
) -> Any:
    """The rewards over the deviation of the discounted returns, which move on a step; and their new statistics."""
    for i in range(len(reward)):
        discounted[i] = gamma * discounted[i] + reward[i]
    means, variances = merge(np.full(1, mean), np.full(1, var), count, discounted.reshape(-1, 1))
    for i in range(len(reward)):
        discounted[i] = 0 if done[i] else discounted[i]
    return scale(reward.reshape(-1, 1), variances, abs(means[0]) / 8, limits).ravel(), means[0], variances[0]


def normalise(stats: Any, x: Array, learn: bool, wanted: bool, allows_inf: bool) -> Array | None:
    """None leaves the call to the plumbing, which also says where an entry is not finite."""
    if not (x.dtype.char == "d" and x.ndim == 2 and x.shape[1:] == stats.mean.shape and stats.limits.ndim == 1):
        return None
    if hasattr(stats, "held"):
        return normalise_and_hold(stats, x)
    if not stats.count:
        return None
    result, mean, var, is_finite = observed(x, stats.mean, stats.var, float(stats.count), stats.limits)
    if not is_finite:
        return None
    stats.mean, stats.var = mean, var
    stats.count = stats.count + len(x)
    return result


def normalise_and_hold(stats: Any, x: Array) -> Array | None:
    """For RobustStats, whose own `update` is called."""
    mean = stats.mean
    result, is_finite = standardised(x, mean, stats.var, stats.limits)
    if not is_finite:
        return None
    stats.update(x)
    return result if stats.mean is mean else standardised(x, stats.mean, stats.var, stats.limits)[0]


def scale_rewards(stats: Any, discounted: Array, reward: Array, done: Array, gamma: float) -> Array | None:
    if not (stats.count and reward.dtype.char == "d" and reward.shape == done.shape == discounted.shape):
        return None
    known = float(stats.mean), float(stats.var), float(stats.count)
    result, mean, var = shaped(reward, done, discounted, float(gamma), *known, stats.limits)
    stats.mean, stats.var = np.float64(mean), np.float64(var)
    stats.count = stats.count + len(reward)
    return result
