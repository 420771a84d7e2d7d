"""Undoes the extension of a run, when --resume is given a --total-timesteps from before it."""

from __future__ import annotations

import io
import json
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple

from rightnet.assistant.origin import script_of
from rightnet.plumbing.consent import resume_command
from rightnet.stored.kept_states import keep, kept_states, put_back, put_back_summary, set_aside
from rightnet.stored.protocols import Refusal, StateDict


class State(NamedTuple):
    """What a folder's checkpoint says of the run."""

    folder: Path
    step: int
    total: int
    identity: StateDict  # the entries that tell which run it is, and which code made it


def step_to_return_to(refusal: Refusal, args: Any) -> int | None:
    """The step of the kept state that these settings would go on from, or 1 in place of 0. This changes nothing."""
    way = find_way(refusal, args)
    return max(1, way[1].step) if way else None


def return_to_finished(refusal: Refusal, args: Any) -> bool:
    """Make the run the finished one that had this very total, if that was kept. It needs neither task nor network."""
    way = find_way(refusal, args)
    if not way or way[1].total != args.total_timesteps or not has_finished(way[1].folder):
        return False
    folder = Path(args.resume)
    with script_of(args).claim_folder(folder, args):
        if find_way(refusal, args) != way:
            raise refusal(f"another process has just changed {folder}: give the command again")
        go_back(*way, args)
        plot_again(way[1], args)
        put_back_summary(way[1].folder, folder)
    return True


def checkpoint_to_resume(refusal: Refusal, run: Any) -> StateDict | None:
    """The checkpoint to go on from, after any return, and with a way back to it. The run holds the folder's lock."""
    script, total = script_of(run.args), run.args.total_timesteps
    if not script:
        return None
    if way := find_way(refusal, run.args):
        go_back(*way, run.args)
    checkpoint: StateDict = script.load_checkpoint(run.folder)
    now = describe(run.folder, checkpoint)
    if total > now.total:
        kept = run.folder / f"before-{now.step}"
        if not kept.exists():  # it does if an earlier extension made no step, and then it is the one to return to
            keep(run.folder, kept.name, checkpoint["script"])
        before = read_kept(refusal, kept, now, script)
        say(f"Extending the run from {now.total:,} to {total:,} steps. Its state at step {now.step:,} is in {kept}.")
        say(f"To return to that:\n{command_for(script, run, (before or now).total)}")
    return checkpoint


def find_way(refusal: Refusal, args: Any) -> tuple[State, State] | None:
    """The run's present state and the kept one to return to, or None if the run goes on from where it is."""
    folder, script, total = Path(args.resume), script_of(args), args.total_timesteps
    if not script or not (paths := kept_states(folder).values()):
        return None
    now = describe(folder, script.load_checkpoint(folder))
    if total >= now.total:
        return None
    states = [state for path in paths if (state := read_kept(refusal, path, now, script))]
    same = [state for state in states if state.total == total]
    shorter = [state for state in states if state.total < total < now.step]
    if same or shorter:
        before = (same or shorter)[0]
        script.check_source(before.identity, before.folder)
        return now, before
    if states and total < now.step:
        raise refusal(
            f"--total-timesteps {total} contradicts the run in {folder}, which has reached step {now.step}: give at "
            f"least {min(now.step, *(state.total for state in states))}, or start a new run"
        )
    return None


def read_kept(refusal: Refusal, path: Path, now: State, script: Any) -> State | None:
    """None if it is damaged, or no earlier state of this run."""
    with suppress(refusal, LookupError):
        state = describe(path, script.load_checkpoint(path))
        is_whole = all((path / name).is_file() for name in ("config.json", "metrics.jsonl"))
        if is_whole and state.identity["run_id"] == now.identity["run_id"] and state.step <= now.step:
            return state
    return None


def describe(folder: Path, checkpoint: StateDict) -> State:
    identity: StateDict = {name: checkpoint[name] for name in ("run_id", "script", "source") if name in checkpoint}
    return State(folder, checkpoint["meters"]["global_step"], checkpoint["args"]["total_timesteps"], identity)


def has_finished(folder: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return bool(json.loads((folder / "summary.json").read_bytes())["status"] == "finished")
    return False


def go_back(now: State, before: State, args: Any) -> None:
    aside = set_aside(now.folder, now.step, before.step, now.identity["script"])
    put_back(before.folder, now.folder, now.identity["script"])
    say(f"{args.resume} is back at step {before.step:,}. Its state at step {now.step:,} is in {aside}.")


def plot_again(state: State, args: Any) -> None:
    """Opening a logger writes TensorBoard's file anew from metrics.jsonl."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), ExitStack() as closing:
        script_of(args).Logger(args, Path(args.resume), state.step, closing)


def command_for(script: Any, run: Any, total: int) -> str:
    program = ["rightnet", script.SCRIPT.stem] if script.__package__ else [sys.executable, str(script.SCRIPT)]
    return f"{resume_command(program, run.folder.resolve(), vars(run.args))} --total-timesteps {total}"


def say(text: str) -> None:
    with suppress(OSError):
        print(text, flush=True)
