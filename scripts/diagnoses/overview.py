"""Says how a task is played."""

from __future__ import annotations

from contextlib import ExitStack

from ..protocols import TrainingRun


def describe_task(run: TrainingRun, closing: ExitStack) -> None:
    pass
