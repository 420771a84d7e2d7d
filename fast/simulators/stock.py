"""Tells whether an environment is still the one that its package ships. A simulator may stand in for no other.

A few steps side by side cannot tell: a patch may change only the reward for a goal that those steps never reach.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property, partialmethod
from inspect import CO_NEWLOCALS
from types import CodeType, FunctionType
from typing import Any

import gymnasium as gym
import numpy as np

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
    """Whether this is the `Task` that a script puts round each environment, which only takes notes."""
    if type(layer).__qualname__ != "Task" or not hasattr(layer, "legal"):
        return False
    return all(code and code.co_qualname == f"Task.{name}" for name, code in methods_of(type(layer)))


def is_stock(envs: list[Any]) -> bool:
    """Whether no method of these environments is patched, and no setting has changed since their constructors ran."""
    layers = [layer for env in envs for layer in (*wrappers(env), env.unwrapped)]
    classes = {type(layer) for layer in layers if not is_scripts_own(layer)}
    if any(map(has_own_methods, layers)) or not are_unpatched(classes):
        return False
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


def are_unpatched(classes: Iterable[type]) -> bool:
    """Whether these classes and their ancestors have just the methods that their modules' files define."""
    ancestors = {kind for cls in classes for kind in cls.__mro__ if kind.__module__ not in ("builtins", "typing")}
    shipped = all(kind.__module__.startswith(("gymnasium.", "minigrid.")) for kind in ancestors)
    return shipped and all(map(matches_its_file, ancestors))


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
