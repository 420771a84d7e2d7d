"""Tells whether an environment is still the one that its package ships. A simulator may stand in for no other.

A few steps side by side cannot tell: a patch may change only the reward for a goal that those steps never reach.
"""

import base64
import hashlib
import importlib.metadata
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import cache, cached_property, partialmethod
from inspect import CO_NEWLOCALS
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import gymnasium as gym
import numpy as np

from rightnet.fast import stock

MADE_BY_GYMNASIUM = {
    f"gymnasium.wrappers.common.{name}" for name in ("OrderEnforcing", "PassiveEnvChecker", "TimeLimit")
}
# What a reset replaces, and what a simulator uses of each environment just as it is.
STATE = {"spec", "_np_random", "_np_random_seed", "state", "steps_beyond_terminated"}
STATE |= {"model", "data", "mujoco_renderer"}
STATE |= {"grid", "rooms", "goal_position", "mission", "agent_pos", "agent_dir", "carrying", "step_count"}
LIMITS = {"max_steps"}  # --max-episode-steps moves MiniGrid's own limit, and the simulator follows it
ANNOTATIONS = {"__annotate__", "__annotate_func__"}  # functions that Python adds from 3.14 on, to evaluate them late


def class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def wrappers(env: gym.Env) -> list[Any]:
    return [env, *wrappers(env.env)] if isinstance(env, gym.Wrapper) else []


def added_wrappers(env: gym.Env) -> list[Any]:
    """The wrappers other than those that `gym.make` and the script put on every environment."""
    layers = wrappers(env)[1:] if is_scripts_own(env) else wrappers(env)
    return [layer for layer in layers if class_name(layer) not in MADE_BY_GYMNASIUM]


def is_scripts_own(layer: gym.Env) -> bool:
    """Whether this is the `Task` that a script puts round each environment."""
    return type(layer).__qualname__ == "Task" and hasattr(layer, "legal")


def first_edit(envs: list[Any]) -> str | None:
    """What sets these environments apart from those that their package ships, in a script's unedited `Task`."""
    layers = [layer for env in envs for layer in (*wrappers(env), env.unwrapped)]
    for kind in {type(layer) for layer in layers if is_scripts_own(layer)}:
        if edited := [name for name, part in vars(kind).items() if parts_of(part) and not is_original(name, part)]:
            return f"Task.{edited[0]} is edited or your own"
    if any(map(has_own_methods, layers)):
        return "an environment has a method of its own"
    if cause := first_patch({type(layer) for layer in layers if not is_scripts_own(layer)}):
        return cause
    return None if have_first_settings(envs) else "a setting of the task has changed since its constructor ran"


def is_original(name: str, method: Any) -> bool:
    return name in ANNOTATIONS or (stock.is_stock(method) and method.__qualname__ == f"Task.{name}")


def have_first_settings(envs: list[Any]) -> bool:
    first = envs[0].unwrapped
    try:
        twin = type(first)(**first.spec.kwargs)
    except Exception:  # the entry point is a function, whose arguments are not the constructor's
        return False
    with closing(twin):
        settings = {name: getattr(first, name) if name in LIMITS else x for name, x in vars(twin).items()}
        return all(has_settings(env.unwrapped, settings) for env in envs)


def has_settings(env: gym.Env, settings: dict[str, Any]) -> bool:
    return all(name in STATE or same(vars(env).get(name), value) for name, value in settings.items())


def same(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    return np.array_equal(ours, theirs) if isinstance(ours, np.ndarray) else bool(ours == theirs)


def has_own_methods(layer: Any) -> bool:
    """Whether the instance hides a method of its class, or offers an action mask."""
    methods = {name for kind in type(layer).__mro__ for name, value in vars(kind).items() if parts_of(value)}
    return hasattr(layer, "action_masks") or bool(methods & vars(layer).keys())


def first_patch(classes: Iterable[type]) -> str | None:
    """Which of these classes and their ancestors is not as its package ships it, in memory or on disk."""
    ancestors = {kind for cls in classes for kind in cls.__mro__ if kind.__module__ not in ("builtins", "typing")}
    for kind in sorted(ancestors, key=lambda kind: kind.__name__):
        if not kind.__module__.startswith(("gymnasium.", "minigrid.")) or not matches_its_file(kind):
            return f"{kind.__name__} is patched or your own"
        if not is_as_installed(kind.__module__):
            return f"{sys.modules[kind.__module__].__file__} is not the file that pip installed"
    return None


def is_as_installed(module: str) -> bool:
    """Whether the module's file has the hash that its wheel recorded. An editable install records none."""
    path = Path(str(sys.modules[module].__file__))
    name = module.replace(".", "/") + ("/__init__.py" if path.stem == "__init__" else ".py")
    digest = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest}," in record_of(module.partition(".")[0])


@cache
def record_of(package: str) -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.distribution(package).read_text("RECORD") or ""
    return ""


def matches_its_file(kind: type) -> bool:
    """This compares code, since `functools.wraps` gives a patch the name and the module of what it replaces."""
    try:
        loader: Any = sys.modules[kind.__module__].__loader__
        (body,) = (code for code in code_within(loader.get_code(kind.__module__)) if code.co_name == kind.__name__)
    except (ImportError, OSError, AttributeError, LookupError, ValueError):
        return False
    written = {code for code in code_within(body) if code.co_flags & CO_NEWLOCALS and code.co_name.isidentifier()}
    return methods_of(kind) == {(code.co_name, code) for code in written if code.co_name not in ANNOTATIONS}


def code_within(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


def methods_of(kind: type) -> set[tuple[str, CodeType | None]]:
    """Each name in the class itself with its code, which is None for a mock or any other callable object."""
    parts = [(name, part) for name, value in vars(kind).items() if name not in ANNOTATIONS for part in parts_of(value)]
    return {(name, part.__code__ if isinstance(part, FunctionType) else None) for name, part in parts}


def parts_of(value: object) -> list[object]:
    """The functions behind a class's attribute. Plain data has none."""
    if isinstance(value, property):
        return [part for part in (value.fget, value.fset, value.fdel) if part]
    if isinstance(value, (staticmethod, classmethod)):
        return [value.__func__]
    return [value] if callable(value) or isinstance(value, (partialmethod, cached_property)) else []
