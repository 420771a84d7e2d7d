"""A batch of one environment, as an ordinary environment."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from rightnet.stored.protocols import Info, SpaceValue


class SingleEnv(gym.Env):
    def __init__(self, vector: gym.vector.VectorEnv) -> None:
        self.vector = vector
        self.metadata = dict(vector.metadata)
        self.render_mode = vector.render_mode
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[SpaceValue, Info]:
        super().reset(seed=seed)
        return self.unbatch(*self.vector.reset(seed=seed, options=options))

    def step(self, action: SpaceValue) -> tuple[SpaceValue, float, bool, bool, Info]:
        space = self.action_space
        if isinstance(space, (gym.spaces.Tuple, gym.spaces.Dict)):
            batch: Any = create_empty_array(space, 1)
            actions = concatenate(space, [action], batch)
        else:
            actions = np.array([action], space.dtype)
        obs, reward, terminated, truncated, info = self.vector.step(actions)
        obs, info = self.unbatch(obs, info)
        return obs, float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def unbatch(self, obs: SpaceValue, info: Info) -> tuple[SpaceValue, Info]:
        entries = {name: x[0] for name, x in info.items() if isinstance(x, np.ndarray) and not name.startswith("_")}
        return next(iterate(self.vector.observation_space, obs)), entries

    def render(self) -> Any:
        frames = self.vector.render()
        return frames[0] if frames else None

    def close(self) -> None:
        self.vector.close()
