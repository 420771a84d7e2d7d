"""Which of a run's arguments make it a different experiment, and which of those make it a different task."""

from __future__ import annotations

import json
import re
from dataclasses import replace

from .catalogue import ROOT, import_file
from .protocols import Json, ScriptArgs

Settings = Json

COMMON = import_file(ROOT / "plumbing" / "settings.py")  # where the scripts, too, have these from
PORTABLE: Settings = COMMON.PORTABLE  # where and by which code a run computes, with values that work anywhere
INCIDENTAL: set[str] = COMMON.INCIDENTAL | {"seed"}  # runs that differ only in these are one experiment
IF_ABSENT: Settings = dict(
    norm_images=False, adv_floor=0.0, amsgrad=False, huber=True
)
MOVABLE: set[str] = COMMON.MOVABLE  # what may change on a resume
IDLE_IF_LEGACY = ("action_mask", "rescale_actions", "centre_rewards")  # --legacy-envs overrules them
SINCE_LEGACY = (*IDLE_IF_LEGACY, "observe_action", "observe_reward")  # the runs of version 0.1 lack them
CORE_CHOICES = {"rnn_type", "gating", "mamba_version"}  # each PPO script with a core has one of these
# Settings that are off by default, and so in a run that lacks them. Each key is a setting that marks their scripts.
OFF_IF_ABSENT: dict[str, Settings] = {
    "clip_vloss": {"steer_kl": 0.0, "muon": False, "layer_norm": False},
    "rnn_type": {"rnn_skip": False},
    "mamba_version": {"mamba_lr_scale": 1.0},
}

# Each with its word in a task's name, and the value that needs no mention.
TASK_OPTIONS: dict[str, tuple[str, object]] = {
    "masked_indices": ("masked", []),
    "agent_view_size": ("view", None),
    "minigrid_obs": ("in", "symbolic"),
    "max_episode_steps": ("limit", None),
    "sticky_actions": ("sticky", None),
    "noop_max": ("no-ops", 30),
    "dataset_id": ("data", None),
}
TASK_SETTINGS = {"gym_id", "env_kwargs", *TASK_OPTIONS}


def portable(args: ScriptArgs, **changes: object) -> ScriptArgs:
    """Drop what tied the run to its machine. Fast paths give the plain ones' results, and the plain run anywhere."""
    return replace(args, **{name: value for name, value in PORTABLE.items() if name in vars(args)} | changes)


def with_absent(args: Json) -> Settings:
    """A run's arguments, and the values that it had for those that its script has gained since."""
    is_ppo = "clip_vloss" in args
    has = {"adv_floor": is_ppo, "amsgrad": is_ppo, "legacy_init": is_ppo and bool(CORE_CHOICES & args.keys())}
    has["huber"] = "priority_alpha" in args  # DQN and Ape-X
    depth = {"num_layers": 1} if {"rnn_type", "mamba_version"} & args.keys() else {}  # other scripts' default is not 1
    absent = {name: value for name, value in IF_ABSENT.items() if has.get(name, True)} | depth
    for mark, switches in OFF_IF_ABSENT.items():
        absent |= switches if mark in args else {}
    return absent | args


def settings_of(args: Json) -> Settings:
    """The arguments that bear on what is learned, spelt one way."""
    settings = {name: value for name, value in with_absent(args).items() if name not in INCIDENTAL}
    settings |= {"eval_interval": args["eval_interval"]} if "dataset_id" in args else {}  # CQL's returns come from it
    if not settings.get("init_from"):  # older runs lack it
        settings.pop("init_from", None)
    for name in SINCE_LEGACY:
        if name not in settings or (settings["legacy_envs"] and name in IDLE_IF_LEGACY):
            settings[name] = getattr(COMMON.CommonArgs, name)
    settings["env_kwargs"] = dict(sorted(dict(json.loads(args.get("env_kwargs", "{}"))).items()))
    settings["masked_indices"] = sorted(set(args.get("masked_indices", ())))
    return settings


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


def slug(name: str) -> str:
    """A file name that is safe on any system and in any shell."""
    return re.sub(r"\W+", "-", name, flags=re.ASCII)[:80].strip("-") or "task"
