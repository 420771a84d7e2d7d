"""Choose each architecture's rate and other settings, with the same effort for all, on seeds that are not reported."""

from __future__ import annotations

from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from rightnet.stored.protocols import Json
from rightnet.stored.runs import TUNING_FOLDER, Unusable, read_run
from rightnet.stored.settings import Settings

from .jobs import Job, Variant, find_job


class Score(NamedTuple):
    """Means over the tuning seeds. Where trials end level, as on a task that all solve, the faster learner wins."""

    final_return: float
    return_throughout: float


class Trial(NamedTuple):
    settings: Settings  # what is tried, as the user wrote it
    variant: Variant


class Contest(NamedTuple):
    """The trials of one architecture on one task. Where nothing is tuned there is one, which wins without a run."""

    trials: list[Trial]
    seeds: list[int]
    out: Path

    def jobs_of(self, trial: Trial) -> list[Job]:
        return [find_job(trial.variant, seed, self.out / TUNING_FOLDER) for seed in self.seeds]

    def jobs(self) -> list[Job]:
        return [job for trial in self.trials for job in self.jobs_of(trial)] if len(self.trials) > 1 else []

    def due(self) -> list[Job]:
        """A trial that failed has had its turn, so that the choice stays put; but not if all have, as after a fault."""
        jobs = [job for job in self.jobs() if job.state != "finished"]
        return [job for job in jobs if not job.has_failed] if jobs and self.ranking() else jobs

    def score(self, trial: Trial) -> Score | None:
        """A trial in which any seed failed has no score."""
        try:
            runs = [read_run(job.folder) for job in self.jobs_of(trial)]
        except Unusable:
            return None
        return Score(fmean(run.final_return for run in runs), fmean(run.curve.returns.mean() for run in runs))

    def ranking(self) -> list[tuple[Trial, Score]]:
        """The trials that have a score, the best first."""
        scored = [(trial, score) for trial in self.trials if (score := self.score(trial))]
        return sorted(scored, key=lambda pair: pair[1], reverse=True)

    def winner(self) -> Variant | None:
        """None if it is not known yet."""
        if len(self.trials) == 1:
            return self.trials[0].variant
        ranking = [] if self.due() else self.ranking()
        return ranking[0][0].variant if ranking else None

    def choice(self, winner: Variant) -> Settings:
        """Its values of the settings that were searched. A matched width is its own."""
        return {name: vars(winner.args)[name] for name in self.trials[0].settings}

    def record(self, winner: Variant, rates: list[float], with_trials: bool) -> Json:
        """The winner's entry in sweep.json."""
        record: Json = {
            "task": winner.task,
            "architecture": winner.architecture,
            "parameters": winner.parameters,
            "target_parameters": winner.target,
            "sizes": winner.sizes,
            "learning_rate": winner.args.learning_rate,
        }
        if rates and (ranking := self.ranking()):
            best = {trial.variant.args.learning_rate: score._asdict() for trial, score in reversed(ranking)}
            record |= {"tuning_seeds": self.seeds, "tuning_scores": {str(rate): best.get(rate) for rate in rates}}
        if with_trials:
            trials = [self.describe(trial) for trial in self.trials]
            record |= {"tuning_seeds": self.seeds, "tuned": self.choice(winner), "trials": trials}
        return record

    def describe(self, trial: Trial) -> Json:
        score = self.score(trial)
        return {"settings": trial.settings, "parameters": trial.variant.parameters, "score": score and score._asdict()}
