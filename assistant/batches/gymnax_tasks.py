"""gymnax's tasks, as `gymnax/MemoryChain-bsuite`."""

from __future__ import annotations

import os
from dataclasses import fields
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX would leave torch a quarter of the GPU

import gymnax
from gymnax.wrappers.gym import GymnaxToVectorGymWrapper


def task_names() -> list[str]:
    return list(gymnax.registered_envs)


def make(name: str, num_envs: int, max_episode_steps: int | None = None, **settings: Any) -> Any:
    """Each setting replaces the field of the task's EnvParams that it names, or else goes to the constructor."""
    names = {field.name for field in fields(gymnax.make(name)[1])}
    task, params = gymnax.make(name, **{key: x for key, x in settings.items() if key not in names})
    params = params.replace(**{key: x for key, x in settings.items() if key in names})
    if max_episode_steps:
        params = params.replace(max_steps_in_episode=max_episode_steps)
    return GymnaxToVectorGymWrapper(task, num_envs, params)
