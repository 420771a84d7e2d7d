"""Trains one run after another in one process, since starting Python and PyTorch can take longer than a short run.

`main` is that process. Its orders and their exit statuses pass through a folder.
"""

from __future__ import annotations

import gc
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rightnet.assistant.processes import Child
from rightnet.stored.architectures import KNOWN
from rightnet.stored.catalogue import load_script
from rightnet.tools.sweep.jobs import Job, Variant, latest_step
from rightnet.tools.sweep.local import LocalPool, Place
from rightnet.tools.sweep.queue import Worker

LONG_RUN = 60.0  # seconds, beside which a process of its own costs little


class Runner(Child):
    """As a sweep's worker, it stands for its latest run. A run that fails or is stopped ends the process."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.scratch = tempfile.TemporaryDirectory(prefix="rightnet-")
        self.mail = Path(self.scratch.name)
        super().__init__("tools.advise.runner", [str(self.mail)], self.mail / "log", env=place.variables())

    def begin(self, job: Job) -> None:
        self.folder = job.folder
        words = job.words() + self.place.words()
        order = {"script": KNOWN[job.variant.architecture].script, "words": words, "log": str(job.log.absolute())}
        (self.mail / "draft").write_text(json.dumps(order))
        (self.mail / "draft").replace(self.mail / "order")

    def poll(self, patience: float | None = 0) -> int | None:
        with suppress(FileNotFoundError):
            (self.mail / "done").unlink()
            return 0
        return super().poll(patience)

    def step(self) -> int:
        return latest_step(self.folder)

    def is_usable(self) -> bool:
        return self.process.poll() is None and not (self.process.stdin and self.process.stdin.closed)

    def close(self) -> None:
        self.kill()
        self.scratch.cleanup()


class WarmPool(LocalPool):
    def __init__(self, variants: list[Variant], jobs: int | None, seconds_of: Callable[[Job], float]) -> None:
        super().__init__(variants, sys.maxsize, jobs)
        self.seconds_of = seconds_of
        self.runners: dict[int, Runner] = {}  # by slot

    def start(self, job: Job, slot: int) -> Worker:
        place = self.place_for(job.variant, slot)
        is_long = self.seconds_of(job) > LONG_RUN or job.variant.args.env_workers  # workers are slow to start anyway
        if (old := self.runners.get(slot)) and (is_long or old.place != place or not old.is_usable()):
            self.runners.pop(slot).close()
        if is_long:
            return super().start(job, slot)
        if slot not in self.runners:
            self.runners[slot] = Runner(place)
        self.runners[slot].begin(job)
        return self.runners[slot]

    def close(self) -> None:
        while self.runners:
            self.runners.popitem()[1].close()


def send_output_to(log: str) -> None:
    with open(log, "ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())


def forget_peak_memory() -> None:
    gc.collect()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Linux then counts the peak afresh
    if (torch := sys.modules["torch"]).cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def main(argv: list[str]) -> None:
    mail = Path(argv[0])
    while True:
        while not (mail / "order").exists():
            time.sleep(0.01)
        order = json.loads((mail / "order").read_text())
        (mail / "order").unlink()
        send_output_to(order["log"])
        load_script(order["script"]).main(order["words"])
        sys.stdout.flush()
        (mail / "done").touch()
        forget_peak_memory()
