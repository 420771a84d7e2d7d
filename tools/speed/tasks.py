"""Tasks and networks for the speed benchmark, written as a user would write them. No fast simulator serves them.

The benchmark copies this file into each measurement's working folder, where `--gym-id speed_tasks:Puck-v0` finds it.
"""

from __future__ import annotations

import time
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Puck(gym.Env):
    """Keep a puck on top of a round hill by pushing it along either axis. Each step up there earns 1."""

    PUSHES = ((1, 0), (-1, 0), (0, 1), (0, -1))

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
        self.action_space = gym.spaces.Discrete(len(self.PUSHES))

    def observe(self) -> np.ndarray:
        return np.array([self.x, self.y, self.dx, self.dy], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.x, self.y, self.dx, self.dy = self.np_random.uniform(-0.05, 0.05, 4).tolist()
        return self.observe(), {}

    def step(self, action: int) -> Step:
        push_x, push_y = self.PUSHES[action]
        self.dx += 0.1 * (self.x + push_x)
        self.dy += 0.1 * (self.y + push_y)
        self.x += 0.1 * self.dx
        self.y += 0.1 * self.dy
        return self.observe(), 1.0, self.x**2 + self.y**2 > 1, False, {}


class SlowPuck(Puck):
    """The same, but each step keeps a core busy for 2 ms. Unlike sleep, that overlaps only on separate cores."""

    def step(self, action: int) -> Step:
        done = time.thread_time() + 0.002
        while time.thread_time() < done:
            sum(range(500))
        return super().step(action)


class Cell(nn.Module):
    """A core that has only a `step`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(width, width)

    def initial_state(self, batch: int) -> dict[str, Tensor]:
        return {"h": torch.zeros(batch, self.cell.hidden_size)}

    def step(self, x: Tensor, state: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        h = self.cell(x, state["h"])
        return h, {"h": h}


class Residual(nn.Module):
    """An encoder with a norm and a GELU."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], width: int) -> None:
        super().__init__()
        self.first = nn.Linear(shapes["vector"][0], width)
        self.block = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        x = self.first(obs["vector"])
        return x + self.block(x)


gym.register("Puck-v0", f"{__name__}:Puck", max_episode_steps=500)
gym.register("SlowPuck-v0", f"{__name__}:SlowPuck", max_episode_steps=500)
