"""What accompanies a run from its start to its end."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from rightnet.assistant.machine.details import record_edits
from rightnet.assistant.machine.sizes import watch_memory
from rightnet.assistant.origin import script_of
from rightnet.assistant.playing.inputs import follow_images
from rightnet.assistant.tasks.notices import give_notices, plays_to_learn
from rightnet.assistant.tasks.overview import describe_task
from rightnet.assistant.workers.joining import step_apart
from rightnet.stored.protocols import Refusal, StateDict

from .cores import warn_if_core_changed
from .deadline import set_deadline
from .init_from import recall_source, start_from
from .way_back import checkpoint_to_resume


def prepare_run(refusal: Refusal, run: Any) -> bool:
    """Before the run has a folder, so that a refusal leaves none."""
    if run.args.init_from:
        recall_source(run) if run.args.resume else start_from(refusal, run)
    return True


def make_recorder(refusal: Refusal, args: Any) -> Any:
    from rightnet.assistant.playing.video import Recorder  # it imports this package

    return Recorder(script_of(args), args)


def prepare_resume(refusal: Refusal, run: Any) -> StateDict | None:
    """The checkpoint to go on from. Its images are treated as they were, whatever the first frame looks like now."""
    warn_if_core_changed(run.folder, run.args)
    checkpoint = checkpoint_to_resume(refusal, run)
    record_edits(run.config, run.folder, has_trained=not checkpoint or checkpoint["meters"]["global_step"] > 0)
    if checkpoint:
        follow_images(run.envs, checkpoint["envs"])
    return checkpoint


def watch(refusal: Refusal, run: Any, closing: ExitStack) -> None:
    describe_task(run, closing)
    count_steps(run)
    give_notices(run, closing)
    watch_memory(refusal, run, closing)
    step_apart(run)
    set_deadline(run, closing)
    if getattr(run.args, "eval_interval", None):  # an older script has no such flag
        from rightnet.assistant.playing.scoring import Scorer  # it imports this package

        closing.push(Scorer(script_of(run.args), run).conclude)
    if run.recorder:
        keep_filming(run, closing)


def count_steps(run: Any) -> None:
    """Lets a refusal of the task name the run's step."""
    run.envs.voice.steps, run.envs.voice.counts_run = run.meters.global_step, plays_to_learn(run.args)


def keep_filming(run: Any, closing: ExitStack) -> None:
    """For --capture-video: after each log at which a film is due, and at a good end."""
    log = run.log

    def log_and_film(*row: Any) -> None:
        log(*row)
        run.logged_at += run.recorder.record_if_due(run)  # filming is not training time

    run.log = log_and_film
    closing.push(lambda kind, *_: None if kind else run.recorder.record(run))
