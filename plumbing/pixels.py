"""Dreamer's environments, which repeat each action and may show their rendered picture."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from PIL import Image

from .errors import UsageError
from .suites.dm_control import camera_settings

SCRIPTS = ("dreamer",)


def make_env(args: Any, spec: EnvSpec, suite: str, kwargs: dict[str, Any]) -> gym.Env:
    pixels = args.sees_pixels(suite)
    drawing: dict[str, Any] = {"render_mode": "rgb_array"} if pixels else {}
    if pixels and suite == "dm_control":
        drawing |= camera_settings(spec, 64)
    env = gym.wrappers.RepeatAction(gym.make(spec, args.max_episode_steps, **drawing | kwargs), args.action_repeat)
    if not pixels:
        return env
    env.reset(seed=0)
    draw(env)  # if this fails, it does so before a run folder is made
    return gym.wrappers.TransformObservation(env, lambda _: draw(env), spaces.Box(0, 255, (64, 64, 3), np.uint8))


def draw(env: gym.Env) -> np.ndarray:
    try:
        frame: Any = env.render()
        return np.asarray(Image.fromarray(frame).resize((64, 64), Image.Resampling.BOX))
    except Exception as error:  # each renderer fails in a way of its own
        raise UsageError(
            f"the task cannot be drawn ({type(error).__name__}: {error}): give --obs-type state. Without a display, "
            "MuJoCo needs MUJOCO_GL=egl, or MUJOCO_GL=osmesa and apt-get install libosmesa6"
        ) from None
