"""envpool's tasks, as `envpool/HalfCheetah-v4`."""

from __future__ import annotations

from functools import partial
from typing import Any

import envpool
import gymnasium as gym
import numpy as np

from .arrays import map_parts

BOOKKEEPING = ("env_id", "players", "elapsed_step")  # in its infos


def task_names() -> list[str]:
    return envpool.list_all_envs()


class Pool(gym.vector.VectorEnv):
    """A pool can reset some of its environments, so no step need go to that. It takes its seed only as it is built."""

    def __init__(self, name: str, num_envs: int, **settings: Any) -> None:
        if settings.get("agent_view_size", 7) < 7:
            raise ValueError("envpool corrupts memory with an agent_view_size below 7")
        if not {"batch_size", "seed"}.isdisjoint(settings):
            raise ValueError("the run chooses batch_size and seed")
        self.build = partial(envpool.make_gymnasium, name, num_envs=num_envs, **settings)
        self.pool = self.build()
        self.num_envs = num_envs
        self.metadata = self.pool.metadata | {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}
        self.single_observation_space = self.pool.observation_space
        self.single_action_space = self.pool.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if options:
            return self.reset_rows(np.flatnonzero(options["reset_mask"]))
        if seed is not None:
            self.pool.close()
            self.pool = self.build(seed=seed % 2**30)  # it adds each environment's number, in 32 bits
        obs, info = self.pool.reset()
        return obs, measures(info)

    def reset_rows(self, rows: np.ndarray) -> Any:
        obs, info = self.pool.reset(rows.astype(np.int32))

        def spread(x: np.ndarray) -> np.ndarray:
            whole = np.zeros((self.num_envs, *x.shape[1:]), x.dtype)
            whole[info["env_id"]] = x
            return whole

        obs = map_parts(lambda _, x: spread(x), self.single_observation_space, obs)
        return obs, {key: spread(x) for key, x in measures(info).items()}

    def step(self, actions: Any) -> Any:
        *results, info = self.pool.step(actions)
        return *results, measures(info)

    def render(self) -> Any:
        return self.pool.render()

    def close_extras(self, **_: Any) -> None:
        self.pool.close()


def measures(info: dict[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in info.items() if key not in BOOKKEEPING and isinstance(x, np.ndarray)}


make = Pool
