"""What accompanies a run from its start to its end."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from ..protocols import Refusal, TrainingRun
from .deadline import set_deadline
from .notices import give_notices, plays_to_learn
from .overview import describe_task


def watch(refusal: Refusal, run: TrainingRun, closing: ExitStack) -> None:
    describe_task(run, closing)
    count_steps(run)
    give_notices(run, closing)
    set_deadline(run, closing)


def count_steps(run: Any) -> None:
    """Lets a refusal of the task name the run's step."""
    run.envs.voice.steps, run.envs.voice.counts_run = run.meters.global_step, plays_to_learn(run.args)
