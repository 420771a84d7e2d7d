"""Two tasks that need only Gymnasium, for scripts/deploy_study.sh."""

import gymnasium as gym
import numpy as np


class Catch(gym.Env):
    """Move a paddle under a falling ball, from pixels. Five balls fall, and each that is caught pays 1."""

    observation_space, action_space = gym.spaces.Box(0, 255, (8, 8, 3), np.uint8), gym.spaces.Discrete(3)

    def show(self):
        screen = np.zeros((8, 8, 3), np.uint8)
        screen[self.steps % 7, self.ball, 0] = screen[7, self.paddle, 1] = 255
        return screen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.paddle, self.ball = 0, 3, self.np_random.integers(8)
        return self.show(), {}

    def step(self, action):
        self.steps, self.paddle = self.steps + 1, min(max(self.paddle + action - 1, 0), 7)
        has_landed = self.steps % 7 == 0
        reward = float(has_landed and self.paddle == self.ball)
        self.ball = self.np_random.integers(8) if has_landed else self.ball
        return self.show(), reward, self.steps == 35, False, {}


class Boiler(gym.Env):
    """Hold 3 MPa, given in pascals, with a heater of 20 to 80 kW, given in watts. A return is at most 50."""

    observation_space, action_space = gym.spaces.Box(0, 1e7, (1,), float), gym.spaces.Box(2e4, 8e4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pressure = self.np_random.uniform(2.9e6, 3.1e6, 1)
        return self.pressure, {}

    def step(self, action):
        self.pressure = self.pressure + action - 4e4 + self.np_random.normal(0, 3e3)
        return self.pressure, float(np.exp(-abs(self.pressure[0] - 3e6) / 3e4)), False, False, {}


gym.register("Catch-v0", Catch)
gym.register("Boiler-v0", Boiler, max_episode_steps=50)
