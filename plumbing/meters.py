"""A run's counters, clocks and memory peaks."""

from __future__ import annotations

import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch


class Stopwatch:
    """Adds up the time inside its `with` blocks. CUDA notes the times itself, so that no block waits for it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.calls = 0
        self.began: Any = None  # while it is within a block
        self.seconds = 0.0  # without the blocks in `unread`
        self.unread: list[tuple[Any, Any]] = []  # CUDA's events at the two ends of each block

    def now(self) -> Any:
        if self.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self.device))
            return event
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    def __enter__(self) -> None:
        self.began = self.now()

    def __exit__(self, *_: object) -> None:
        self.calls += 1
        if self.device.type == "cuda":
            self.unread.append((self.began, self.now()))
        else:
            self.seconds += self.now() - self.began
        self.began = None

    def read(self) -> float:
        """The seconds so far, once the device has caught up."""
        while self.unread:
            began, ended = self.unread.pop()
            ended.synchronize()
            self.seconds += began.elapsed_time(ended) / 1000
        return self.seconds


class Meters:
    """A run's counters, clocks and peaks. They add up over resumes. Time work with `acting` and `updating`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.acting = Stopwatch(device)  # these two begin afresh at each log
        self.updating = Stopwatch(device)
        self.global_step = 0
        self.updates = 0
        self.acts = 0
        self.act_seconds = 0.0
        self.train_seconds = 0.0
        self.peaks: dict[str, float] = {}

    def advance(self, steps: int, seconds: float, drift: float | None) -> dict[str, float]:
        """Count the work since the last call, and return its tags."""
        self.global_step += steps
        self.train_seconds += seconds
        self.updates += self.updating.calls
        self.acts += self.acting.calls
        self.act_seconds += self.acting.read()

        tags = {}
        if self.acting.calls:
            tags["metrics/inference_latency"] = self.acting.read() / self.acting.calls
        if self.updating.calls:
            tags["metrics/training_time_per_update"] = self.updating.read() / self.updating.calls
        self.acting = Stopwatch(self.device)
        self.updating = Stopwatch(self.device)

        for tag, gigabytes in peak_memory(self.device).items():
            tags[tag] = gigabytes
            self.note_peak(tag, gigabytes)
        if drift is not None:
            self.note_peak("losses/logprob_drift", drift)
        tags["charts/SPS"] = self.global_step / self.train_seconds
        tags["metrics/train_seconds"] = self.train_seconds
        return tags

    def note_peak(self, tag: str, value: float) -> None:
        self.peaks[tag] = max(self.peaks.get(tag, 0.0), value)

    def summary(self) -> dict[str, Any]:
        return {
            "global_step": self.global_step,
            "sps": self.global_step / self.train_seconds if self.global_step else None,
            "train_seconds": self.train_seconds,
            "inference_latency_ms": 1000 * self.act_seconds / self.acts if self.acts else None,
            "peak_rss_gb": self.peaks.get("metrics/peak_rss_GB"),
            "gpu_allocated_gb": self.peaks.get("metrics/GPU_memory_allocated_GB"),
            "gpu_reserved_gb": self.peaks.get("metrics/GPU_memory_reserved_GB"),
            "max_logprob_drift": self.peaks.get("losses/logprob_drift"),
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, (int, float, dict))}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in self.state_dict():
            setattr(self, name, saved[name])


def peak_memory(device: torch.device) -> dict[str, float]:
    peaks = {}
    with suppress(OSError, IndexError):
        if sys.platform == "linux":  # there getrusage may give the peak of the process that launched this one
            kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
            peaks["metrics/peak_rss_GB"] = int(kilobytes) * 1024e-9
        elif sys.platform == "darwin":
            import resource

            peaks["metrics/peak_rss_GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    if device.type == "cuda":
        peaks["metrics/GPU_memory_allocated_GB"] = torch.cuda.max_memory_allocated(device) / 1e9
        peaks["metrics/GPU_memory_reserved_GB"] = torch.cuda.max_memory_reserved(device) / 1e9
    return peaks
