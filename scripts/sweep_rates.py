"""Choose each architecture's learning rate, with the same effort for all, on seeds that are not reported."""

from __future__ import annotations

import itertools
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from .report_runs import TUNING_FOLDER, Unusable, read_run
from .sweep_jobs import Job, Variant, find_job
from .usage import require


class Score(NamedTuple):
    """Means over the tuning seeds. Where rates end level, as on a task that all solve, the faster learner wins."""

    final_return: float
    return_throughout: float


class Tuning:
    def __init__(self, rates: list[float], seeds: list[int] | None, reported: list[int], out: Path) -> None:
        unreported = (seed for seed in itertools.count(1001) if seed not in reported)
        self.rates, self.seeds = rates, seeds or list(itertools.islice(unreported, 2))
        self.root = out / TUNING_FOLDER
        require(rates or not seeds, "--tuning-seeds has nothing to tune: add --learning-rates")
        for seed in self.seeds:
            require(seed not in reported, f"--tuning-seeds {seed} is in --seeds too: tune on seeds that are not")

    def jobs_at(self, variant: Variant, rate: float) -> list[Job]:
        return [find_job(variant.with_settings(learning_rate=rate), seed, self.root) for seed in self.seeds]

    def jobs(self, variants: list[Variant]) -> list[Job]:
        rates = self.rates if len(self.rates) > 1 else []  # a single rate leaves nothing to choose
        return [job for variant in variants for rate in rates for job in self.jobs_at(variant, rate)]

    def due(self, variant: Variant) -> list[Job]:
        """A rate that failed has had its turn, so that the choice stays put; but not if all have, as after a fault."""
        jobs = [job for job in self.jobs([variant]) if job.state != "finished"]
        return [job for job in jobs if not job.has_failed] if jobs and self.scores(variant) else jobs

    def scores(self, variant: Variant) -> dict[float, Score]:
        """A rate at which any seed failed has no score."""
        scores = {}
        for rate in self.rates:
            try:
                runs = [read_run(job.folder) for job in self.jobs_at(variant, rate)]
            except Unusable:
                continue
            final, throughout = zip(*((run.final_return, run.curve.returns.mean()) for run in runs))
            scores[rate] = Score(fmean(final), fmean(throughout))
        return scores

    def choose(self, variant: Variant) -> Variant | None:
        """The variant at its best rate; None if that is not known yet."""
        if len(self.rates) < 2:
            return variant.with_settings(learning_rate=self.rates[0]) if self.rates else variant
        scores = {} if self.due(variant) else self.scores(variant)
        return variant.with_settings(learning_rate=max(scores, key=scores.__getitem__)) if scores else None
