"""For --init-from: begin a run with another's weights and normalisers. That run is only read."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rightnet.assistant.origin import script_of
from rightnet.assistant.playing.inputs import follow_images
from rightnet.assistant.tasks.checked import warn
from rightnet.assistant.tasks.notices import say
from rightnet.plumbing.statistics import FAR
from rightnet.stored.best import load_weights
from rightnet.stored.protocols import Json, Refusal, StateDict
from rightnet.stored.settings import differing, settings_of, spell, task_name
from rightnet.stored.task_digest import task_digest
from rightnet.stored.usage import UsageError

WEIGHT_OF_THE_OLD = 10_000  # on another task, the source's statistics count for this many observations at most
# With the same layers, these still change what the weights compute.
MEANINGFUL = (
    *("norm_obs", "norm_images", "rescale_actions", "frame_stack", "observe_action", "observe_reward"),
    *("trxl_positional_encoding", "trxl_num_heads", "v_min", "v_max", "core", "core_kwargs", "rnn_skip"),
    *("rescale_obs", "join_frames"),
)
FIRST_VALUES = {"log_alpha": "alpha", "distribution.log_std": "init_log_std"}  # weights, and the flags that start them
FIRST_VALUES |= {"distribution.numbers.log_std": "init_log_std"}
SHAPING = (
    *("_dim", "num_layers", "layer_norm", "d_state", "d_conv", "expand"),
    *("rnn_type", "gating", "mamba_version", "num_atoms"),
)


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

    def has_the_code_of_the_task(self, args: Any) -> bool:
        before = recorded(self.path.parent, "task_source") or {}
        now = task_digest(script_of(args), args)
        return before.get("digest") == (now and now.digest)

    def misfit(self, refusal: Refusal, args: Any, problem: str) -> Exception:
        script, task = self.saved["script"], task_name(self.settings)
        fixes = [f"use {script}.py"] * (script != script_of(args).SCRIPT.stem)
        fixes += [f"give {' '.join(flags)}"] if (flags := self.contrasts(args, (*SHAPING, *MEANINGFUL))) else []
        fixes += [f"choose a task with the spaces of {task}"] * (not self.is_of_the_task(args))
        fix = ", and ".join(fixes) or "give the flags that its config.json has"
        return refusal(f"--init-from {args.init_from} does not fit: {problem}. To match that run, {fix}")


def recorded(folder: Path, key: str) -> Any:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads((folder / "config.json").read_bytes())[key]
    return None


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
    if (folder / "checkpoint.pt").exists() and run.folder.resolve().is_relative_to(folder):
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
    run.agent.load_state_dict(theirs | {name: ours[name] for name in set_by_flags(run.args, source) if name in ours})
    if target := run.parts.get("target"):  # it follows the whole of DQN's agent, and the critics of SAC's
        target.load_state_dict(getattr(run.agent, "critics", run.agent).state_dict())


def set_by_flags(args: Any, source: Source) -> list[str]:
    """The weights whose first value the new run asks for itself, as by a flag that the source had otherwise."""
    names = [name for name, flag in FIRST_VALUES.items() if source.contrasts(args, (flag,))]
    return names + ["log_alpha"] * (not getattr(args, "autotune", True))


def match_images(refusal: Refusal, envs: Any, source: Source) -> None:
    """Whether an image is standardised depends on a run's first frame. A replay or an actor cannot change its mind."""
    saved, args = source.saved["envs"], envs.args
    is_fixed = {"buffer_size", "num_actors"} & vars(args).keys() or source.contrasts(args, ("norm_images",))
    for name in envs.shapes.keys() - {"vector"} if is_fixed else ():
        if (f"{name}_stats" in saved) != (name in envs.observer.image_stats):
            where = "there, but not here" if f"{name}_stats" in saved else "here, but not there"
            raise refusal(
                f"--init-from {args.init_from} does not fit: {name} is standardised {where}. Give --norm-images to "
                "both runs, or to neither; without it, that depends on how dim the task's first frame is"
            )
    follow_images(envs, saved)


def load_normalisers(refusal: Refusal, envs: Any, source: Source) -> None:
    """Another task may pay and show other sizes. So there the rewards' scale starts afresh, and the rest gives way."""
    saved, args = source.saved["envs"], envs.args
    is_same_task = source.is_of_the_task(args) and source.has_the_code_of_the_task(args)
    pays_alike = is_same_task and not source.contrasts(args, ("gamma", "clip_rewards", "centre_rewards"))
    match_images(refusal, envs, source)
    if np.size(saved.get("reach")) in (1, envs.ranges.low.size):  # or the agent does not fit, which is said elsewhere
        envs.set_reach(saved.get("reach") or np.where(envs.ranges.is_open, 1, np.inf).tolist())
    if not is_same_task and not envs.observer.frozen:
        envs.reset()  # so that the statistics say where this task's entries lie
    for name, stats in envs.normalisers.items():
        theirs = saved.get(f"{name}_stats", {"mean": []})
        if (shape := np.shape(theirs["mean"])) != stats.mean.shape:
            problem = f"the normaliser {name} has the shape {list(shape)} there, but {list(stats.mean.shape)} here"
            raise source.misfit(refusal, args, problem)
        if pays_alike or name != "return":
            stats.load_state_dict(theirs if is_same_task else loosened(theirs, stats))
    if pays_alike and envs.centres:
        envs.centring |= saved.get("centring", {})
    if pays_alike and "ceiling" in saved:
        envs.ceiling.load_state_dict(saved["ceiling"])
    if pays_alike and "reward_unit" in saved and hasattr(envs, "reward_unit"):
        envs.reward_unit.load_state_dict(saved["reward_unit"])


def loosened(theirs: StateDict, ours: Any) -> StateDict:
    """An entry of a vector that now lies far off starts afresh, or the gap would set its deviation for good."""
    count = np.minimum(theirs["count"], WEIGHT_OF_THE_OLD)
    has_seen = bool(ours.release())
    if not has_seen or ours.mean.ndim > 1:
        return theirs | {"count": count}
    is_far = abs(ours.mean - theirs["mean"]) > FAR * np.sqrt(np.abs(theirs["var"]))
    return theirs | {"mean": np.where(is_far, ours.mean, theirs["mean"]), "count": np.where(is_far, 0, count)}


def take_normalisers(refusal: Refusal, envs: Any) -> None:
    """For CQL, which must scale its dataset before it has a run. A resumed run has them in its own checkpoint."""
    load_normalisers(refusal, envs, read_source(refusal, envs.args.resume or envs.args.init_from))


def recall_source(run: Any) -> None:
    """A resumed run keeps its record, and does not need the source any more."""
    run.config["init_from"] = recorded(run.folder, "init_from")
