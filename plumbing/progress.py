"""The outer loop of the scripts that update more often than they log."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .run import Run


class Progress:
    """Walks through the run's budget, `stride` steps at a time, and logs the mean of what was recorded on the way."""

    def __init__(self, run: Run, stride: int) -> None:
        self.run = run
        self.stride = stride
        self.step = run.meters.global_step
        self.log_now = False
        self.recorded: dict[str, list[Any]] = {}

    def record(self, stats: dict[str, Any]) -> None:
        for tag, value in stats.items():
            self.recorded.setdefault(tag, []).append(value)

    def __iter__(self) -> Iterator[int]:
        """The steps that have been taken before each stride."""
        run = self.run
        interval = self.run.args.log_interval
        last = run.args.total_timesteps // self.stride * self.stride
        while (before := self.step) < last:
            yield before
            self.step += self.stride
            due = self.log_now or self.step // interval > before // interval or self.step == last
            if due or run.stop_signal or run.save_is_due():
                self.log()

    def log(self) -> None:
        """Like Run.log, this also saves, or stops the run, if that is due."""
        means = {tag: sum(values) / len(values) for tag, values in self.recorded.items()}
        self.recorded = {}
        self.log_now = False
        self.run.log(self.step - self.run.meters.global_step, means)
