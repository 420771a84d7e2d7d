"""Which of a run's arguments make it a different experiment, and which of those make it a different task."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import replace

from rightnet.plumbing import settings as common  # where the scripts, too, have these from

from .protocols import Json, ScriptArgs
from .secrets import without_secrets

Settings = Json

FORMAT_VERSION = common.FORMAT_VERSION
PORTABLE: Settings = common.PORTABLE  # where and by which code a run computes, with values that work anywhere
INCIDENTAL = common.INCIDENTAL | {"seed"}  # runs that differ only in these are one experiment
MOVABLE = common.MOVABLE  # what may change on a resume

# Each with its word in a task's name, and the value that needs no mention.
TASK_OPTIONS: dict[str, tuple[str, object]] = {
    "masked_indices": ("masked", []),
    "agent_view_size": ("view", None),
    "minigrid_obs": ("in", "symbolic"),
    "max_episode_steps": ("limit", None),
    "sticky_actions": ("sticky", None),
    "noop_max": ("no-ops", 30),
    "dataset_id": ("data", None),
    "task_seed": ("task seed", None),
}
TASK_SETTINGS = {"gym_id", "env_kwargs", *TASK_OPTIONS}


def portable(args: ScriptArgs, **changes: object) -> ScriptArgs:
    """Drop what tied the run to its machine. Fast paths give the plain ones' results, and the plain run anywhere."""
    if "seed" in changes and getattr(args, "task_seed", 0) is None:  # other episodes, of the same problem
        changes = {"task_seed": args.seed} | changes
    return replace(args, **{name: value for name, value in PORTABLE.items() if name in vars(args)} | changes)


def settings_of(args: Json) -> Settings:
    """The arguments that bear on what is learned, spelt one way. A credential does not, and is hidden."""
    settings = {name: value for name, value in args.items() if name not in INCIDENTAL}
    if "dataset_id" in args:  # CQL's returns come from its scoring
        settings["eval_interval"] = args["eval_interval"]
    settings["env_kwargs"] = without_secrets(keywords_of(args))
    settings["masked_indices"] = sorted(set(args.get("masked_indices", ())))
    if "critic_keys" in args:
        settings["critic_keys"] = sorted(set(args["critic_keys"]))
    return settings


def keywords_of(args: Json) -> Json:
    """The task's, credentials and all."""
    return dict(sorted(dict(json.loads(args.get("env_kwargs", "{}"))).items()))


def task_name(settings: Settings) -> str:
    """Such as `CartPole-v1 (masked 1,3)`."""
    options = [f"{name} {json.dumps(value, ensure_ascii=False)}" for name, value in settings["env_kwargs"].items()]
    for name, (word, usual) in TASK_OPTIONS.items():
        if settings.get(name, usual) != usual:
            options.append(f"{word} {spell(settings[name])}")
    return settings["gym_id"] + (f" ({', '.join(options)})" if options else "")


def spell(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(spell, value))
    return "default" if value is None else str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def differing(many: list[Settings]) -> list[str]:
    """The names on which these do not all agree. None is the same as absent."""
    names = dict.fromkeys(name for settings in many for name in settings)
    return [name for name in names if any(settings.get(name) != many[0].get(name) for settings in many)]


def digest(contents: Json) -> str:
    """Folders and plans are found by this, so it must never change."""
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]


def slug(name: str) -> str:
    """A file name that is safe on any system and in any shell."""
    return re.sub(r"\W+", "-", name, flags=re.ASCII)[:80].strip("-") or "task"
