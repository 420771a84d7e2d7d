"""Pendulum must be swung up without knowing its mass."""

from typing import Any

import numpy as np
from gymnasium.envs.classic_control.pendulum import PendulumEnv

from .family import TaskFamily


class PendulumMass(TaskFamily, PendulumEnv):
    """Pendulum-v1, where a task is a mass, uniform from 0.5 to 2."""

    def sample_task(self, rng: np.random.Generator) -> Any:
        return rng.uniform(0.5, 2.0)

    def step(self, u: Any) -> Any:
        self.m = self.task
        return PendulumEnv.step(self, u)
