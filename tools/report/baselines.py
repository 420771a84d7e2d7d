"""How the trained agents compare with the user's own policy, or with a score that the user gave."""

from __future__ import annotations

import math

import numpy as np

from rightnet.stored.runs import Baseline, Run

from .document import listed, number, with_interval
from .intervals import LEAST_SEEDS, Estimate, student_t


def baseline_of(runs: list[Run]) -> Baseline | None:
    """The latest that was given for these runs."""
    return max((run.baseline for run in runs if run.baseline), key=lambda baseline: baseline.since, default=None)


def margin_of(baseline: Baseline) -> float:
    return student_t(baseline.episodes - 1) * baseline.error if baseline.episodes > 1 else 0.0


def describe_score(baseline: Baseline) -> str:
    mean, margin = baseline.mean, margin_of(baseline)
    return with_interval(Estimate(mean, mean - margin, mean + margin)) if margin else number(mean)


def describe_gap(label: str, returns: np.ndarray, baseline: Baseline) -> str:
    gap = float(returns.mean()) - baseline.mean
    words = f"{label} is {'ahead' if gap >= 0 else 'behind'} by"
    if len(returns) < LEAST_SEEDS:
        return f"{words} {with_interval(Estimate(abs(gap)))}"
    own = student_t(len(returns) - 1) * float(returns.std(ddof=1)) / math.sqrt(len(returns))
    margin = math.hypot(own, margin_of(baseline))
    return f"{words} {with_interval(Estimate(abs(gap), abs(gap) - margin, abs(gap) + margin))}"


def against_baseline(baseline: Baseline, returns: dict[str, np.ndarray]) -> str:
    """`returns` has the seeds of each agent that is to be compared, by its label."""
    subject = f"Your baseline, {baseline.policy}, scores" if baseline.policy else "Your baseline is"
    gaps = listed([describe_gap(label, own, baseline) for label, own in returns.items()])
    return f"{subject} {describe_score(baseline)}" + (f": {gaps}." if gaps else ".")
