"""Estimates from a few seeds, with their uncertainty. Resampling is seeded, so the same runs give the same figures.

The figures across tasks are those of Agarwal et al. 2021 (arXiv 2108.13264).
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit  # the quantiles of Student's t; scipy.stats takes far longer to import

RESAMPLES = 2000


class Estimate(NamedTuple):
    """A value and its interval, which a single seed does not have."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def bounds(self) -> list[float] | None:
        return None if self.low is None or self.high is None else [self.low, self.high]


@cache
def student_t(degrees: float, coverage: float = 0.95) -> float:
    """The t with P(|T| < t) = coverage."""
    return float(stdtrit(degrees, (1 + coverage) / 2))


def student_mean(values: np.ndarray | list[float]) -> Estimate:
    """With Student's 95% interval."""
    value = float(np.mean(values))
    if len(values) < 2:
        return Estimate(value)
    margin = student_t(len(values) - 1) * float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return Estimate(value, value - margin, value + margin)


def wilson(share: float, trials: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share of successes. It stays within [0, 1], and has a width even at 0 and at 1."""
    pull = 1.959964**2 / trials
    middle = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return max(middle - margin, 0), min(middle + margin, 1)


def welch(first: np.ndarray, second: np.ndarray, coverage: float = 0.95) -> tuple[float, float, float]:
    """By how much the first mean exceeds the second, and Welch's interval for that."""
    gap = float(first.mean() - second.mean())
    a, b = (float(x.var(ddof=1)) / len(x) for x in (first, second))
    if a + b == 0:
        return gap, gap, gap
    degrees = 1 / ((a / (a + b)) ** 2 / (len(first) - 1) + (b / (a + b)) ** 2 / (len(second) - 1))
    margin = student_t(round(degrees, 1), coverage) * math.sqrt(a + b)
    return gap, gap - margin, gap + margin


def chance_of_such_a_spread(groups: list[np.ndarray]) -> float:
    """A permutation test: how often dealing the values out at random sets the groups' means as far apart."""
    sizes, values = np.array([len(group) for group in groups]), np.concatenate(groups)
    dealt = np.random.default_rng(0).permuted(np.tile(values, (RESAMPLES, 1)), axis=1)
    sums = np.add.reduceat(np.vstack([values, dealt]) - values.mean(), sizes.cumsum() - sizes, axis=1)
    spreads = (sums**2 / sizes).sum(1)  # the first is the real one
    return float(np.mean(spreads >= spreads[0] * (1 - 1e-9)))


def draw_shares(seeds: int, generator: np.random.Generator) -> np.ndarray:
    """[1 + RESAMPLES, seeds]: each seed's share of the real sample, and then of each resample."""
    even = np.full(seeds, 1 / seeds)
    return np.vstack([even, generator.multinomial(seeds, even, RESAMPLES) / seeds])


@cache
def fixed_shares(seeds: int) -> np.ndarray:
    return draw_shares(seeds, np.random.default_rng(0))


def estimate(draws: np.ndarray, samples: list[np.ndarray]) -> Estimate:
    """From a statistic of the real samples, followed by those of the resamples."""
    if min(map(len, samples)) < 2:
        return Estimate(float(draws[0]))
    return Estimate(float(draws[0]), *np.percentile(draws[1:], [2.5, 97.5]).tolist())


def mean(values: np.ndarray) -> Estimate:
    return estimate(fixed_shares(len(values)) @ values, [values])._replace(value=float(values.mean()))


def mean_band(curves: np.ndarray) -> np.ndarray:
    """Curves [seeds, points] → the interval of their mean at each point, [2, points]."""
    return np.percentile(fixed_shares(len(curves))[1:] @ curves, [2.5, 97.5], axis=0)


def interquartile_mean(tasks: list[np.ndarray]) -> Estimate:
    """The mean of the middle half of all scores. Each task weighs the same, and is resampled by itself."""
    generator, scores = np.random.default_rng(0), np.concatenate(tasks)
    shares = np.hstack([draw_shares(len(task), generator) for task in tasks]) / len(tasks)
    order = scores.argsort()
    middle = np.diff(shares[:, order].cumsum(1).clip(0.25, 0.75), prepend=0.25)  # each score's share of that half
    return estimate(2 * middle @ scores[order], tasks)


def probability_of_improvement(first: list[np.ndarray], second: list[np.ndarray]) -> Estimate:
    """The chance that a run of the first beats one of the second, on a task drawn at random. A tie counts half."""
    generator, chances = np.random.default_rng(0), []
    for x, y in zip(first, second):
        wins = (np.sign(x[:, None] - y) + 1) / 2
        chances.append((draw_shares(len(x), generator) @ wins * draw_shares(len(y), generator)).sum(1))
    return estimate(np.mean(chances, axis=0), first + second)
