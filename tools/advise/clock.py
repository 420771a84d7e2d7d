"""Advice within a time limit: what runs will cost, how long they may be, and a queue that keeps to the clock."""

from __future__ import annotations

import heapq
import time
from collections import deque
from collections.abc import Callable
from statistics import fmean
from typing import Any

from tqdm import tqdm

from rightnet.stored.task_digest import task_digest
from rightnet.stored.usage import UsageError
from rightnet.tools.sweep.jobs import Job, Variant, latest_step, read_json
from rightnet.tools.sweep.queue import Pool, Progress, Queue, say

# A step's cost beside the GRU's, until the architecture has been timed on this task. From the benchmark on CartPole.
USUAL_COSTS = {"ppo-1": 0.6, "ppo-4": 0.7, "lstm": 1.2, "gru": 1.0, "trxl": 1.7, "gtrxl": 2.5, "mamba": 2.0}
OTHER_COST, GRU_SECONDS, IMAGE_SECONDS = 2.0, 6e-5, 3e-3
OVERTIME = 0.08  # of the whole time, after which runs that are still going are stopped


class Costs:
    """The seconds that a run will take. `known` is kept with the plan."""

    def __init__(self, known: dict[str, Any], task_seconds: float, start_up: float) -> None:
        self.speeds, self.overheads = known.setdefault("speeds", {}), known.setdefault("overheads", [])
        self.task_seconds, self.start_up = task_seconds, start_up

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
    low, high = 0, 2**30
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if seconds_for(middle) <= seconds else (low, middle)
    return low


class Clock:
    """The time of all the starts of one piece of advice, added up. It is also the display."""

    def __init__(self, total: float, spent_before: float, began: float) -> None:
        self.total, self.origin = total, began - spent_before
        self.reserve = min(0.1 * total, 120)  # for the report
        self.stage, self.shown_at = "", time.monotonic()
        form = "{percentage:3.0f}%|{bar}| {desc}"
        self.bar = tqdm(total=total, bar_format=form, disable=None, leave=False)

    def spent(self) -> float:
        return time.monotonic() - self.origin

    def left(self) -> float:
        """For training."""
        return self.total - self.reserve - self.spent()

    def show(self, counts: str) -> None:
        text = f"{self.stage}, {counts}, {tqdm.format_interval(max(0, self.total - self.spent()))} left"
        if not self.bar.disable:
            self.bar.n = min(self.spent(), self.total)
            self.bar.set_description_str(text)
        elif time.monotonic() > self.shown_at + 30:
            say(text)
            self.shown_at = time.monotonic()


class StageProgress(Progress):
    """Speaks only of the runs that fail."""

    def __init__(self, jobs: list[Job], clock: Clock) -> None:
        self.clock, self.ended, self.bar = clock, 0, tqdm(disable=True)

    def end(self, job: Job, outcome: str, failed: bool) -> None:
        self.ended += 1
        if failed:
            say(f"{job.variant.architecture}, seed {job.seed}: {outcome}")

    def show(self, reached: list[int | None]) -> None:
        self.clock.show(f"{self.ended} runs done and {len(reached)} running")


def refuse_edit(variant: Variant) -> None:
    """A process that is kept warm would go on with the old code, and its runs would pass for those of the new."""
    before, now = variant.task_source, task_digest(variant.script, variant.args)
    if before and now and before.digest != now.digest:
        raise UsageError(
            f"the task was edited meanwhile ({before.changes(now)}): run again, for advice on the new code"
        )


class TimedQueue(Queue):
    """Starts no run that would end after the time is up, and stops any that does."""

    def __init__(self, pool: Pool, clock: Clock, costs: Costs, save: Callable[[], None]) -> None:
        super().__init__(pool)
        self.clock, self.costs, self.save = clock, costs, save
        self.began: dict[int, float] = {}  # by the job's id
        self.is_late, self.ended = False, 0

    def announce(self, jobs: list[Job], waiting: deque[Job]) -> Progress:
        return StageProgress(jobs, self.clock)

    def fill(self, waiting: deque[Job]) -> None:
        while waiting and len(self.running) < self.pool.slots:
            refuse_edit((job := waiting.popleft()).variant)
            if self.costs.seconds_of(job) > self.clock.left() + OVERTIME / 2 * self.clock.total:
                waiting.clear()
            else:
                self.began[id(job)] = time.monotonic()
                super().fill(deque([job]))

    def collect(self, progress: Progress) -> None:
        if not self.is_late and self.clock.left() < -OVERTIME * self.clock.total:
            self.is_late = True
            for _, worker in self.running.values():
                worker.stop()
        super().collect(progress)

    def conclude(self, job: Job, status: int, progress: Progress) -> None:
        self.costs.learn(job, time.monotonic() - self.began.pop(id(job)))
        self.ended += 1
        self.save()
        if not self.is_late:
            super().conclude(job, status, progress)
