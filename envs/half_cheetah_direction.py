"""HalfCheetah must run forwards or backwards, and is not told which (arXiv 1703.03400)."""

from typing import Any

import numpy as np
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv

from .family import TaskFamily


class HalfCheetahDirection(TaskFamily, HalfCheetahEnv):
    """HalfCheetah-v5, paid for its velocity times the task, which is 1 or -1."""

    def sample_task(self, rng: np.random.Generator) -> Any:
        return float(rng.choice([-1, 1]))

    def step(self, action: Any) -> Any:
        self._forward_reward_weight = self.task
        return HalfCheetahEnv.step(self, action)
