"""The one clock that times both our scripts and their peers. On the CPU it needs no torch, which a peer may lack."""

from __future__ import annotations

import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from rightnet.stored.protocols import Json

ENDLESS = 10**9  # a budget of steps that the clock always cuts short


class TimeIsUp(Exception):
    """Breaks out of a training loop."""


def peak_rss_gb() -> float | None:
    """This process's own peak. On Linux, ru_maxrss would begin at the parent's."""
    if sys.platform == "linux":
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    return None


class Mark(TypedDict):
    """The end of an iteration."""

    step: int
    seconds: float
    peak_rss_gb: float | None
    task_seconds: float | None  # spent so far inside the task's own step and reset, if that is measured


class Clock:
    """Marks the end of each iteration. After the warm-up, it ends the run at `limit` iterations or after `seconds`."""

    def __init__(self, launched: float, warm_up: int, seconds: float, device: str, limit: int | None = None) -> None:
        self.launched, self.warm_up, self.seconds, self.device, self.limit = launched, warm_up, seconds, device, limit
        self.iterations = 0
        self.task_seconds: float | None = None
        self.marks: list[Mark] = []  # from the end of the warm-up on

    def now(self) -> float:
        """Seconds since the process was launched, once the device has caught up."""
        if self.device != "cpu":
            import torch

            torch.accelerator.synchronize(self.device)
        return time.monotonic() - self.launched

    def tick(self, step: int) -> None:
        self.iterations += 1
        if self.iterations < self.warm_up:
            return
        self.marks.append(
            Mark(step=step, seconds=self.now(), peak_rss_gb=peak_rss_gb(), task_seconds=self.task_seconds)
        )
        timed, seconds = len(self.marks) - 1, self.marks[-1]["seconds"] - self.marks[0]["seconds"]
        if timed and (timed == self.limit or seconds >= self.seconds):
            raise TimeIsUp

    def peak_gpu_gb(self) -> float | None:
        if not self.device.startswith("cuda"):
            return None
        import torch

        return torch.cuda.max_memory_allocated(self.device) / 1e9

    def results(self) -> Json:
        return {"marks": self.marks, "peak_gpu_gb": self.peak_gpu_gb()}
