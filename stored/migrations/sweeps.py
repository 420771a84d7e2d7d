"""The defaults of earlier releases, as today's settings.

A sweep stores its runs, but not which of their settings its command gave. With these, the same command plans the same
runs again, and trains its further seeds and architectures like them.
"""

from __future__ import annotations

from typing import NamedTuple

from ..catalogue import load_script
from ..protocols import Json
from .runs import TASK_AS_IT_COMES, migrate_args

# Where presets differed from today's, by script ("ppo" is all of PPO's) and by suite or the name of a task.
Presets = dict[tuple[str, str], Json]
NOT_ATARI = "any suite but atari"
WITH_A_REPLAY = ("dqn_atari", "apex_dqn", "sac", "dreamer")
PRESETS_0_3: Presets = {
    ("ppo", "atari"): {
        "num_envs": 16,
        "num_steps": 128,
        "num_minibatches": 8,
        "update_epochs": 4,
        "learning_rate": 2.5e-4,
        "gae_lambda": 0.95,
        "clip_coef": 0.1,
        "clip_vloss": True,
        "vf_coef": 0.5,
        "hidden_dim": 512,
        "bfloat16": False,
    },
    ("ppo", NOT_ATARI): {"num_steps": 128, "learning_rate": 1e-3, "clip_vloss": True},
    ("ppo", "mujoco"): {"clip_vloss": False},
    ("ppo", "box2d"): {"learning_rate": 3e-3, "clip_vloss": False},
    ("ppo", "minigrid"): {"num_steps": 64, "learning_rate": 3e-3},
    ("ppo", "vizdoom"): {"num_steps": 32, "learning_rate": 4e-4},
    ("dqn_atari", NOT_ATARI): {"total_timesteps": 150_000, "v_min": -100.0, "v_max": 100.0},
    ("dreamer", NOT_ATARI): {"reward_scale": 0.1},
    ("dreamer", "dm_control"): {"reward_scale": 1.0},
}
PRESETS_0_1: Presets = PRESETS_0_3 | {
    ("ppo", "mujoco"): {
        "num_steps": 64,
        "num_minibatches": 4,
        "update_epochs": 4,
        "clip_vloss": True,
        "init_log_std": -0.7,
    },
    ("ppo", "box2d"): {
        "learning_rate": 1e-3,
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "clip_vloss": True,
        "ent_coef": 0.01,
    },
    ("dqn_atari", NOT_ATARI): PRESETS_0_3["dqn_atari", NOT_ATARI] | {"learning_rate": 1e-3, "max_grad_norm": 10.0},
    ("apex_dqn", NOT_ATARI): {"learning_rate": 1e-3, "max_grad_norm": 40.0, "target_network_frequency": 1600},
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

# The settings that bear on learning, and that came after each release.
SINCE_0_3 = {"steer_kl", "muon", "layer_norm", "rnn_skip", "mamba_lr_scale", "head_dim", "rescale_obs"}
SINCE_0_3 |= {"join_frames", "rescale_rewards", "float64_replay", "task_seed"}
SINCE_0_3 |= {"hide_privileged", "critic_keys", "encoder", "encoder_kwargs"}
SINCE_0_1 = SINCE_0_3 | {"adv_floor", "amsgrad", "huber", "observe_action", "observe_reward", *TASK_AS_IT_COMES}


class Release(NamedTuple):
    name: str
    presets: Presets
    later_settings: set[str]  # a command that names one of these was not written for this release
    switches: Json  # what its runs stored of the two that have gone
    seeds: tuple[int, ...] = (1, 2, 3)  # of a sweep that names none

    @property
    def note(self) -> str:
        note = f"rightnet {self.name} began this, so it goes on with that release's defaults"
        if not self.switches:
            note += ", though a new run's core gets today's first weights"
        return f"{note}. For today's defaults, choose another --out."

    def preset(self, script: str, gym_id: str) -> Json:
        """What goes before the user's flags."""
        spec, suite = load_script(script).find_task(gym_id)
        family = "ppo" if script.startswith("ppo") else script
        places = [suite] if suite == "atari" else [NOT_ATARI, suite, spec.name]
        preset = {"norm_obs": False} if script in WITH_A_REPLAY else {}
        for place in places:
            preset |= self.presets.get((family, place), {})
        return preset

    def changes(self, args: Json, given: set[str]) -> Json:
        """The settings that differ once a run with these arguments is stored by the release, and then migrated.

        Those of the later settings that the user has `given` stay.
        """
        stored = {name: value for name, value in args.items() if name not in self.later_settings}
        migrated = migrate_args(stored | self.switches)
        migrated |= {name: args[name] for name in given & self.later_settings if name in args}
        return {name: value for name, value in migrated.items() if name in args and value != args[name]}


RELEASES = (
    Release("0.1", PRESETS_0_1, SINCE_0_1, {}),
    Release("0.3", PRESETS_0_3, SINCE_0_3, {"legacy_envs": False, "legacy_init": False}),
)
