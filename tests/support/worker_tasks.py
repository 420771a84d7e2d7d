"""Tasks that try --env-workers."""

import ctypes
import os
import random
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

PAY = 1.0
WIND = None
LEVELS = np.random.default_rng(0)


class Awkward(Exception):
    def __init__(self, part, code):  # pickle cannot call this
        super().__init__(f"{part} failed with {code}")


class Noisy(gym.Env):
    """Draws from every global generator, has a mask and a measure, and leaves a file named after its process."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (4,)), spaces.Discrete(3)

    def __init__(self, fault="", at=0, seconds=0.0, level=0, drags=False):
        self.drag = torch.nn.Linear(1, 1) if drags else None
        self.fault, self.at, self.seconds, self.steps = fault, at, seconds, 0
        self.layout = level + np.random.normal() + random.random() + torch.rand(()).item()
        Path(f"pid-{os.getpid()}").touch()

    def observe(self):
        return np.array([self.layout, np.random.normal(), random.gauss(0, 1), torch.rand(())], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, random.randint(2, 9)
        return self.observe(), {}

    def action_masks(self):
        return (np.arange(3) != self.t % 3) & ((np.arange(3) != (self.t + 2) % 3) | (random.random() < 0.5))

    def step(self, action):
        assert action != self.t % 3
        self.drag(torch.ones(1)).numpy() if self.drag else None  # this fails where autograd is on
        self.t, self.steps = self.t + 1, self.steps + 1
        time.sleep(self.seconds)
        if self.steps == self.at:
            return self.fail()
        info = {"luck": self.np_random.random(), "lock": threading.Lock()}
        return self.observe(), PAY * action, self.t == self.length, False, info

    def fail(self):
        Path("failing").touch()
        if self.fault == "raises":
            raise KeyError("no such valve")
        if self.fault == "awkward":
            raise Awkward("pump", 7)
        if self.fault == "dies":
            os._exit(3)
        if self.fault == "holds the GIL":
            ctypes.PyDLL(None).sleep(600)
        return self.observe(), 0.0, False, {}  # the old API

    def close(self):
        Path(f"closed-{os.getpid()}").touch()


THE_ONE = []
gym.register("Levelled-v0", lambda: Noisy(level=LEVELS.integers(1000)))
gym.register("Noisy-v0", Noisy, max_episode_steps=7)
gym.register("TheOne-v0", lambda: gym.envs.registration.load_env_creator("worker_tasks:the_one")())


def the_one():
    THE_ONE[:] = THE_ONE or [Noisy()]
    return THE_ONE[0]
