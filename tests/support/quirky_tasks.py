"""A well-behaved task that a test can give one quirk."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec


class Plain(gym.Env):
    """Five steps an episode, each of which pays 1. A subclass changes what is shown, told or returned."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)
    length = 5

    def show(self):
        return np.zeros(2, np.float32)

    def tell(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.episode = 0, getattr(self, "episode", -2) + 1  # the first reset only probes the task
        return self.show(), self.tell()

    def step(self, action):
        self.t += 1
        return self.alter(self.show(), 1.0, self.t == self.length, False, self.tell())

    def alter(self, *result):
        return result


def quirky(**members):
    return type("Quirky", (Plain,), members)


def flags_for(monkeypatch, creator, **registration):
    """Register `creator` until the test ends, and return the flags that name it."""
    monkeypatch.setitem(gym.registry, "Quirky-v0", EnvSpec("Quirky-v0", creator, **registration))
    return ["--gym-id", "Quirky-v0"]
