"""Keep a pool busy with a sweep's runs, under one progress display, until they are done or a signal says stop."""

from __future__ import annotations

import itertools
import signal
import sys
import time
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tqdm import tqdm

from rightnet.assistant.processes import describe_exit, handling_stops
from rightnet.plumbing.consent import resume_command
from rightnet.stored.protocols import file_of
from rightnet.stored.runs import read_json
from rightnet.stored.sources import stored_script

from .jobs import Job, edit_since, lineage_of


class Worker(Protocol):
    """A run that is under way."""

    def poll(self) -> int | None: ...  # the exit status, once it has ended
    def step(self) -> int | None: ...  # how far it is; None while it waits for a machine
    def stop(self) -> None: ...  # ask it to save and end
    def kill(self) -> None: ...


class Pool(Protocol):
    slots: int

    def start(self, job: Job, slot: int) -> Worker: ...


class Failure(NamedTuple):
    job: Job
    cause: str


def say(text: str) -> None:
    with suppress(OSError):  # Ctrl-C also ends the `tee` that reads this, and the runs have yet to save
        tqdm.write(text, sys.stderr)


def explain_passed_over(jobs: list[Job]) -> None:
    """Why a run begins anew, although there is a folder with its settings and its seed."""
    for job in jobs:
        for folder in job.passed_over if job.state == "new" else ():
            edit = edit_since(folder, job.variant)
            why = f"{edit}, so that run is left as it is, and a new one begins."
            say(f"{job.label}: {why if edit else why_passed_over(folder, job)}")
    kept = [job for job in jobs if job.state != "new" and job.variant.task_source]
    if unknown := sum(not lineage_of(job.folder).task_source for job in kept):
        say(
            f"note: {unknown} of these runs record no digest of their task, and are taken to have had today's code. "
            "If you have edited the task since, choose another --out."
        )


def why_passed_over(folder: Path, job: Job) -> str:
    script = file_of(job.variant.script).stem
    why = f"{script}.py has other code than made {folder}, so that run is left as it is, and a new one begins."
    stored = stored_script(folder, script)
    finished = read_json(folder / "summary.json").get("status") == "finished"
    if finished or not stored or not (folder / "checkpoint.pt").exists():
        return why
    command = resume_command([sys.executable, "-P", str(stored)], folder, vars(job.variant.args))
    return f"{why} To finish it with its own copy, if you trust that: {command}"


class StatusLine:
    """A bar, or a line every half minute where there is no terminal."""

    def __init__(self, total: float, **form: Any) -> None:
        self.total = total
        self.bar = tqdm(total=total, disable=None, leave=False, **form)
        self.said_at = time.monotonic()

    def show(self, done: float, text: str) -> None:
        if not self.bar.disable:
            self.bar.set_description_str(text, refresh=False)
            self.bar.update(done - self.bar.n)
        elif time.monotonic() > self.said_at + 30:
            say(f"{text} ({done / self.total:.0%})")
            self.said_at = time.monotonic()


class Queue:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.waiting: deque[Job] = deque()
        self.running: dict[int, tuple[Job, Worker]] = {}  # by slot
        self.ended: list[Job] = []  # in the latest call of `run`
        self.failures: list[Failure] = []  # in any
        self.stop_signal = 0
        self.impatient = False

    def on_signal(self, number: int, _: object) -> None:
        self.impatient |= bool(self.stop_signal) and number == signal.SIGINT
        self.stop_signal = number

    def run(self, jobs: list[Job]) -> None:
        """Train what is not finished. After a signal, waits for the runs to save, and exits."""
        self.waiting = deque(job for job in jobs if job.state != "finished")
        self.ended = []
        line = self.announce(jobs)
        with handling_stops(self.on_signal), line.bar:
            try:
                while (self.waiting or self.running) and not self.stop_signal:
                    while self.waiting and len(self.running) < self.pool.slots:
                        self.start(self.waiting.popleft())
                    self.collect(line)
                if self.stop_signal:
                    say("Stopping: each run saves after its update. Ctrl-C now would stop them at once.")
                    self.stop_all()
                while self.running and not self.impatient:
                    self.collect(line)
            finally:
                for _, worker in self.running.values():
                    worker.kill()
        if self.stop_signal:
            say("Stopped. The same command goes on from here.")
            raise SystemExit(128 + self.stop_signal)

    def start(self, job: Job) -> None:
        slot = next(slot for slot in itertools.count() if slot not in self.running)
        job.folder.parent.mkdir(parents=True, exist_ok=True)
        self.running[slot] = job, self.pool.start(job, slot)

    def stop_all(self) -> None:
        for _, worker in self.running.values():
            worker.stop()

    def collect(self, line: StatusLine) -> None:
        time.sleep(0.1)
        for slot, (job, worker) in list(self.running.items()):
            if (status := worker.poll()) is not None:
                del self.running[slot]
                self.ended.append(job)
                self.conclude(job, status)
        self.show(line)

    def conclude(self, job: Job, status: int) -> None:
        summary = read_json(job.folder / "summary.json")
        if summary.get("status") == "finished":
            self.tell_return(job, summary.get("final_return"))
        elif not self.stop_signal:
            self.failures.append(Failure(job, summary.get("error") or describe_exit(status)))
            say(f"{job.label}: failed; see {job.log}")

    # What the user is told. `advise` tells otherwise.

    def announce(self, jobs: list[Job]) -> StatusLine:
        states = Counter(job.state for job in jobs)
        say(f"{len(jobs)} runs: {states['finished']} finished, {states['cut off']} to resume, {states['new']} new")
        explain_passed_over(jobs)
        return StatusLine(total_steps(self.waiting), unit=" steps", unit_scale=True, smoothing=0)

    def tell_return(self, job: Job, score: float | None) -> None:
        outcome = "no episode ended" if score is None else f"final return {score:.4g}"
        say(f"[{self.tally()}] {job.label}: {outcome}")

    def show(self, line: StatusLine) -> None:
        reached = [worker.step() for _, worker in self.running.values()]
        queued = reached.count(None)
        counts = f"{self.tally()} ended, {len(self.failures)} failed, {len(reached) - queued} running"
        counts += f", {queued} waiting for a node with room" if queued else ""
        line.show(total_steps(self.ended) + sum(filter(None, reached)), counts)

    def tally(self) -> str:
        return f"{len(self.ended)}/{len(self.ended) + len(self.running) + len(self.waiting)}"


def total_steps(jobs: Iterable[Job]) -> int:
    return sum(job.variant.args.total_timesteps for job in jobs)
