"""Trains one run after another in one process, since starting Python and PyTorch can take longer than a short run.

`main` is that process. Its orders and their exit statuses pass through a folder. A user's task may keep state in its
module, so that process never imports one: each of its runs is a fork, or has a new process where forks are unsafe.
"""

from __future__ import annotations

import gc
import io
import json
import math
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import cache
from pathlib import Path

from rightnet.assistant.playing.instances import is_stock
from rightnet.assistant.processes import Child, handling_stops
from rightnet.stored.architectures import KNOWN, base_of, is_script
from rightnet.stored.catalogue import load_script
from rightnet.stored.protocols import Script, file_of

from .jobs import Job, Variant, latest_step
from .local import LocalPool, Place, takes_any_gpu, visible_gpus
from .queue import Worker

LONG_RUN = 60.0  # seconds, beside which a process of its own costs little
USUAL_SPEED = 20_000  # steps a second
CAN_FORK = sys.platform == "linux"
WARM_UP = "--gym-id CartPole-v1 --env-backend python --num-envs 8 --num-steps 16 --total-timesteps 256 --threads 1"


class Runner(Child):
    """As a sweep's worker, it stands for its latest run. A run that fails or is stopped ends the process."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.scratch = tempfile.TemporaryDirectory(prefix="rightnet-")
        self.mail = Path(self.scratch.name)
        super().__init__("tools.sweep.warm", [str(self.mail)], self.mail / "log", env=place.variables())

    def begin(self, job: Job) -> None:
        self.folder = job.folder
        words = job.words() + self.place.words()
        order = {
            "architecture": job.variant.architecture,
            "words": words,
            "log": str(job.log.absolute()),
            "forks": not is_stock(job.variant.script, job.variant.args),
            "may_warm_up": not visible_gpus(),  # a fork can use neither CUDA nor autograd once they have met a GPU
        }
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
    def __init__(
        self, variants: list[Variant], jobs: int | None, seconds_of: Callable[[Job], float], runs: int = sys.maxsize
    ) -> None:
        super().__init__(variants, runs, jobs)
        self.seconds_of = seconds_of
        self.runners: dict[int, Runner] = {}  # by slot

    def start(self, job: Job, slot: int) -> Worker:
        place = self.place_for(job.variant, slot)
        is_long = self.seconds_of(job) > LONG_RUN or job.variant.args.env_workers  # workers are slow to start anyway
        is_apart = is_long or not can_keep_warm(job.variant)
        if (old := self.runners.get(slot)) and (is_apart or old.place != place or not old.is_usable()):
            self.runners.pop(slot).close()
        if is_apart:
            return super().start(job, slot)
        if slot not in self.runners:
            self.runners[slot] = Runner(place)
        self.runners[slot].begin(job)
        return self.runners[slot]

    def close(self) -> None:
        while self.runners:
            self.runners.popitem()[1].close()


def likely_seconds(job: Job) -> float:
    """Before anything has been timed: a small network's, on a task that is quick."""
    if job.variant.sees_images or (visible_gpus() and takes_any_gpu(job.variant)):
        return math.inf
    return job.variant.args.total_timesteps / USUAL_SPEED


def can_keep_warm(variant: Variant) -> bool:
    if is_script(base_of(variant.architecture)):  # which may keep state in its own module
        return False
    return CAN_FORK or is_stock(variant.script, variant.args)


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


@cache
def warm_up(architecture: str, mail: Path) -> None:
    """Load what training does, which each fork would otherwise load again."""
    name, flags = KNOWN[architecture]
    with redirect_stdout(io.StringIO()), tempfile.TemporaryDirectory(dir=mail) as folder:
        load_script(name).main([*flags, *WARM_UP.split(), "--run-dir", folder])
    gc.freeze()  # or each fork would copy all that it walks through


def train_in_a_fork(script: Script, words: list[str]) -> None:
    """A run that fails or is stopped ends this process too."""
    sys.stdout.flush()
    with warnings.catch_warnings(action="ignore"):  # of the thread that follows the parent, which holds no lock
        fork = os.fork()
    if not fork:
        forget_peak_memory()
        script.main(words)
        sys.exit()
    stops: list[int] = []

    def pass_on(number: int, _: object) -> None:
        stops.append(number)
        os.kill(fork, number)

    with handling_stops(pass_on):
        while not (ended := os.waitpid(fork, os.WNOHANG))[0]:  # a wait would not hear the other thread's signal
            time.sleep(0.01)
    if (status := os.waitstatus_to_exitcode(ended[1])) or stops:
        sys.exit(128 - status if status < 0 else status)


def main(argv: list[str]) -> None:
    mail = Path(argv[0])
    while True:
        while not (mail / "order").exists():
            time.sleep(0.01)
        order = json.loads((mail / "order").read_text())
        (mail / "order").unlink()
        send_output_to(order["log"])
        script = load_script(KNOWN[order["architecture"]].script)
        sys.argv = [str(file_of(script)), *order["words"]]  # as in a process of its own
        if order["forks"]:
            if order["may_warm_up"]:
                warm_up(order["architecture"], mail)
            train_in_a_fork(script, order["words"])
        else:
            forget_peak_memory()
            script.main(order["words"])
        sys.stdout.flush()
        (mail / "done").touch()
