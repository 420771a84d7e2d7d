"""A quicker `step` for Gymnasium's batch of Python environments, which fills its arrays an entry at a time."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, iterate


def lean_step(vector: Any) -> Callable[[Any], Any]:
    """For a SyncVectorEnv that neither resets by itself, nor copies its observations, nor batches its infos."""

    def step(actions: Any) -> Any:
        results = [env.step(x) for env, x in zip(vector.envs, iterate(vector.action_space, actions), strict=True)]
        observations, rewards, terminated, truncated, _ = zip(*results)
        vector._env_obs = list(observations)  # a partial reset batches them again
        batch = vector._observations = join(vector.single_observation_space, observations, vector._observations)
        return batch, np.array(rewards, float), np.array(terminated, bool), np.array(truncated, bool), {}

    return step


def join(space: Any, observations: tuple[Any, ...], out: Any) -> Any:
    """Anything unusual is left to Gymnasium, and fails in its way."""
    if type(out) is np.ndarray and out.ndim <= 2:
        with suppress(ValueError, TypeError):
            batch = np.array(observations)
            if batch.shape == out.shape and batch.dtype == out.dtype:
                return batch
    return concatenate(space, observations, out)
