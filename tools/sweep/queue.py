"""Keep a pool busy with a sweep's runs, under one progress display, until they are done or a signal says stop."""

from __future__ import annotations

import shlex
import signal
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from tqdm import tqdm

from rightnet.assistant.processes import describe_exit, handling_stops
from rightnet.stored.architectures import KNOWN
from rightnet.stored.sources import stored_script

from .jobs import Job, edit_since, lineage_of, read_json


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


def describe(job: Job) -> str:
    return f"{job.variant.architecture} on {job.variant.task}, seed {job.seed}"


def explain_passed_over(jobs: list[Job]) -> None:
    """Why a run begins anew, although there is a folder with its settings and its seed."""
    for job in jobs:
        for folder in job.passed_over if job.state == "new" else ():
            edit, script = edit_since(folder, job.variant), KNOWN[job.variant.architecture].script
            why = f"{edit}, so that run is left as it is, and a new one begins."
            say(f"{describe(job)}: {why if edit else why_passed_over(folder, script)}")
    kept = [job for job in jobs if job.state != "new" and job.variant.task_source]
    if unknown := sum(not lineage_of(job.folder).task_source for job in kept):
        say(
            f"note: {unknown} of these runs record no digest of their task, and are taken to have had today's code. "
            "If you have edited the task since, choose another --out."
        )


def why_passed_over(folder: Path, script: str) -> str:
    why = f"{script}.py has other code than made {folder}, so that run is left as it is, and a new one begins."
    stored = stored_script(folder, script)
    finished = read_json(folder / "summary.json").get("status") == "finished"
    if finished or not stored or not (folder / "checkpoint.pt").exists():
        return why
    command = shlex.join([sys.executable, "-P", str(stored), "--resume", str(folder)])
    return f"{why} To finish it with its own copy, if you trust that: {command}"


class Progress:
    """A bar over the steps of all the runs, or a line every half minute where there is no terminal."""

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs, self.ended, self.failed, self.steps_ended = len(jobs), 0, 0, 0
        self.total, self.printed_at = sum(job.variant.args.total_timesteps for job in jobs), time.monotonic()
        self.bar = tqdm(total=self.total, unit=" steps", unit_scale=True, disable=None, smoothing=0, leave=False)

    def end(self, job: Job, outcome: str, failed: bool) -> None:
        self.ended, self.failed = self.ended + 1, self.failed + failed
        self.steps_ended += job.variant.args.total_timesteps
        say(f"[{self.ended}/{self.jobs}] {describe(job)}: {outcome}")

    def show(self, reached: list[int | None]) -> None:
        steps, queued = self.steps_ended + sum(filter(None, reached)), reached.count(None)
        counts = f"{self.ended} of {self.jobs} ended, {self.failed} failed, {len(reached) - queued} running"
        counts += f", {queued} waiting for a node with room" if queued else ""
        if not self.bar.disable:
            self.bar.set_description_str(counts, refresh=False)
            self.bar.update(steps - self.bar.n)
        elif time.monotonic() > self.printed_at + 30:
            say(f"{counts}, {steps / self.total:.0%} of the steps")
            self.printed_at = time.monotonic()


class Queue:
    def __init__(self, pool: Pool) -> None:
        self.pool, self.stop_signal, self.impatient = pool, 0, False
        self.running: dict[int, tuple[Job, Worker]] = {}  # by slot
        self.failures: list[Failure] = []

    def on_signal(self, number: int, _: object) -> None:
        self.impatient |= bool(self.stop_signal) and number == signal.SIGINT
        self.stop_signal = number

    def run(self, jobs: list[Job]) -> None:
        """Train what is not finished. After a signal, waits for the runs to save, and exits."""
        waiting = deque(job for job in jobs if job.state != "finished")
        progress = self.announce(jobs, waiting)
        with handling_stops(self.on_signal), progress.bar:
            try:
                while (waiting or self.running) and not self.stop_signal:
                    self.fill(waiting)
                    self.collect(progress)
                if self.stop_signal:
                    say("Stopping: each run saves after its update. Ctrl-C now would stop them at once.")
                    for _, worker in self.running.values():
                        worker.stop()
                while self.running and not self.impatient:
                    self.collect(progress)
            finally:
                for _, worker in self.running.values():
                    worker.kill()
        if self.stop_signal:
            say("Stopped. The same command goes on from here.")
            raise SystemExit(128 + self.stop_signal)

    def announce(self, jobs: list[Job], waiting: deque[Job]) -> Progress:
        cut_off = sum(job.state == "cut off" for job in jobs)
        say(f"{len(jobs)} runs: {len(jobs) - len(waiting)} finished, {cut_off} to resume, {len(waiting) - cut_off} new")
        explain_passed_over(jobs)
        return Progress(list(waiting))

    def fill(self, waiting: deque[Job]) -> None:
        while waiting and len(self.running) < self.pool.slots:
            job, slot = waiting.popleft(), min(set(range(len(self.running) + 1)) - self.running.keys())
            job.folder.parent.mkdir(parents=True, exist_ok=True)
            self.running[slot] = job, self.pool.start(job, slot)

    def collect(self, progress: Progress) -> None:
        time.sleep(0.1)
        for slot, (job, worker) in list(self.running.items()):
            if (status := worker.poll()) is not None:
                del self.running[slot]
                self.conclude(job, status, progress)
        progress.show([worker.step() for _, worker in self.running.values()])

    def conclude(self, job: Job, status: int, progress: Progress) -> None:
        summary = read_json(job.folder / "summary.json")
        if summary.get("status") == "finished":
            score = summary.get("final_return")
            progress.end(job, "no episode ended" if score is None else f"final return {score:.4g}", failed=False)
        elif not self.stop_signal:
            self.failures.append(Failure(job, summary.get("error") or describe_exit(status)))
            progress.end(job, f"failed; see {job.log}", failed=True)
