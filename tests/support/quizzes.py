"""Ten questions an episode, each answered by one of two actions. Chance scores 5, and the best play 10."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Quiz(gym.Env):
    """Shows the answer as `encode(answer, rng)`, and pays `wage`, and 1 more for the right action."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, encode=lambda answer, rng: [answer], wage=0.0):
        self.observation_space = spaces.Box(0, 1, (1,)) if space is None else space
        self.encode, self.wage = encode, wage

    def ask(self):
        self.answer = int(self.np_random.integers(2))
        return np.array(self.encode(self.answer, self.np_random), self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.asked = 0
        return self.ask(), {}

    def step(self, action):
        reward = self.wage + self.mark(action)
        self.asked += 1
        return self.ask(), reward, self.asked == 10, False, {}

    def mark(self, action):
        return float(action == self.answer)


class Dial(Quiz):
    """The answer is a place on each of the dials from `low` to `high`: a quarter or three quarters of the way up."""

    def __init__(self, low, high):
        super().__init__()
        self.action_space = spaces.Box(np.array(low), np.array(high), dtype=np.float64)

    def mark(self, action):
        assert action in self.action_space
        place = (action - self.action_space.low) / (self.action_space.high - self.action_space.low)
        return -float(np.abs(place - 0.25 - self.answer / 2).sum())


class Secret(Quiz):
    """One answer for the whole episode, which is never shown. Only the last action and its reward give it away."""

    def ask(self):
        if self.asked == 0:
            super().ask()
        return np.zeros(1, np.float32)
