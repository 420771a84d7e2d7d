"""What a program may have changed in a task after importing it."""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

from gymnasium.envs.registration import EnvSpec, load_env_creator


def fingerprint(spec: EnvSpec) -> dict[str, str]:
    """By name, the plain values and the functions in the task's classes and in its module."""
    creator: Any = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    owners = [*getattr(creator, "__mro__", ()), sys.modules.get(getattr(creator, "__module__", ""))]
    found = {}
    for owner in filter(None, owners):
        for name, value in vars(owner).items():
            if not name.startswith("__") and (text := describe(value)):
                found[f"{owner.__name__}.{name}"] = text
    return found


def describe(value: Any) -> str | None:
    if isinstance(value, FunctionType):
        return f"{value.__code__.co_qualname} on line {value.__code__.co_firstlineno}"
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, (list, tuple)):
        return str([describe(part) for part in value[:100]])
    return repr(value) if isinstance(value, (bool, int, float, str)) else None
