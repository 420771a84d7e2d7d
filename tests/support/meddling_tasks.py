"""Tasks that change their process. `write_task` gives each test a module of its own, as one is imported only once."""

import itertools
from pathlib import Path

numbers = itertools.count()

MODULE = """
import os
import tempfile

import gymnasium as gym
import numpy as np
import torch

IMPORTED_IN = os.getcwd()


def meddle(self, place):
    if place == {place!r}:
        {change}


class Sign(gym.Env):
    metadata = {{"render_modes": ["rgb_array"], "render_fps": 10}}
    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, render_mode=None, **options):
        self.options = options
        self.render_mode, self.has_stepped = render_mode, False
        meddle(self, "constructor")

    def check(self):
        assert not self.has_stepped or {check}

    def show(self):
        self.check()
        self.x = {draw}
        return np.float32([self.x])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        meddle(self, "reset")
        return self.show(), {{}}

    def step(self, action):
        meddle(self, "step")
        self.has_stepped = True
        reward = float(action == (self.x > 0))
        return self.show(), reward, False, False, {{}}

    def render(self):
        self.check()
        return np.zeros((16, 16, 3), np.uint8)

    def close(self):
        self.check()


gym.register(f"{{__name__}}-v0", Sign, max_episode_steps=3)
meddle(Sign, "import")
"""


def write_task(place="nowhere", change="pass", check="True", draw="self.np_random.uniform(-1, 1)"):
    """The id of a task that runs `change` at `place`, and from its first step on asserts `check` in each call."""
    name = f"meddler{next(numbers)}"
    Path(f"{name}.py").write_text(MODULE.format(place=place, change=change, check=check, draw=draw))
    return f"{name}:{name}-v0"
