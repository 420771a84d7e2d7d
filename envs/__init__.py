"""rightnet's own tasks. Importing this package registers them with Gymnasium."""

from typing import Any

import gymnasium as gym


def _register(env_id: str, entry_point: str, max_episode_steps: int | None = None, **kwargs: Any) -> None:
    """Register a task once, though one process may import this package as both `envs` and `rightnet.envs`."""
    if env_id not in gym.registry:
        gym.register(env_id, f"{__name__}.{entry_point}", max_episode_steps=max_episode_steps, kwargs=kwargs)


_register("ProofOfMemory-v0", "proof_of_memory:ProofOfMemory", max_episode_steps=16)
_register("PocMemory-v0", "proof_of_memory:ProofOfMemory", max_episode_steps=96, step_size=0.02)
_register("TMaze-v0", "tmaze:TMaze")  # no time limit: every episode ends by itself, whatever the length
_register("PointGoal-v0", "point_goal:PointGoal", max_episode_steps=20)
_register("PendulumMass-v0", "pendulum_mass:PendulumMass", max_episode_steps=200)
_register(
    "HalfCheetahDirection-v0",
    "half_cheetah_direction:HalfCheetahDirection",
    max_episode_steps=100,
    ctrl_cost_weight=0.05,
)
_register(
    "AntGoal-v0",
    "ant_goal:AntGoal",
    max_episode_steps=200,
    ctrl_cost_weight=0.1,
    exclude_current_positions_from_observation=False,
    include_cfrc_ext_in_observation=False,
)
