"""Finds what a worker would not share with its run: the state that a task keeps outside its instances."""

from __future__ import annotations

import random
import sys
import zlib
from dataclasses import is_dataclass
from enum import Enum
from pathlib import PurePath
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

from rightnet.assistant.tasks.checked import warn

PLAIN = (bool, int, float, str, type(None), PurePath, Enum, np.generic)


def fingerprint(spec: EnvSpec) -> dict[str, str]:
    """By name, the values and the functions in the task's classes and in its module."""
    creator: Any = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    scopes = {kind.__name__: vars(kind) for kind in getattr(creator, "__mro__", ())}
    if module := sys.modules.get(getattr(creator, "__module__", "")):
        scopes[module.__name__] = getattr(creator, "__globals__", vars(module))  # a lambda brings its own along
    found = {}
    for owner, scope in scopes.items():
        for name, value in scope.items():
            if not name.startswith("__") and (text := describe(value)):
                found[f"{owner}.{name}"] = text
    return found


def describe(value: Any, depth: int = 3) -> str | None:
    """Equal for equal values in any process; None for a kind of which that cannot be told."""
    if isinstance(value, PLAIN):
        return repr(value)
    if isinstance(value, FunctionType):
        return f"{value.__code__.co_qualname} on line {value.__code__.co_firstlineno}"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return str(zlib.crc32(value.tobytes()))
    if type(value) in (np.random.Generator, np.random.RandomState, random.Random):
        return str(value.bit_generator.state) if hasattr(value, "bit_generator") else describe(value.__reduce__()[2])
    if isinstance(value, SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        value = getattr(value, "__dict__", {})
    if isinstance(value, (dict, list, tuple)) and depth:
        parts = list(value.values() if isinstance(value, dict) else value)
        return str([len(parts), *(describe(part, depth - 1) for part in parts[:1000])])
    return None


def differences(first: dict[str, str], second: dict[str, str]) -> str:
    return ", ".join([name for name in first if name in second and first[name] != second[name]][:5])


def warn_if_changed(gym_id: str, here: dict[str, str], there: dict[str, str]) -> None:
    if names := differences(here, there):
        warn(
            f"the workers import {gym_id} afresh, and there these differ from this process's: {names}. If the task "
            "depends on them, give them fixed values in its module, or pass them with --env-kwargs"
        )


def warn_if_shared(gym_id: str, before: dict[str, str], after: dict[str, str]) -> None:
    if names := differences(before, after):
        warn(
            f"building an environment of {gym_id} changes {names}, of which each worker has its own copy. If that sets "
            "environments apart, those in different workers will be alike: draw from np.random or self.np_random"
        )
