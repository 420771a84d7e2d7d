"""A task that draws its problem in its constructor."""

import random

import gymnasium as gym
import numpy as np


class Raffle(gym.Env):
    """Each episode is one step, and pays a prize that the constructor drew."""

    def __init__(self, source):
        self.observation_space, self.action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
        self.own = np.random.default_rng()
        draws = {
            "np_random": lambda: self.np_random.random(),
            "default_rng": self.own.random,
            "space": lambda: self.observation_space.sample().item(),
            "numpy": np.random.random,
            "python": random.random,
        }
        self.prize = draws[source]()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.prize, True, False, {}


gym.register("Raffle-v0", f"{__name__}:Raffle")
