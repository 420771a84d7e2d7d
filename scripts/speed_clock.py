"""The one clock that times both our scripts and their peers."""

from __future__ import annotations

import re
import sys
import time
from pathlib import Path
from typing import TypedDict

import torch

from .protocols import Json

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


class Clock:
    """Marks the end of each iteration, and ends the run once `seconds` have passed since the warm-up."""

    def __init__(self, launched: float, warm_up: int, seconds: float, device: str) -> None:
        self.launched, self.warm_up, self.seconds, self.device = launched, warm_up, seconds, torch.device(device)
        self.iterations = 0
        self.marks: list[Mark] = []  # from the end of the warm-up on

    def now(self) -> float:
        """Seconds since the process was launched, once the device has caught up."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.monotonic() - self.launched

    def tick(self, step: int) -> None:
        self.iterations += 1
        if self.iterations >= self.warm_up:
            self.marks.append({"step": step, "seconds": self.now(), "peak_rss_gb": peak_rss_gb()})
        if len(self.marks) > 1 and self.marks[-1]["seconds"] - self.marks[0]["seconds"] >= self.seconds:
            raise TimeIsUp

    def results(self) -> Json:
        gpu = torch.cuda.max_memory_allocated(self.device) / 1e9 if self.device.type == "cuda" else None
        return {"marks": self.marks, "peak_gpu_gb": gpu, "threads": torch.get_num_threads()}
