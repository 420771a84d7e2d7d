"""What makes an environment a family of tasks, as maml.py needs one."""

from typing import Any

import gymnasium as gym
import numpy as np


class TaskFamily(gym.Env[Any, Any]):
    """The task is never observed. Each episode has a new one, until `set_task` fixes it."""

    task: Any = None
    task_is_fixed = False

    def sample_task(self, rng: np.random.Generator) -> Any:
        """Draw a task, and change nothing."""
        raise NotImplementedError

    def set_task(self, task: Any) -> None:
        self.task, self.task_is_fixed = task, True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        first = super().reset(seed=seed, options=options)
        if not self.task_is_fixed:
            self.task = self.sample_task(self.np_random)
        return first
