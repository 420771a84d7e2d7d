"""Ends a run whose task hangs, once it has been asked to stop."""

from __future__ import annotations

from contextlib import ExitStack

from ..protocols import TrainingRun


def set_deadline(run: TrainingRun, closing: ExitStack) -> None:
    pass
