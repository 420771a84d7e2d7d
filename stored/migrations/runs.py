"""A run of format 1, which releases 0.1 to 0.3 wrote, as one of format 2."""

from __future__ import annotations

import math
import re

from ..protocols import Json, StateDict
from .scales import had_fixed_maps, migrate_envs, migrate_replay

# How a run behaved that is older than a setting. These are for all scripts.
IF_ABSENT: Json = {
    "init_from": None,
    "eval_interval": None,
    "eval_episodes": 10,
    "env_workers": 0,
    "observe_action": False,
    "observe_reward": False,
    "norm_images": False,
    "rescale_obs": True,
    "join_frames": False,
    "task_seed": None,
    "hide_privileged": False,
}
# These are for the scripts that have the setting on the left, which a user's renamed copy has too.
IF_ABSENT_BESIDE: dict[str, Json] = {
    "clip_vloss": {
        "adv_floor": 0.0,
        "amsgrad": False,
        "steer_kl": 0.0,
        "muon": False,
        "layer_norm": False,
        "bfloat16": False,
        "cuda_graphs": False,
        "encoder": None,
        "encoder_kwargs": "{}",
        "critic_keys": (),
    },
    "rnn_type": {"num_layers": 1, "rnn_skip": False},
    "mamba_version": {"num_layers": 1, "mamba_lr_scale": 1.0, "head_dim": None},
    "priority_alpha": {"huber": True},
    "rainbow": {"cuda_graphs": False},
    "buffer_size": {"rescale_rewards": False},
    "dataset_id": {"rescale_rewards": False},
}
# What --legacy-envs stood for. Release 0.1 knew no other way.
TASK_AS_IT_COMES: Json = {"action_mask": False, "rescale_actions": False, "rescale_obs": False, "centre_rewards": False}
# No setting starts a core's weights as --legacy-init did. This ending of --exp-name keeps such runs apart in a report.
OLD_START = "-begun-by-0.2"
OLD_HEAD_DIM = 64  # of Mamba-2
# Every replay was float32, which the raw observations of these tasks fit too.
MUJOCO_IDS = r"(Ant|HalfCheetah|Hopper|Humanoid|Inverted|Pusher|Reacher|Swimmer|Walker2d)\w*-v\d"


def is_format_1(record: Json) -> bool:
    """A damaged record is left as it is, for its reader to refuse."""
    return record.get("format_version") == 1 and isinstance(record.get("args"), dict)


def migrate_config(config: Json) -> Json:
    """The contents of a config.json."""
    if not is_format_1(config):
        return config
    return config | {"format_version": 2, "args": migrate_args(config["args"])}


def migrate_checkpoint(checkpoint: StateDict) -> StateDict:
    """The contents of a checkpoint.pt or a best.pt."""
    migrated = migrate_config(checkpoint)
    if is_format_1(checkpoint) and isinstance(checkpoint.get("envs"), dict):
        args = migrated["args"] | {"norm_obs": checkpoint["args"].get("norm_obs")}
        migrated["envs"] = migrate_envs(checkpoint["envs"], args, has_legacy_envs(checkpoint["args"]))
        migrated["envs"]["reach"] = math.inf  # every finite bound of an action was taken as meant
    if is_format_1(checkpoint) and "replay" in checkpoint:
        migrated["replay"] = migrate_replay(migrated)
    if is_format_1(checkpoint) and "rnn_type" in checkpoint["args"] and isinstance(checkpoint.get("agent"), dict):
        migrated["agent"] = {as_in_a_cell(name): weight for name, weight in checkpoint["agent"].items()}
    return migrated


def as_in_a_cell(name: str) -> str:
    """The core was an nn.LSTM or an nn.GRU of one layer, which numbers its weights."""
    return re.sub(r"(\.rnn\.(weight|bias)_(ih|hh))_l0$", r"\1", name)


def has_legacy_envs(args: Json) -> bool:
    return bool(args.get("legacy_envs", True))


def has_legacy_init(args: Json) -> bool:
    had_the_choice = "clip_vloss" in args and args.keys() & {"rnn_type", "gating", "mamba_version"}
    return bool(args.get("legacy_init", had_the_choice))


def migrate_args(args: Json) -> Json:
    absent = dict(IF_ABSENT)
    for mark, settings in IF_ABSENT_BESIDE.items():
        if mark in args:
            absent |= settings
    if {"autotune", "buffer_size"} <= args.keys():
        absent["float64_replay"] = not re.fullmatch(MUJOCO_IDS, str(args.get("gym_id")))
    migrated = args | {name: value for name, value in absent.items() if name not in args}
    if has_legacy_envs(args):
        migrated |= TASK_AS_IT_COMES
    if had_fixed_maps(migrated):
        migrated["norm_obs"] = True
    if has_legacy_init(args):
        migrated["exp_name"] = f"{args.get('exp_name')}{OLD_START}"
        if "mamba_version" in args:
            migrated["head_dim"] = OLD_HEAD_DIM
    return {name: value for name, value in migrated.items() if name not in ("legacy_envs", "legacy_init")}
