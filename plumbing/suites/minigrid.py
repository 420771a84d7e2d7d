"""MiniGrid's grid worlds."""

from __future__ import annotations

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from ..lesson import Args


def make_minigrid(args: Args, spec: EnvSpec, kwargs: dict[str, Any]) -> gym.Env:
    settings: dict[str, Any] = {"agent_view_size": args.agent_view_size, "max_episode_steps": args.max_episode_steps}
    env: Any = gym.make(spec, **{name: value for name, value in settings.items() if value} | kwargs)
    # MiniGrid's rewards depend on a limit of its own, so move that only where it would end an episode too soon.
    env.unwrapped.max_steps = max(env.unwrapped.max_steps, args.max_episode_steps or 0)
    space, view = env.observation_space, env.unwrapped.agent_view_size
    usual = isinstance(space, spaces.Dict) and space.get("image") == spaces.Box(0, 255, (view, view, 3), np.uint8)
    if not (usual and space is env.unwrapped.observation_space):  # the user chose what to show
        return env
    pixels = np.arange(84) * view * (tile := math.ceil(84 / view)) // 84
    symbolic = args.minigrid_obs == "symbolic"  # each cell in view is an object, a colour and a state
    cells = spaces.MultiDiscrete(np.tile([11, 6, 3], (view, view, 1)))
    image = cells if symbolic else spaces.Box(0, 255, (84, 84, 3), np.uint8)
    added = {key: space[key] for key in space.keys() - {"image", "direction", "mission"}}

    def show(obs: dict[str, Any]) -> Any:
        x = obs["image"] if symbolic else env.unwrapped.get_frame(tile_size=tile, agent_pov=True)[pixels][:, pixels]
        return {key: obs[key] for key in added} | {"image": x} if added else x

    return gym.wrappers.TransformObservation(env, show, spaces.Dict(added | {"image": image}) if added else image)
