"""Choose each architecture's rate and other settings, with the same effort for all, on seeds that are not reported."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from rightnet.stored.protocols import Json
from rightnet.stored.runs import TUNING_FOLDER, Unusable, read_run
from rightnet.stored.settings import Settings
from rightnet.stored.usage import require

from .jobs import Job, Variant, find_job


class Score(NamedTuple):
    """Means over the tuning seeds. Where trials end level, as on a task that all solve, the faster learner wins."""

    final_return: float
    return_throughout: float


class Trial(NamedTuple):
    settings: Settings  # what is tried, as the user wrote it
    variant: Variant


class Tuning:
    """`searches` has the trials of --tune for each variant. Without it, the trials are the rates."""

    def __init__(
        self,
        rates: list[float],
        seeds: list[int] | None,
        reported: list[int],
        out: Path,
        searches: Sequence[list[Trial]] = (),
    ) -> None:
        unreported = (seed for seed in itertools.count(1001) if seed not in reported)
        self.rates, self.seeds = rates, seeds or list(itertools.islice(unreported, 2))
        self.root = out / TUNING_FOLDER
        self.searches = {trial.variant.stem: trials for trials in searches for trial in trials}
        self.subject = "settings" if searches else "learning rates"
        require(rates or searches or not seeds, "--tuning-seeds has nothing to tune: add --learning-rates or --tune")
        for seed in self.seeds:
            require(seed not in reported, f"--tuning-seeds {seed} is in --seeds too: tune on seeds that are not")

    def trials(self, variant: Variant) -> list[Trial]:
        if self.searches:
            return self.searches[variant.stem]
        return [Trial({"learning_rate": rate}, variant.with_settings(learning_rate=rate)) for rate in self.rates]

    def jobs_of(self, trial: Trial) -> list[Job]:
        return [find_job(trial.variant, seed, self.root) for seed in self.seeds]

    def jobs(self, variants: list[Variant]) -> list[Job]:
        contests = [trials for trials in map(self.trials, variants) if len(trials) > 1]  # one leaves nothing to choose
        return [job for trials in contests for trial in trials for job in self.jobs_of(trial)]

    def due(self, variant: Variant) -> list[Job]:
        """A trial that failed has had its turn, so that the choice stays put; but not if all have, as after a fault."""
        jobs = [job for job in self.jobs([variant]) if job.state != "finished"]
        return [job for job in jobs if not job.has_failed] if jobs and self.scored(variant) else jobs

    def score(self, trial: Trial) -> Score | None:
        """A trial in which any seed failed has no score."""
        try:
            runs = [read_run(job.folder) for job in self.jobs_of(trial)]
        except Unusable:
            return None
        final, throughout = zip(*((run.final_return, run.curve.returns.mean()) for run in runs))
        return Score(fmean(final), fmean(throughout))

    def scored(self, variant: Variant) -> list[tuple[Trial, Score]]:
        return [(trial, score) for trial in self.trials(variant) if (score := self.score(trial))]

    def scores(self, variant: Variant) -> dict[float, Score]:
        """The best score at each rate that has one."""
        ranked = sorted(self.scored(variant), key=lambda pair: pair[1])
        return {trial.variant.args.learning_rate: score for trial, score in ranked}

    def choose(self, variant: Variant) -> Variant | None:
        """The variant with its best settings; None if those are not known yet."""
        if len(trials := self.trials(variant)) < 2:
            return trials[0].variant if trials else variant
        scored = [] if self.due(variant) else self.scored(variant)
        return max(scored, key=lambda pair: pair[1])[0].variant if scored else None

    def chosen(self, variant: Variant) -> Settings:
        """The values that a variant has of the settings that were searched. A matched width is its own."""
        return {name: vars(variant.args)[name] for trial in self.trials(variant)[:1] for name in trial.settings}

    def record(self, variant: Variant) -> Json:
        """What sweep.json says of how the variant was chosen."""
        record: Json = {}
        if self.rates and (scores := self.scores(variant)):
            by_rate = {str(rate): scores[rate]._asdict() if rate in scores else None for rate in self.rates}
            record |= {"tuning_seeds": self.seeds, "tuning_scores": by_rate}
        if self.searches:
            trials = [self.describe(trial) for trial in self.trials(variant)]
            record |= {"tuning_seeds": self.seeds, "tuned": self.chosen(variant), "trials": trials}
        return record

    def describe(self, trial: Trial) -> Json:
        score = self.score(trial)
        return {"settings": trial.settings, "parameters": trial.variant.parameters, "score": score and score._asdict()}
