"""Advice within a time limit: what runs will cost, how long they may be, and a queue that keeps to the clock."""

from __future__ import annotations

import heapq
import time
from bisect import bisect_right
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from rightnet.stored.runs import read_json
from rightnet.stored.usage import require
from rightnet.tools.sweep.jobs import Job, Variant, latest_step
from rightnet.tools.sweep.queue import Failure, Pool, Queue, StatusLine, Worker, say

# A step's cost beside the GRU's, until the architecture has been timed on this task. From the benchmark on CartPole.
USUAL_COSTS = {"ppo-1": 0.6, "ppo-4": 0.7, "lstm": 1.2, "gru": 1.0, "trxl": 1.7, "gtrxl": 2.5, "mamba": 2.0}
OTHER_COST = 2.0
GRU_SECONDS, IMAGE_SECONDS = 6e-5, 3e-3  # of the GRU's step, on vectors and on images
PATIENCE, FIRST_PATIENCE = 15.0, 90.0  # the least seconds without progress that are a hang; a first run may compile
OVERTIME = 0.08  # of the whole time, after which runs that are still going are stopped


class Costs:
    """The seconds that a run will take. `known` is kept with the plan."""

    def __init__(self, known: dict[str, Any], task_seconds: float, start_up: float) -> None:
        self.speeds = known.setdefault("speeds", {})  # the seconds and the steps of each architecture
        self.overheads = known.setdefault("overheads", [])  # the seconds of the latest runs that were not training
        self.task_seconds = task_seconds
        self.start_up = start_up

    def step_seconds(self, variant: Variant) -> float:
        if own := self.speeds.get(variant.architecture):
            return float(own["seconds"] / own["steps"])
        units = [
            max(0, x["seconds"] / x["steps"] - self.task_seconds) / USUAL_COSTS.get(name, OTHER_COST)
            for name, x in self.speeds.items()
        ]
        unit = fmean(units) if units else IMAGE_SECONDS if variant.sees_images else GRU_SECONDS
        return self.task_seconds + unit * USUAL_COSTS.get(variant.architecture, OTHER_COST)

    def seconds(self, variant: Variant, steps: int) -> float:
        start_up = min(self.overheads) if len(self.overheads) > 4 else self.start_up  # the first ones load and compile
        return float(start_up + steps * self.step_seconds(variant))

    def seconds_of(self, job: Job) -> float:
        return self.seconds(job.variant, job.variant.args.total_timesteps - latest_step(job.folder))

    def learn(self, job: Job, wall_seconds: float) -> None:
        summary = read_json(job.folder / "summary.json")
        if summary.get("status") == "finished" and job.state == "new":
            own = self.speeds.setdefault(job.variant.architecture, {"seconds": 0.0, "steps": 0})
            own["seconds"] = own["seconds"] / 2 + summary["train_seconds"]  # the latest runs count most
            own["steps"] = own["steps"] / 2 + summary["global_step"]
            self.overheads[:] = [*self.overheads[-14:], max(0, wall_seconds - summary["train_seconds"])]


def makespan(durations: list[float], slots: int) -> float:
    """How long jobs take if each goes, in turn, to the first slot that is free."""
    ends = [0.0] * min(slots, len(durations))
    for duration in durations:
        heapq.heapreplace(ends, ends[0] + duration)
    return max(ends, default=0.0)


def most_that_fits(seconds_for: Callable[[int], float], seconds: float) -> int:
    """The largest count whose time is within `seconds`; 0 if there is none."""
    return bisect_right(range(1, 2**30), seconds, key=seconds_for)


class Clock:
    """The time of all the starts of one piece of advice, added up."""

    def __init__(self, total: float, spent_before: float, began: float) -> None:
        self.total = total
        self.origin = began - spent_before
        self.reserve = min(0.1 * total, 15 + total / 100, 120)  # for the report

    def spent(self) -> float:
        return time.monotonic() - self.origin

    def left(self) -> float:
        """For training."""
        return self.total - self.reserve - self.spent()


class TimedQueue(Queue):
    """Starts no run that would end after the time is up, and stops any that does."""

    def __init__(self, pool: Pool, clock: Clock, costs: Costs, save: Callable[[], None]) -> None:
        super().__init__(pool)
        self.clock = clock
        self.costs = costs
        self.save = save
        self.began: dict[Path, float] = {}  # when each run did
        self.progress: dict[Path, tuple[int | None, float]] = {}  # each run's step, and when it got there
        self.stage = ""
        self.is_late = False
        self.runs_ended = 0  # in all the stages

    def start(self, job: Job) -> None:
        files = job.variant.edited_files()  # a process that is kept warm would go on with the old code
        require(not files, f"the task was edited meanwhile ({files}): run again, for advice on the new code")
        if self.costs.seconds_of(job) > self.clock.left() + OVERTIME / 2 * self.clock.total:
            self.waiting.clear()
        else:
            self.began[job.folder] = time.monotonic()
            self.progress.pop(job.folder, None)
            super().start(job)

    def collect(self, line: StatusLine) -> None:
        if not self.is_late and self.clock.left() < -OVERTIME * self.clock.total:
            self.is_late = True
            self.stop_all()
        for slot, (job, worker) in list(self.running.items()):
            if seconds := self.seconds_hung(job, worker):
                worker.kill()
                del self.running[slot]
                self.failures.append(Failure(job, f"it hung, with no progress in {seconds:.0f} seconds"))
                say(f"{job.label}: {self.failures[-1].cause}; see {job.log}")
        super().collect(line)

    def seconds_hung(self, job: Job, worker: Worker) -> float:
        """0, unless it has stood still for as long as the whole run should take."""
        step, now = worker.step(), time.monotonic()
        if step is None or self.progress.get(job.folder, (None,))[0] != step:  # None waits for a machine
            self.progress[job.folder] = step, now
        still = now - self.progress[job.folder][1]
        least = PATIENCE if job.variant.architecture in self.costs.speeds else FIRST_PATIENCE
        return still if still > max(least, self.costs.seconds(job.variant, job.variant.args.total_timesteps)) else 0

    def conclude(self, job: Job, status: int) -> None:
        self.costs.learn(job, time.monotonic() - self.began[job.folder])
        self.runs_ended += 1
        self.save()
        if not self.is_late:
            super().conclude(job, status)

    def announce(self, jobs: list[Job]) -> StatusLine:
        return StatusLine(self.clock.total, bar_format="{percentage:3.0f}%|{bar}| {desc}")

    def tell_return(self, job: Job, score: float | None) -> None:
        """Only the runs that fail are worth a line."""

    def show(self, line: StatusLine) -> None:
        spent = min(self.clock.spent(), self.clock.total)
        left = tqdm.format_interval(self.clock.total - spent)
        line.show(spent, f"{self.stage}, {len(self.ended)} runs done and {len(self.running)} running, {left} left")
