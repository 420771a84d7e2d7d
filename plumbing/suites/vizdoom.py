"""ViZDoom's scenarios."""

from __future__ import annotations

import os
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from ..lesson import Args


def make_doom(args: Args, spec: EnvSpec, kwargs: dict[str, Any]) -> gym.Env:
    """4 tics a step, on a small grey screen of which every other row and column is kept."""
    doom: dict[str, Any] = {"frame_skip": 4, "screen_resolution": "RES_160X120", "screen_format": "GRAY8"}
    doom |= {"doom_config_path": os.devnull} | kwargs
    game: Any = gym.make(spec, args.max_episode_steps, **doom)
    screen = spaces.Box(0, 255, game.observation_space["screen"].low[::2, ::2].shape, np.uint8)
    space = spaces.Dict({**game.observation_space, "screen": screen})
    return gym.wrappers.TransformObservation(game, lambda obs: obs | {"screen": obs["screen"][::2, ::2]}, space)
