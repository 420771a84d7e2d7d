"""What `evaluate`, `collect` and `deploy` share of their command lines."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from rightnet.assistant.playing.policy import SavedRun, read_run
from rightnet.stored.runs import read_json
from rightnet.stored.sources import recorded_lineage, warn
from rightnet.stored.task_digest import task_digest
from rightnet.stored.usage import UsageError, translated_errors

BEST_HELP = "the weights that scored best under --eval-interval, not the latest"


def add_code_flags(parser: argparse.ArgumentParser) -> None:
    """The flags by which the user names a run's task, core, encoder and script, and so trusts them."""
    add = parser.add_argument
    add("--gym-id", "--env-id", help="the task, in place of the run's; my_module:MyEnv-v0 must be repeated")
    add("--env-kwargs", metavar="JSON", help="keyword arguments for the environment, in place of the run's")
    add("--core", metavar="NAME", help="the run's own core; one of the form my_module:MyCore must be repeated")
    add("--encoder", metavar="NAME", help="the run's own encoder, which must be repeated likewise")
    add("--script", type=Path, metavar="PATH", help="the run's edited script, as in RUN_DIR/ppo.py; it will be run")


def open_run(options: argparse.Namespace, *more: str, **changes: Any) -> SavedRun:
    """`more` names further options that replace the run's settings."""
    given = {name: getattr(options, name) for name in ("gym_id", "env_kwargs", "core", "encoder", *more)}
    run = read_run(options.run_dir, options.script, **given | changes)
    warn_if_task_changed(options.run_dir, run)
    return run


def warn_if_task_changed(folder: Path, run: SavedRun) -> None:
    """Another id than the run's is another task on purpose."""
    path = folder / "config.json"
    if run.args.gym_id != run.checkpoint["args"]["gym_id"] or not read_json(path).get("task_source"):
        return
    before = recorded_lineage(read_json(path), path).task_source
    with translated_errors(run.script):
        now = task_digest(run.script, run.args)
    if before and now and before.digest != now.digest:
        warn(f"the task has been edited since this run trained, in {before.changes(now)}")


@contextmanager
def as_command(if_interrupted: str) -> Iterator[None]:
    """Whatever a task or a library prints in the block goes to standard error, as it is no part of the result."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except UsageError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print(f"interrupted: {if_interrupted}", file=sys.stderr)
        sys.exit(130)
