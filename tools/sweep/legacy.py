"""The defaults of earlier releases, with which a sweep that one of them began goes on.

Its further seeds and architectures must be trained like its first runs, or the report could not compare them.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rightnet.stored.catalogue import load_script
from rightnet.stored.protocols import Script
from rightnet.stored.settings import IF_ABSENT, SINCE_LEGACY, Settings, settings_of

from .flags import as_words
from .jobs import read_json


class Release(NamedTuple):
    name: str
    defaults: Settings  # those of its defaults that have changed since, whatever the suite
    marks: tuple[str, ...]  # its runs have IF_ABSENT's value for all of these, and newer runs do not by default
    later_settings: tuple[str, ...]  # a command that names one of these was not written for it
    lacks: str = "huber"  # a setting that only newer runs store


RECIPE_0_2: Settings = {"adv_floor": 0.0, "amsgrad": False, "legacy_init": True}
SINCE_0_2 = (*RECIPE_0_2, "huber")
RELEASES = (
    Release("0.1", {**RECIPE_0_2, "legacy_envs": True}, ("legacy_envs",), (*SINCE_0_2, "legacy_envs", *SINCE_LEGACY)),
    Release("0.2", RECIPE_0_2, ("adv_floor", "amsgrad"), SINCE_0_2),
    Release("0.2", {}, (), ("huber",)),  # its other algorithms, whose runs only their presets' values give away
    Release("0.3", {}, (), ("steer_kl", "muon", "layer_norm", "rnn_skip", "mamba_lr_scale"), lacks="muon"),
)
# Where PPO's preset for Atari differed from today's, in all of them.
PPO_ATARI: Settings = {
    "num_envs": 16,
    "num_steps": 128,
    "num_minibatches": 8,
    "update_epochs": 4,
    "learning_rate": 2.5e-4,
    "steer_kl": 0.0,
    "muon": False,
    "gae_lambda": 0.95,
    "clip_coef": 0.1,
    "clip_vloss": True,
    "vf_coef": 0.5,
    "hidden_dim": 512,
    "layer_norm": False,
    "bfloat16": False,
    "rnn_skip": False,
    "mamba_lr_scale": 1.0,
}
# Where PPO's presets of 0.1 and 0.2 differ from today's.
PPO_PRESETS_0_2: dict[str, Settings] = {
    "mujoco": {"num_steps": 64, "num_minibatches": 4, "update_epochs": 4, "clip_vloss": True, "init_log_std": -0.7},
    "box2d": {"learning_rate": 1e-3, "gamma": 0.99, "gae_lambda": 0.95, "clip_vloss": True, "ent_coef": 0.01},
}
# The same for the scripts that have one preset for all suites but Atari.
VECTORS_0_2: dict[str, Settings] = {
    "dqn_atari": {"learning_rate": 1e-3, "huber": True, "max_grad_norm": 10.0},
    "apex_dqn": {"learning_rate": 1e-3, "huber": True, "max_grad_norm": 40.0, "target_network_frequency": 1600},
}
# The same for the other scripts, by the name of a task.
PRESETS_0_2: dict[tuple[str, str], Settings] = {
    ("maml", "PendulumMass"): {
        "total_timesteps": 1_000_000,
        "num_tasks": 20,
        "num_envs": 10,
        "inner_lr": 0.1,
        "learning_rate": 1e-3,
        "init_log_std": 0.0,
        "ent_coef": 0.0,
    },
    ("maml", "AntGoal"): {"init_log_std": 0.0, "gamma": 0.9, "gae_lambda": 1.0, "inner_lr": 0.5},
    ("mbmpo", "Hopper"): {"ent_coef": 0.003, "inner_lr": 0.01, "learning_rate": 3e-3, "target_kl": 0.02},
}


def defaults_of(release: Release, script: Script) -> Settings:
    """Those of the release's defaults that this script has a flag for."""
    known = vars(script.Args())
    return {name: value for name, value in release.defaults.items() if name in known}


def words_of(release: Release, name: str, gym_id: str) -> list[str]:
    """The flags that make today's script of this name train on this task as the release did."""
    script = load_script(name)
    defaults, (spec, suite) = defaults_of(release, script), script.find_task(gym_id)
    known = vars(script.Args())
    if "muon" in known and suite == "atari" and (defaults or release.lacks == "muon"):
        preset = {setting: value for setting, value in PPO_ATARI.items() if setting in known}
    elif release.lacks == "muon":
        preset = {}
    elif "adv_floor" in defaults:
        preset = PPO_PRESETS_0_2.get(suite, {})
    elif name in VECTORS_0_2 and suite != "atari":
        preset = VECTORS_0_2[name]
    else:
        preset = PRESETS_0_2.get((name, spec.name), {})
    return as_words(preset | defaults)


def runs_of(release: Release, roots: list[Path], pattern: str) -> Iterator[tuple[str, Settings]]:
    """The script and the settings of each run that matches the pattern and was stored by the release."""
    for path in (path for root in roots for path in root.glob(f"{pattern}/config.json")):
        config = read_json(path)
        if isinstance(args := config.get("args"), dict) and release.lacks not in args:
            settings = settings_of(args)
            if all(settings.get(name) == IF_ABSENT[name] for name in release.marks):
                yield str(config.get("script")), settings
