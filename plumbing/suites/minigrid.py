"""MiniGrid's grid worlds."""

from __future__ import annotations

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from ..lesson import Args


class LongEnough(gym.Wrapper):
    """For a task that works its own limit out anew at each reset, as BabyAI's do."""

    def __init__(self, env: gym.Env, steps: int) -> None:
        super().__init__(env)
        self.steps = steps

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        task: Any = self.unwrapped
        task.max_steps = max(task.max_steps, self.steps)
        return result


def make_minigrid(args: Args, spec: EnvSpec, kwargs: dict[str, Any]) -> gym.Env:
    """Shows the cells in view or their picture, without the direction and the mission."""
    flags: dict[str, Any] = {"agent_view_size": args.agent_view_size, "max_episode_steps": args.max_episode_steps}
    given = {name: value for name, value in flags.items() if value}
    env: Any = gym.make(spec, **given | kwargs)
    # MiniGrid's rewards depend on a limit of its own, so move that only where it would end an episode too soon.
    env.unwrapped.max_steps = max(env.unwrapped.max_steps, args.max_episode_steps or 0)
    if args.max_episode_steps and hasattr(env.unwrapped, "fixed_max_steps"):
        env = LongEnough(env, args.max_episode_steps)

    space = env.observation_space
    view = env.unwrapped.agent_view_size
    is_usual = isinstance(space, spaces.Dict) and space.get("image") == spaces.Box(0, 255, (view, view, 3), np.uint8)
    if not is_usual or space is not env.unwrapped.observation_space:  # the user chose what to show
        return env
    added = {key: space[key] for key in space.keys() - {"image", "direction", "mission"}}  # by a task of the user's
    tile = math.ceil(84 / view)
    pixels = np.arange(84) * view * tile // 84  # the rows and columns that are kept

    def show(obs: dict[str, Any]) -> Any:
        image = obs["image"]
        if args.minigrid_obs == "pixels":
            image = env.unwrapped.get_frame(tile_size=tile, agent_pov=True)[pixels][:, pixels]
        return {key: obs[key] for key in added} | {"image": image} if added else image

    shown: gym.Space = spaces.MultiDiscrete(np.tile([11, 6, 3], (view, view, 1)))  # objects, colours and states
    if args.minigrid_obs == "pixels":
        shown = spaces.Box(0, 255, (84, 84, 3), np.uint8)
    if added:
        shown = spaces.Dict(added | {"image": shown})
    return gym.wrappers.TransformObservation(env, show, shown)
