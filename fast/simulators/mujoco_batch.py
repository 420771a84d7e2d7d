"""HalfCheetah, Hopper and Walker2d with one call into MuJoCo per environment, and all else in NumPy for the batch.

Each environment keeps its own `MjData`, and with it the solver's warm start, on which the last bits of a step depend.
`mujoco.rollout` does not hand that back. The arithmetic below keeps Gymnasium's order and precision.
"""

from typing import Any

import gymnasium as gym
import mujoco
import numpy as np

from .batches import Array, Simulator
from .shipped import added_wrappers

MAX_SEEN_SPEED = 10  # Hopper and Walker2d observe their velocities clipped to this


def supports(env: Any) -> bool:
    return not added_wrappers(env)


class Batch(Simulator):
    def __init__(self, vector: gym.vector.SyncVectorEnv) -> None:
        super().__init__(vector)
        self.task = self.tasks[0]  # the settings of all
        self.can_fall = hasattr(self.task, "_healthy_reward")
        self.is_v4 = type(self.task).__module__.endswith("v4")
        self.durations = np.array([env.dt for env in self.tasks])  # each has a model of its own, which may be edited
        self.physics = [(env.model, env.data, env.data.ctrl) for env in self.tasks]
        self.parts = [part for env in self.tasks for part in (env.data.qpos, env.data.qvel)]  # views of MuJoCo's memory
        self.state = self.read_state()

    def read_state(self) -> Array:
        """A row for each environment: its positions, the first three being x, height and angle, then its velocities."""
        return np.concatenate(self.parts).reshape(self.num_envs, -1)

    def begin(self, index: int, seed: int | None) -> None:
        env = self.tasks[index]
        env.reset(seed=seed)
        self.state[index] = env.state_vector()

    def advance(self, actions: Array) -> tuple[Array, Array]:
        task = self.task
        for (model, data, ctrl), action in zip(self.physics, actions.astype(np.float64)):
            ctrl[:] = action
            mujoco.mj_step(model, data, task.frame_skip)  # Gymnasium adds contact forces, which these tasks never read
        before, self.state = self.state, self.read_state()
        self.speed = (self.state[:, 0] - before[:, 0]) / self.durations
        self.forward = task._forward_reward_weight * self.speed
        self.cost = task._ctrl_cost_weight * np.square(actions).sum(1)
        if not self.can_fall:
            return self.forward - self.cost, np.zeros(self.num_envs, bool)
        healthy = is_healthy(task, self.state)
        terminated = ~healthy & bool(task._terminate_when_unhealthy)
        paid = healthy | terminated if self.is_v4 else healthy  # v4 pays for the fall's step
        self.survival = paid * task._healthy_reward
        return self.forward + self.survival - self.cost, terminated

    def info(self, index: int) -> dict[str, Any]:
        x, height = self.state[index, :2]
        info = {"x_position": x, "x_velocity": self.speed[index]}
        if self.can_fall and self.is_v4:
            return info
        info["reward_run" if self.is_v4 else "reward_forward"] = self.forward[index]
        info["reward_ctrl"] = -self.cost[index]
        if self.can_fall:
            info["reward_survive"] = self.survival[index]
            info["z_distance_from_origin"] = height - self.task.init_qpos[1]
        return info

    def observe(self) -> Array:
        obs = self.state[:, 1 if self.task._exclude_current_positions_from_observation else 0 :].copy()
        if self.can_fall:
            velocities = obs[:, -self.task.model.nv :]
            velocities.clip(-MAX_SEEN_SPEED, MAX_SEEN_SPEED, out=velocities)
        return obs


def is_healthy(task: Any, state: Array) -> Array:
    healthy = within(state[:, 1], *task._healthy_z_range) & within(state[:, 2], *task._healthy_angle_range)
    if hasattr(task, "_healthy_state_range"):  # only Hopper has one
        healthy &= within(state[:, 2:], *task._healthy_state_range).all(1)
    return healthy


def within(values: Array, low: float, high: float) -> Array:
    return (low < values) & (values < high)
