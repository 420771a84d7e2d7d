"""What far longer runs show of a task, to hold advice against. The rule here owes nothing to those of `advise`."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from rightnet.stored.architectures import short_name
from rightnet.stored.protocols import Json
from rightnet.stored.runs import read_run
from rightnet.tools.report.curves import end_of
from rightnet.tools.sweep.command import plan_contests, reported_jobs
from rightnet.tools.sweep.flags import split_flags
from rightnet.tools.sweep.local import LocalPool
from rightnet.tools.sweep.options import parse_options
from rightnet.tools.sweep.queue import Queue

LONGER = 20  # times the steps of the finals
MARGIN = 0.05  # of the best return


class Truth(NamedTuple):
    returns: dict[str, list[float]]  # of each architecture's seeds
    advised: str | None  # its key among those

    def mean(self, name: str) -> float:
        return fmean(self.returns[name])

    def best(self) -> str:
        return max(self.returns, key=self.mean)

    def is_close_to_the_best(self, name: str) -> bool:
        best = self.mean(self.best())
        return best - self.mean(name) <= MARGIN * abs(best)

    def needs_memory(self) -> bool:
        """Whether the best with memory beats all without it, on every seed and by more than the margin."""
        plain = [name for name in self.returns if name in ("ppo-1", "advised=ppo-1")]
        best = self.best()
        on_every_seed = min(self.returns[best]) > max(max(self.returns[name]) for name in plain)
        return on_every_seed and not any(map(self.is_close_to_the_best, plain))


def final_steps(advice: Json) -> int:
    flags = {flag.name: flag.words for flag in split_flags(shlex.split(advice["command"])[2:])}
    return int(flags["total-timesteps"][1])


def as_variant(advice: Json) -> str:
    """The advised command as an architecture of a sweep, without its task and its length."""
    flags = split_flags(shlex.split(advice["command"])[2:])
    words = [word for flag in flags if flag.name not in ("gym-id", "total-timesteps") for word in flag.words]
    return f"advised={shlex.join([advice['best'], *words])}"


def find_truth(task: str, advice: Json, rivals: list[str], seeds: list[int], out: Path) -> Truth:
    advised = [as_variant(advice)] if advice["best"] else []
    line = ["--task", task, "--archs", "ppo-1", *rivals, *advised, "--seeds", *map(str, seeds), "--out", str(out)]
    options, words = parse_options([*line, "--", "--total-timesteps", str(LONGER * final_steps(advice))])
    variants = [contest.trials[0].variant for contest in plan_contests(options, words)]
    jobs = reported_jobs(variants, options)
    queue = Queue(LocalPool(variants, len(jobs), None))
    queue.run(jobs)
    for job, cause in queue.failures:
        sys.exit(f"error: {job.label} failed: {cause}. Its log is {job.log}")
    returns: dict[str, list[float]] = {}
    for job in jobs:
        returns.setdefault(short_name(job.variant.architecture), []).append(end_of(read_run(job.folder)))
    return Truth(returns, short_name(advised[0]) if advised else None)
