"""What accompanies a run from its start to its end."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from rightnet.assistant.machine.details import add_details, record_edits
from rightnet.assistant.machine.room import keep_freed_memory
from rightnet.assistant.machine.sizes import watch_memory
from rightnet.assistant.origin import script_of
from rightnet.assistant.playing.inputs import follow_images
from rightnet.assistant.playing.order import comes_in_order, spread_out
from rightnet.assistant.tasks.notices import give_notices, plays_to_learn
from rightnet.assistant.tasks.overview import describe_task
from rightnet.assistant.workers.joining import step_apart
from rightnet.fast import ledger
from rightnet.stored.migrations import migrate_replay_files
from rightnet.stored.protocols import Json, Refusal, StateDict

from .cores import store_core, warn_if_core_changed
from .deadline import set_deadline
from .encoders import check_encoder
from .init_from import recall_source, start_from
from .tracking import track
from .way_back import checkpoint_to_resume


def prepare(refusal: Refusal, run: Any, script: Path) -> None:
    """Before the run has a folder, so that a refusal leaves none."""
    run.config["backend"]["network"] = ledger.backend()
    if getattr(run.args, "encoder", None):
        check_encoder(refusal, script_of(run.args), run.args, run.envs.shapes)
    add_details(run.config, run.args, script)
    if run.args.capture_video:
        from rightnet.assistant.playing.video import Recorder  # slow to import

        run.recorder = Recorder(script_of(run.args), run.args, run.envs)
    if run.args.init_from and run.args.resume:
        recall_source(run)
    elif run.args.init_from:
        start_from(refusal, run)


def prepare_resume(refusal: Refusal, run: Any) -> StateDict | None:
    """The checkpoint to go on from. Its images are treated as they were, whatever the first frame looks like now."""
    if script := script_of(run.args):
        warn_if_core_changed(run.folder, script, run.args)
    checkpoint = checkpoint_to_resume(refusal, run)
    record_edits(run.config, run.folder, has_trained=not checkpoint or checkpoint["meters"]["global_step"] > 0)
    if checkpoint:
        follow_images(run.envs, checkpoint["envs"])
    if checkpoint and checkpoint.get("replay", {}).get("has_scaled_files"):
        files = run.parts["replay"]
        migrate_replay_files(checkpoint, files.folder, files.replay.frames.dtype)
    return checkpoint


def accompany(refusal: Refusal, run: Any, closing: ExitStack) -> None:
    if "core_digest" in run.config:
        store_core(run.folder, script_of(run.args), run.args)
    if run.args.track:
        run.wandb = track(run, closing)
    describe_task(run)
    run.envs.voice.steps = run.meters.global_step  # so that a refusal of the task can name the run's step
    run.envs.voice.counts_run = plays_to_learn(run.args)
    run.annotators.append(partial(note_paths, run))
    ledger.clocks[:] = [partial(discount, run)]
    closing.callback(ledger.clocks.clear)
    keep_freed_memory(run, closing)
    give_notices(run, closing)
    watch_memory(refusal, run, closing)
    if not plays_to_learn(run.args) and comes_in_order(script_of(run.args), run.args, run.args.num_envs):
        spread_out(run.envs)  # CQL is scored by one episode of each environment
    step_apart(run)
    set_deadline(run, closing)
    if run.args.eval_interval:
        from rightnet.assistant.playing.scoring import Scorer  # slow to import

        scorer = Scorer(script_of(run.args), run)
        run.annotators.append(scorer.annotate)
        closing.push(scorer.conclude)
    if run.args.capture_video:
        run.listeners.append(partial(film_if_due, run))
        closing.push(lambda kind, *_: None if kind else run.recorder.record(run))


def note_paths(run: Any, row: Json) -> None:
    """A faster path may be declined at any call, and config.json must say which are taken."""
    row |= ledger.tags()
    backend = run.config["backend"] | {"network": ledger.backend()}
    if getattr(run.envs.vector, "has_handed_over", False):
        backend["envs"] = type(run.envs.vector.vector).__module__
    if backend != run.config["backend"]:
        run.config["backend"] = backend
        run.write_config()


def discount(run: Any, seconds: float) -> None:
    """Take these seconds off every clock of the run's that is running."""
    if hasattr(run, "logged_at"):
        run.logged_at += seconds
    for stopwatch in (run.meters.acting, run.meters.updating):
        if stopwatch.began is not None:
            stopwatch.seconds -= seconds


def film_if_due(run: Any, row: Json) -> None:
    if not run.stop_signal:
        with ledger.off_the_clock():
            run.recorder.record_if_due(run)
