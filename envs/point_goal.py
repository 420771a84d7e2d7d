"""A point in the plane must reach a goal that it cannot see: the 2-D navigation of arXiv 1703.03400, made shorter."""

from typing import Any

import gymnasium as gym
import numpy as np

from .family import TaskFamily

STRIDE = 0.1  # the furthest that a step goes along each axis


class PointGoal(TaskFamily):
    """The point starts at the origin, and sees its position. The reward is minus its distance from the goal.

    A task is a goal, uniform in [-0.5, 0.5]².
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012 (Gymnasium's convention)

    def __init__(self, *, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def sample_task(self, rng: np.random.Generator) -> Any:
        return rng.uniform(-0.5, 0.5, 2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self.position = np.zeros(2)
        return self.position.astype(np.float32), {}

    def step(self, action: Any) -> Any:
        self.position += STRIDE * np.minimum(np.maximum(action, -1), 1)
        return self.position.astype(np.float32), -float(np.hypot(*(self.position - self.task))), False, False, {}

    def render(self) -> Any:
        """The square [-1, 1]², with the goal in green and the point in blue."""
        frame, axis = np.full((200, 200, 3), 255, np.uint8), np.linspace(-1, 1, 200)
        for (x, y), radius, colour in ((self.task, 0.07, (40, 170, 80)), (self.position, 0.04, (40, 90, 220))):
            frame[np.hypot(axis - x, -axis[:, None] - y) < radius] = colour
        return frame if self.render_mode else None
