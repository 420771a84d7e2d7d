"""Estimates from a few seeds, with their uncertainty. Resampling is seeded, so the same runs give the same figures.

The figures across tasks are those of Agarwal et al. 2021 (arXiv 2108.13264).
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit  # quantiles; scipy.stats takes far longer to import

RESAMPLES = 2000
LEAST_SEEDS = 3  # for an interval, and for a recommendation
WIDE_GAP = 1 / 3  # of the whole span of returns: two neighbouring seeds that far apart are on two humps

Span = tuple[Any, Any]  # the lowest and the highest that a seed may score, as numbers or at each point of a curve


class Estimate(NamedTuple):
    """A value and its interval, which too few seeds do not give. Equal seeds give one without a width."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def bounds(self) -> list[float] | None:
        return None if self.low is None or self.high is None else [self.low, self.high]

    @property
    def wide_bounds(self) -> list[float] | None:
        """An interval without a width would claim a certainty that no sample gives."""
        return self.bounds if self.low != self.high else None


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


def share_interval(share: Any, trials: float) -> Span:
    """Clopper and Pearson's 95% interval for a share of successes. It has a width even at 0 and at 1."""
    hits = np.clip(share, 0, 1) * trials
    low = betaincinv(np.maximum(hits, 1e-9), trials - hits + 1, 0.025)
    high = betaincinv(hits + 1, np.maximum(trials - hits, 1e-9), 0.975)
    return low.round(12), high.round(12)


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


def has_two_humps(rows: list[np.ndarray], chance: float) -> bool:
    """Whether in some row, the seeds fall into groups that lie far apart, as when only some find the reward."""
    span = np.ptp(np.concatenate([[chance], *rows]))
    return any(np.diff(np.sort(row)).max(initial=0) > WIDE_GAP * span for row in rows)


def mean_band(values: np.ndarray, humps: Span | None = None) -> Span:
    """Student's 95% interval of the mean of [seeds, ...].

    Five seeds may all land on one of two humps, and Student's interval then knows nothing of the other. So where the
    span of the humps is known, the interval also holds that for a share of successes over this span.
    """
    seeds, middle = len(values), values.mean(0)
    margin = student_t(seeds - 1) * (values - values[0]).std(0, ddof=1) / math.sqrt(seeds)
    if humps is None:
        return middle - margin, middle + margin
    floor, width = humps[0], humps[1] - humps[0]
    low, high = share_interval((middle - floor) / np.maximum(width, 1e-300), seeds)
    return np.minimum(middle - margin, floor + low * width), np.maximum(middle + margin, floor + high * width)


def mean(values: np.ndarray, humps: Span | None = None) -> Estimate:
    if len(values) < LEAST_SEEDS:
        return Estimate(float(values.mean()))
    return Estimate(float(values.mean()), *map(float, mean_band(values, humps)))


def mean_rate(rates: np.ndarray, is_split: bool) -> Estimate:
    """Of the seeds' rates of success."""
    estimate = mean(rates, (0, 1) if is_split else None)
    if not estimate.bounds or rates.min() < 0 or rates.max() > 1:
        return estimate
    return Estimate(estimate.value, *np.clip(estimate.bounds, 0, 1).tolist())


def resampled_middles(tasks: list[np.ndarray]) -> np.ndarray:
    """The interquartile mean, and then the resamples'. Each task weighs the same, and is resampled by itself."""
    generator, scores = np.random.default_rng(0), np.concatenate(tasks)
    shares = np.hstack([draw_shares(len(task), generator) for task in tasks]) / len(tasks)
    order = scores.argsort()
    middle = np.diff(shares[:, order].cumsum(1).clip(0.25, 0.75), prepend=0.25)  # each score's share of that half
    return 2 * middle @ scores[order]


def interquartile_mean(tasks: list[np.ndarray], is_split: bool = False) -> Estimate:
    """The mean of the middle half of all scores. If `is_split`, they lie from 0 to 1, and some task has two humps.

    The resamples' percentiles are too narrow for a few seeds, so their deviation is widened as in Student's interval.
    """
    middles, seeds = resampled_middles(tasks), min(map(len, tasks))
    value = float(middles[0])
    if seeds < LEAST_SEEDS:
        return Estimate(value)
    margin = student_t(seeds - 1) * math.sqrt(seeds / (seeds - 1)) * float(middles.std().round(12))
    low, high = share_interval(value, worth_in_trials([len(task) for task in tasks])) if is_split else (value, value)
    return Estimate(value, min(value - margin, float(low)), max(value + margin, float(high)))


def worth_in_trials(seeds: list[int]) -> float:
    """The trials whose share of successes varies as much as a mean over tasks with these numbers of seeds can."""
    return len(seeds) ** 2 / sum(1 / count for count in seeds)


def probability_of_improvement(first: list[np.ndarray], second: list[np.ndarray]) -> Estimate:
    """The chance that a run of the first beats one of the second, on a task drawn at random. A tie counts half.

    On one task, whatever the returns are like, it varies no more than a share of as many trials as the smaller side
    has seeds (van Dantzig's bound for the statistic of Mann and Whitney).
    """
    chance = float(np.mean([(np.sign(x[:, None] - y).mean() + 1) / 2 for x, y in zip(first, second)]))
    seeds = [min(len(x), len(y)) for x, y in zip(first, second)]
    if min(seeds) < LEAST_SEEDS:
        return Estimate(chance)
    return Estimate(chance, *map(float, share_interval(chance, worth_in_trials(seeds))))
