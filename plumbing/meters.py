"""A run's counters, clocks and memory peaks."""

from __future__ import annotations

import importlib
import sys
import time
from contextlib import suppress
from typing import Any

import torch

from .companions import diagnose


class Stopwatch:
    """Adds up the time inside its `with` blocks. CUDA notes the times itself, so that no block waits for it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.calls = 0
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

    def read(self) -> float:
        """The seconds so far, once the device has caught up."""
        while self.unread:
            began, ended = self.unread.pop()
            ended.synchronize()
            self.seconds += began.elapsed_time(ended) / 1000
        return self.seconds


class Meters:
    """A run's counters, clocks and peaks. They add up over resumes."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.acting, self.updating = device, Stopwatch(device), Stopwatch(device)
        self.global_step, self.updates, self.acts, self.act_seconds, self.train_seconds = 0, 0, 0, 0.0, 0.0
        self.peaks: dict[str, float] = {}

    def advance(self, steps: int, seconds: float, drift: float | None) -> dict[str, float]:
        """Count the work since the last call, and return its tags."""
        acting, updating = self.acting, self.updating
        self.acting, self.updating = Stopwatch(self.device), Stopwatch(self.device)
        self.global_step += steps
        self.updates += updating.calls
        self.acts += acting.calls
        self.act_seconds += acting.read()
        self.train_seconds += seconds
        memory = peak_memory(self.device)
        for tag, value in (memory | ({} if drift is None else {"losses/logprob_drift": drift})).items():
            self.peaks[tag] = max(self.peaks.get(tag, 0.0), value)
        clocks = {"metrics/inference_latency": acting, "metrics/training_time_per_update": updating}
        tags = {tag: clock.read() / clock.calls for tag, clock in clocks.items() if clock.calls} | memory
        return tags | {"charts/SPS": self.global_step / self.train_seconds, "metrics/train_seconds": self.train_seconds}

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
        vars(self).update({name: saved[name] for name in self.state_dict()})


def peak_memory(device: torch.device) -> dict[str, float]:
    peaks = {}
    with suppress(ImportError):  # Windows has no such meter
        resource = importlib.import_module("resource")
        unit = 1 if sys.platform == "darwin" else 1024
        peaks["metrics/peak_rss_GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    if device.type == "cuda":
        peaks["metrics/GPU_memory_allocated_GB"] = torch.cuda.max_memory_allocated(device) / 1e9
        peaks["metrics/GPU_memory_reserved_GB"] = torch.cuda.max_memory_reserved(device) / 1e9
    return peaks | (diagnose("own_peak_memory") or {})  # on Linux, getrusage may give the launching process's peak
