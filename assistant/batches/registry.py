"""Which ids name a batched task."""

from __future__ import annotations

import importlib
from dataclasses import replace
from functools import partial
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

SUITES = ("envpool", "gymnax")  # each has a module here, with `task_names` and `make`


def creator_of(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def is_batched(script: Any, args: Any) -> bool:
    return script.find_task(args.gym_id)[1] == "batched"


def find_batched(name: str) -> EnvSpec | None:
    """A registration with a vector entry point and no other. None if the id is an ordinary task's, or unknown."""
    if name in gym.registry:
        return as_batched(gym.registry[name])
    namespace, _, inner = name.partition("/")
    if namespace == "vector" and inner in gym.registry and gym.registry[inner].vector_entry_point:
        return replace(gym.registry[inner], entry_point=None)
    if namespace in SUITES and inner in (suite := load_suite(namespace)).task_names():
        return EnvSpec(name, vector_entry_point=partial(suite.make, inner))
    return None


def load_suite(namespace: str) -> Any:
    return importlib.import_module(f"{__package__}.{namespace}_tasks")


def as_batched(spec: EnvSpec) -> EnvSpec | None:
    """A task that offers both ways is played one by one, but for ManiSkill's, whose single tasks are batches too."""
    creator = creator_of(spec.entry_point)
    module = getattr(getattr(creator, "func", creator), "__module__", None) or ""
    if creator is None or (spec.vector_entry_point and module.startswith("mani_skill.")):
        return replace(spec, entry_point=None)
    if isinstance(creator, type) and issubclass(creator, gym.vector.VectorEnv):
        return replace(spec, entry_point=None, vector_entry_point=cast(Any, creator))
    return None
