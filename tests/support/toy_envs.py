"""Environments whose every number is known beforehand. Importing this registers them."""

import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Shows (t, 100 + t), always in the same buffer, and pays `reward` a step until t = `length`."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, reward=1.0):
        self.length, self.reward, self.buffer = length, reward, np.zeros(2, np.float32)

    def show(self):
        self.buffer[:] = self.t, 100 + self.t
        return self.buffer

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def step(self, action):
        self.t += 1
        return self.show(), self.reward, self.t == self.length, False, {}


class Faulty(Counter):
    """A Counter that meets with `fault` on its step number `at`, once for each working folder."""

    def __init__(self, fault, at):
        super().__init__()
        self.fault, self.countdown = fault, at

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.countdown -= 1
        if self.countdown == 0 and not os.path.exists("struck"):
            open("struck", "w").close()
            if self.fault == "observation":
                obs[1] = np.nan
            elif self.fault == "reward":
                reward = np.inf
            elif self.fault == "huge reward":
                reward = 1e30
            elif self.fault == "exception":
                raise FloatingPointError("the simulator blew up")
            elif self.fault == "wait":
                print("waiting", flush=True)
                os.read(0, 1)
            else:
                for name in self.fault.split():
                    signal.raise_signal(signal.Signals[name])
        return obs, reward, *rest


class Shaped(gym.Env):
    """Has the given spaces and insists on valid actions. Its infos change in shape and type."""

    def __init__(self, observation_space, action_space, shown=None):
        self.observation_space, self.action_space, self.shown = observation_space, action_space, shown
        self.actions = []

    def show(self):
        return self.observation_space.sample() if self.shown is None else self.shown

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.show(), {}

    def step(self, action):
        assert action in self.action_space, action
        self.actions.append(action)
        size = int(self.np_random.integers(4))
        info = {"hits": np.zeros(size), "target": [None, 1, "far", {"x": 2}][size], "episode": "none of yours"}
        return self.show(), 1.0, len(self.actions) % 3 == 0, False, info


class GlobalDice(Counter):
    """Pays a reward from NumPy's global generator, as careless environments do."""

    def step(self, action):
        self.reward = np.random.rand()
        return super().step(action)


class Drift(Counter):
    """A user's own family of tasks, where a task is the reward of every step."""

    action_space = spaces.Box(-1, 1, (1,))

    def sample_task(self, rng):
        return rng.random()

    def set_task(self, task):
        self.reward = task


class Homing(gym.Env):
    """Ten steps on a line. Only the last pays: minus the distance from 0, about 0.85 after random play."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Box(-0.3, 0.3, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([self.np_random.uniform(-1.5, 1.5), 0])
        return self.state, {}

    def step(self, action):
        self.state = self.state + np.float32([action[0], 0.1])
        over = bool(self.state[1] > 0.95)
        return self.state, -abs(float(self.state[0])) * over, over, False, {}


for toy in (Counter, Faulty, GlobalDice, Drift):
    gym.register(f"{toy.__name__}-v0", toy, disable_env_checker=True)  # which would warn of the reused buffer


def register(monkeypatch, creator, **kwargs):
    """Register `creator` until the test ends, and return its id."""
    monkeypatch.setitem(gym.registry, "Toy-v0", gym.envs.registration.EnvSpec("Toy-v0", creator, kwargs=kwargs))
    return "Toy-v0"
