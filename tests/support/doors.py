"""Small tasks for the scripts that learn from a replay or from actors."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Doors(gym.Env):
    """Two of five doors are open, and a shut one raises. Door i pays i. After the last step, all are shut."""

    observation_space, action_space = spaces.Box(0, 1, (5,)), spaces.Discrete(5)

    def __init__(self, ending="either"):
        self.ending = ending

    def show(self, is_over=False):
        self.open = self.np_random.permutation([1, 1, 0, 0, 0]).astype(np.int8) * (not is_over)
        return self.open.astype(np.float32), {"action_mask": self.open}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def step(self, action):
        assert self.open[action], f"door {action} is shut"
        self.t += 1
        is_over = self.t == 4
        is_cut = is_over and (self.ending == "truncated" or self.np_random.random() < 0.5)
        obs, info = self.show(is_over)
        return obs, float(action), is_over and not is_cut, is_cut, info | {"is_success": True, "doors": self.t}


class Salary(gym.Env):
    """Shows offset + scale × cue, and pays the wage, and 1 more for the cue. Episodes shorten after a while."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,), np.float64), spaces.Discrete(2)

    def __init__(self, offset=0.0, scale=1.0, wage=0.0, shorten_at=np.inf, pay=1.0):
        self.pay = pay
        self.offset, self.scale, self.wage, self.shorten_at = offset, scale, wage, shorten_at
        self.steps = 0

    def show(self):
        self.cue = int(self.np_random.integers(2))
        return np.array([self.offset + self.scale * self.cue])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 2 if self.steps < self.shorten_at else 1
        return self.show(), {}

    def step(self, action):
        reward = self.wage + self.pay * (action == self.cue)
        self.steps += 1
        self.left -= 1
        return self.show(), reward, self.left == 0, False, {}


gym.register("Doors-v0", Doors, disable_env_checker=True)
gym.register("Salary-v0", Salary, disable_env_checker=True)
