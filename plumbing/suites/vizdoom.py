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
    kwargs = {"doom_config_path": os.devnull} | kwargs
    if args.max_episode_steps:
        kwargs = {"episode_timeout": 0} | kwargs  # the scenario's own limit gives way
    if spec.additional_wrappers or spec.max_episode_steps or doom.keys() & spec.kwargs:
        return gym.make(spec, args.max_episode_steps, **kwargs)  # the user's own registration, as it is
    game: Any = gym.make(spec, args.max_episode_steps, **doom | kwargs)
    screen = spaces.Box(0, 255, game.observation_space["screen"].low[::2, ::2].shape, np.uint8)
    space: Any = spaces.Dict({**game.observation_space, "screen": screen})
    space.contrast = 0  # the screen is a picture, however dim its first frame
    return gym.wrappers.TransformObservation(game, lambda obs: obs | {"screen": obs["screen"][::2, ::2]}, space)
