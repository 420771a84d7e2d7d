"""For --init-from: begin a run with another's weights and normalisers. That run is only read."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..best import load_weights
from ..policy_inputs import follow_images
from ..protocols import Json, Refusal, StateDict
from ..settings import differing, settings_of, spell, task_name
from ..usage import UsageError
from .checked import warn
from .notices import say
from .origin import script_of

WEIGHT_OF_THE_OLD = 10_000  # on another task, the source's statistics count for this many observations at most
# With the same layers, these still change what the weights compute.
MEANINGFUL = (
    *("norm_obs", "norm_images", "legacy_envs", "rescale_actions", "frame_stack", "observe_action", "observe_reward"),
    *("trxl_positional_encoding", "trxl_num_heads", "v_min", "v_max", "core", "core_kwargs"),
)
SHAPING = ("_dim", "num_layers", "d_state", "d_conv", "expand", "rnn_type", "gating", "mamba_version", "num_atoms")


class Source(NamedTuple):
    path: Path
    saved: StateDict

    @property
    def settings(self) -> Json:
        return settings_of(self.saved["args"])

    def contrasts(self, args: Any, endings: tuple[str, ...]) -> list[str]:
        """Its flags with these endings that the new run has otherwise."""
        ours, theirs = settings_of(asdict(args)), self.settings
        names = [name for name in differing([ours, theirs]) if name.endswith(endings) and name in ours.keys() & theirs]
        return [f"--{name.replace('_', '-')} {spell(theirs[name])}" for name in names]

    def is_of_the_task(self, args: Any) -> bool:
        return task_name(self.settings) == task_name(settings_of(asdict(args)))

    def misfit(self, refusal: Refusal, args: Any, problem: str) -> Exception:
        script, task = self.saved["script"], task_name(self.settings)
        fixes = [f"use {script}.py"] * (script != script_of(args).SCRIPT.stem)
        fixes += [f"give {' '.join(flags)}"] if (flags := self.contrasts(args, (*SHAPING, *MEANINGFUL))) else []
        fixes += [f"choose a task with the spaces of {task}"] * (not self.is_of_the_task(args))
        fix = ", and ".join(fixes) or "give the flags that its config.json has"
        return refusal(f"--init-from {args.init_from} does not fit: {problem}. To match that run, {fix}")


def read_source(refusal: Refusal, given: str) -> Source:
    path = Path(given).expanduser()
    path = path if path.is_file() else path / "checkpoint.pt"
    if not path.is_file():
        raise refusal(f"--init-from {given} holds no checkpoint.pt: name the folder of a saved run, or its best.pt")
    try:
        return Source(path, load_weights(path))
    except UsageError as error:
        raise refusal(f"--init-from: {error}") from None


def start_from(refusal: Refusal, run: Any) -> None:
    args, source = run.args, read_source(refusal, run.args.init_from)
    folder = source.path.resolve().parent
    if (folder / "config.json").exists() and run.folder.resolve().is_relative_to(folder):
        raise refusal("the new run would lie inside the one that --init-from names: give a --run-dir outside it")
    load_agent(refusal, run, source)
    if not run.envs.observer.frozen:  # CQL has taken them already
        load_normalisers(refusal, run.envs, source)
    if flags := source.contrasts(args, MEANINGFUL):
        warn(f"the run in {args.init_from} had {' '.join(flags)}, so here its weights compute another policy")
    if source.saved.get("source", {}).get("edited") and source.saved["source"] != run.config["source"]:
        warn(f"an edited script made the run in {args.init_from}, so here its weights may compute another policy")
    step = source.saved["meters"]["global_step"]
    facts = {"script": source.saved["script"], "task": task_name(source.settings), "global_step": step}
    run.config["init_from"] = {"path": str(source.path.resolve()), "run_id": source.saved.get("run_id")} | facts
    say(f"Starting from {source.path}, which has trained for {step:,} steps on {facts['task']}.")


def load_agent(refusal: Refusal, run: Any, source: Source) -> None:
    ours, theirs = run.agent.state_dict(), source.saved["agent"]
    for name in dict.fromkeys([*ours, *theirs]):
        there, here = (f"has the shape {list(x[name].shape)}" if name in x else "is absent" for x in (theirs, ours))
        if there != here:
            raise source.misfit(refusal, run.args, f"the layer {name} {there} there, but {here} here")
    run.agent.load_state_dict(theirs)
    if target := run.parts.get("target"):  # it follows the whole of DQN's agent, and the critics of SAC's
        target.load_state_dict(getattr(run.agent, "critics", run.agent).state_dict())


def load_normalisers(refusal: Refusal, envs: Any, source: Source) -> None:
    """Another task may pay and show other sizes. So there the rewards' scale starts afresh, and the rest gives way."""
    saved, is_same_task = source.saved["envs"], source.is_of_the_task(envs.args)
    follow_images(envs, saved)
    for name, stats in envs.normalisers.items():
        if name == "return" and not (is_same_task and source.settings.get("gamma") == envs.args.gamma):
            continue
        theirs = saved.get(f"{name}_stats", {"mean": []})
        if (shape := np.shape(theirs["mean"])) != stats.mean.shape:
            problem = f"the normaliser {name} has the shape {list(shape)} there, but {list(stats.mean.shape)} here"
            raise source.misfit(refusal, envs.args, problem)
        stats.load_state_dict(theirs | ({} if is_same_task else {"count": min(theirs["count"], WEIGHT_OF_THE_OLD)}))
    if is_same_task and envs.centres:
        envs.centring |= saved.get("centring", {})


def take_normalisers(refusal: Refusal, envs: Any) -> bool:
    """For CQL, which must scale its dataset before it has a run. A resumed run has them in its own checkpoint."""
    load_normalisers(refusal, envs, read_source(refusal, envs.args.resume or envs.args.init_from))
    return True


def recall_source(run: Any) -> None:
    """A resumed run keeps its record, and does not need the source any more."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        run.config["init_from"] = json.loads((run.folder / "config.json").read_bytes())["init_from"]
