"""Ant must walk to a goal that it cannot see (arXiv 1810.06784)."""

from typing import Any

import numpy as np
from gymnasium.envs.mujoco.ant_v5 import AntEnv

from .family import TaskFamily

RADIUS = 3.0


class AntGoal(TaskFamily, AntEnv):
    """Ant-v5, paid minus its distance from the goal along both axes, less its control cost.

    A task is a goal, uniform in a disc around the start. No fall ends an episode, for that would end the costs too.
    """

    def sample_task(self, rng: np.random.Generator) -> Any:
        distance, angle = RADIUS * np.sqrt(rng.random()), rng.uniform(0, 2 * np.pi)
        return distance * np.array([np.cos(angle), np.sin(angle)])

    def step(self, action: Any) -> Any:
        obs, _, _, _, info = AntEnv.step(self, action)
        return obs, float(info["reward_ctrl"] - np.abs(self.data.qpos[:2] - self.task).sum()), False, False, {}
