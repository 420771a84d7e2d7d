"""Dreamer's environments, which repeat each action and may show their rendered picture."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from PIL import Image

from .errors import UsageError, require
from .suites.dm_control import camera_settings

SCRIPTS = ("dreamer",)


def make_env(args: Any, spec: EnvSpec, suite: str, kwargs: dict[str, Any]) -> gym.Env:
    pixels = args.sees_pixels(suite)
    drawing: dict[str, Any] = {"render_mode": "rgb_array"} if pixels else {}
    if pixels and suite == "dm_control":
        drawing |= camera_settings(spec, 64)
    env = gym.make(spec, args.max_episode_steps, **drawing | kwargs)
    env = gym.wrappers.TransformReward(env, lambda reward: np.asarray(reward).item())  # it may come in an array
    env = gym.wrappers.RepeatAction(env, args.action_repeat)
    if not pixels:
        return env
    env.reset(seed=0)
    draw(env)  # if this fails, it does so before a run folder is made
    frames: Any = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    frames.contrast = 0  # the Observer leaves these as pixels, however faint the first one is
    return gym.wrappers.TransformObservation(env, lambda _: draw(env), frames)


def only_shape(args: Any, shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """The shape of the observation, which has to be one vector or one 64×64 image."""
    for flag, given in (("observe-action", args.observe_action), ("observe-reward", args.observe_reward)):
        problem = f"--{flag} adds a vector to the image, and the model takes only one or the other"
        require(not given or len(shapes) == 1, f"{problem}: drop the flag. The model knows its last action without it")
    (name, shape), *others = shapes.items()
    problem = f"--gym-id {args.gym_id} shows neither one vector nor one 64×64 image"
    require(not others and (name == "vector" or shape[:2] == (64, 64)), f"{problem}: give --obs-type pixels")
    return shape


def draw(env: gym.Env) -> np.ndarray:
    try:
        frame: Any = env.render()
        return np.asarray(Image.fromarray(frame).resize((64, 64), Image.Resampling.BOX))
    except Exception as error:  # each renderer fails in a way of its own
        raise UsageError(
            f"the task cannot be drawn ({type(error).__name__}: {error}): give --obs-type state. Without a display, "
            "MuJoCo needs MUJOCO_GL=egl, or MUJOCO_GL=osmesa and apt-get install libosmesa6"
        ) from None
