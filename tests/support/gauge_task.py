"""Tasks in odd units, on which the fixtures of earlier releases were trained. Never change them."""

import gymnasium as gym
import numpy as np


class Gauge(gym.Env):
    """Shows a small number, one near 30, one near 5,000 and a very small one. It pays the action itself."""

    observation_space = gym.spaces.Box(-1e4, 1e4, (4,))

    def __init__(self, discrete=False):
        self.action_space = gym.spaces.Discrete(3) if discrete else gym.spaces.Box(-1, 5, (1,))

    def show(self):
        return np.float32([0, 30, 5000, 0] + self.np_random.normal(size=4) * [1, 1, 100, 1e-3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        return self.show(), float(np.sum(action)), False, False, {}


class Tiles(Gauge):
    """Shows only a small image of faint bytes."""

    observation_space = gym.spaces.Box(0, 255, (4, 4, 1), np.uint8)

    def show(self):
        return self.np_random.integers(40, size=(4, 4, 1), dtype=np.uint8)


gym.register("Gauge-v0", Gauge, max_episode_steps=5)
gym.register("GaugeChoice-v0", Gauge, max_episode_steps=5, kwargs={"discrete": True})
gym.register("Tiles-v0", Tiles, max_episode_steps=5, kwargs={"discrete": True})
