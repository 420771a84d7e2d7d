"""What accompanies a run from its start to its end."""

from __future__ import annotations

from contextlib import ExitStack

from ..protocols import Refusal, TrainingRun
from .deadline import set_deadline
from .overview import describe_task


def watch(refusal: Refusal, run: TrainingRun, closing: ExitStack) -> None:
    describe_task(run, closing)
    set_deadline(run, closing)
