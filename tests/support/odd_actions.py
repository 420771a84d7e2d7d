"""Tasks whose actions are nested, loosely bounded or changing."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Rounds(gym.Env):
    """Ten rounds. Each shows x from [-1, 1], and pays `pay(action, x)`. Every action must lie in the space."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, space=None, pay=lambda action, x: 0.0):
        self.action_space, self.pay, self.received = space, pay, []

    def show(self):
        self.x = self.np_random.uniform(-1, 1)
        return np.float32([self.x]), {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.round = 0
        return self.show()

    def check(self, action):
        assert action in self.action_space, action

    def step(self, action):
        self.check(action)
        self.received.append(action)
        reward = float(self.pay(action, self.x))
        self.round += 1
        obs, info = self.show()
        return obs, reward, self.round == 10, False, info


def near(gain, offset=0.0):
    """Pays for commands near gain × x + offset."""
    return lambda action, x: -np.square(action - gain * x - offset).mean()


def nested_space():
    move = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 50, (2, 1))])
    parts = {"move": move, "grip": spaces.MultiBinary(2), "count": spaces.Box(0, 9, (), np.int32)}
    return spaces.Dict(parts, sort_keys=False)


class Crane(Rounds):
    """A nested action, of which one move is forbidden in each round. Its mask is flat, or has the action's parts."""

    def __init__(self, flat=False):
        super().__init__(nested_space(), lambda action, x: x * action["move"][1].sum() + action["grip"].sum())
        self.flat = flat

    def show(self):
        self.legal = np.arange(3) != self.np_random.integers(3)
        mask = np.hstack([self.legal, [True] * 4]) if self.flat else {"move": (self.legal, None), "grip": None}
        return super().show()[0], {"action_mask": mask}

    def check(self, action):
        super().check(action)
        assert self.legal[action["move"][0] + 1]


class Shelf(Rounds):
    """Has five options at first, and from one to `most` in each round."""

    def __init__(self, most=5):
        super().__init__(spaces.Discrete(5), lambda action, x: action)
        self.most = most

    def show(self):
        self.action_space = spaces.Discrete(self.np_random.integers(1, self.most + 1))
        return super().show()


class Tank(Rounds):
    """Takes from 0 to 10 at first, and up to a random level in each round."""

    def __init__(self, most=10):
        super().__init__(spaces.Box(0, 10, (1,)), lambda action, x: action[0])
        self.most = most

    def show(self):
        self.action_space = spaces.Box(0, self.np_random.uniform(1, self.most), (1,))
        return super().show()


class Sack(gym.Env):
    """Items of 2 and 3 go into a sack of 7. When neither fits, the mask is empty, and any action ends the episode."""

    observation_space, action_space = spaces.Box(0, 7, (1,)), spaces.Discrete(2)

    def show(self):
        return np.float32([self.load]), {"action_mask": self.load + np.array([2, 3]) <= 7}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.load = 0
        return self.show()

    def step(self, action):
        fits = self.load + 2 + action <= 7
        assert fits or self.load > 5
        self.load += (2 + action) * fits
        obs, info = self.show()
        return obs, float(fits), not fits, False, info


for task in (Crane, Shelf, Tank, Sack):
    gym.register(f"{task.__name__}-v0", f"{__name__}:{task.__name__}")
