"""A task whose observations and actions version 0.1 treated otherwise than today's defaults do."""

import gymnasium as gym
import numpy as np


class Board(gym.Env):
    """Shows faint pixels, and a latitude that float32 rounds. It pays the action itself, so any change shows."""

    observation_space = gym.spaces.Dict(
        board=gym.spaces.Box(0, 255, (6, 6, 1), np.uint8),
        prices=gym.spaces.Box(0, 9, (3, 4, 2)),
        latitude=gym.spaces.Box(-90, 90, (1,), np.float64),
    )
    action_space = gym.spaces.Box(-1, 5, (1,))

    def show(self):
        draw = self.np_random
        board, prices = draw.integers(40, size=(6, 6, 1), dtype=np.uint8), draw.random((3, 4, 2), np.float32)
        return {"board": board, "prices": prices, "latitude": 48.1 + 1e-5 * draw.random(1)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        return self.show(), float(action[0]), False, False, {}


gym.register("Board-v0", Board, max_episode_steps=5)
