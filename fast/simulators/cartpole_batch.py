"""CartPole for a whole batch at once.

Gymnasium has a batched CartPole too, but it draws other starts and resets by itself. The equations are those of Barto,
Sutton and Anderson (1983); the arithmetic keeps Gymnasium's order, so that every bit agrees.
"""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from rightnet.fast.kernels.numba_common import kernel

from .batches import Array, Simulator
from .shipped import added_wrappers

CONSTANTS = (
    *("force_mag", "total_mass", "polemass_length", "length", "masspole", "gravity", "tau"),
    *("x_threshold", "theta_threshold_radians"),
)


def supports(env: Any) -> bool:
    task = env.unwrapped
    return not added_wrappers(env) and task.kinematics_integrator == "euler" and not task._sutton_barto_reward


@partial(kernel, exact=True)
def move(state: Array, actions: Array, sines: Array, cosines: Array, constants: tuple[float, ...]) -> Array:
    """Take the state a step on, and return which episodes terminate."""
    force, mass, moment, length, pole_mass, gravity, tau, farthest, steepest = constants
    for n in range(len(actions)):
        sin, cos, spin = sines[n], cosines[n], state[3, n]
        push = ((force if actions[n] == 1 else -force) + moment * (spin * spin) * sin) / mass
        inertia = length * (4 / 3 - pole_mass * (cos * cos) / mass)
        turning = (gravity * sin - cos * push) / inertia
        state[0, n] += tau * state[1, n]
        state[1, n] += tau * (push - moment * turning * cos / mass)
        state[2, n] += tau * spin
        state[3, n] += tau * turning
    return (np.abs(state[0]) > farthest) | (np.abs(state[2]) > steepest)


class Batch(Simulator):
    def __init__(self, vector: gym.vector.SyncVectorEnv) -> None:
        super().__init__(vector)
        task = self.tasks[0]  # the settings of all
        self.constants = tuple(float(getattr(task, name)) for name in CONSTANTS)
        self.state = np.zeros((4, self.num_envs))  # position, speed, angle and spin

    def begin(self, index: int, seed: int | None) -> None:
        self.tasks[index].reset(seed=seed)
        self.state[:, index] = self.tasks[index].state

    def advance(self, actions: Array) -> tuple[Array, Array]:
        angles = self.state[2]  # Numba's sine need not round as NumPy's does
        terminated = move(self.state, actions, np.sin(angles), np.cos(angles), self.constants)
        return np.ones(self.num_envs), terminated

    def observe(self) -> Array:
        return self.state.T.astype(np.float32, order="C")
