"""The one clock that times both our scripts and their peers. On the CPU it needs no torch, which a peer may lack."""

from __future__ import annotations

import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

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


@dataclass
class Clock:
    """Marks the end of each iteration. After the warm-up, it ends the run at `limit` iterations or after `seconds`."""

    launched: float
    warm_up: int
    seconds: float
    device: str
    limit: int | None = None
    iterations: int = 0
    marks: list[Json] = field(default_factory=list)  # from the end of the warm-up on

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
        self.marks.append({"step": step, "seconds": self.now(), "peak_rss_gb": peak_rss_gb()})
        timed = len(self.marks) - 1
        seconds = self.marks[-1]["seconds"] - self.marks[0]["seconds"]
        if timed and (timed == self.limit or seconds >= self.seconds):
            raise TimeIsUp

    def results(self) -> Json:
        peak_gpu_gb = None
        if self.device.startswith("cuda"):
            import torch

            peak_gpu_gb = torch.cuda.max_memory_allocated(self.device) / 1e9
        return {"marks": self.marks, "peak_gpu_gb": peak_gpu_gb}
