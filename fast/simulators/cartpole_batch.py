"""CartPole for a whole batch at once, in NumPy.

Gymnasium has a batched CartPole too, but it draws other starts and resets by itself. The equations are those of Barto,
Sutton and Anderson (1983); the arithmetic keeps Gymnasium's order, so that every bit agrees.
"""

from typing import Any

import gymnasium as gym
import numpy as np

from .batches import Array, Simulator
from .shipped import added_wrappers


def supports(env: Any) -> bool:
    task = env.unwrapped
    return not added_wrappers(env) and task.kinematics_integrator == "euler" and not task._sutton_barto_reward


class Batch(Simulator):
    def __init__(self, vector: gym.vector.SyncVectorEnv) -> None:
        super().__init__(vector)
        self.task = task = self.tasks[0]  # the settings of all
        self.forces = np.array([-task.force_mag, task.force_mag])
        self.state, self.rates = np.zeros((2, 4, self.num_envs))  # position, speed, angle, spin; and how each changes

    def begin(self, index: int, seed: int | None) -> None:
        self.tasks[index].reset(seed=seed)
        self.state[:, index] = self.tasks[index].state

    def advance(self, actions: Array) -> tuple[Array, Array]:
        task, (position, _, angle, spin) = self.task, self.state
        sin, cos, mass, moment = np.sin(angle), np.cos(angle), task.total_mass, task.polemass_length
        push = (self.forces[actions] + moment * (spin * spin) * sin) / mass
        inertia = task.length * (4 / 3 - task.masspole * (cos * cos) / mass)
        self.rates[::2] = self.state[1::2]
        self.rates[3] = turning = (task.gravity * sin - cos * push) / inertia
        self.rates[1] = push - moment * turning * cos / mass
        self.state += task.tau * self.rates
        return np.ones(self.num_envs), (abs(position) > task.x_threshold) | (abs(angle) > task.theta_threshold_radians)

    def observe(self) -> Array:
        return self.state.T.astype(np.float32, order="C")
