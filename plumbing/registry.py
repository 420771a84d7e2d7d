"""Finds the task that an id names, and its suite."""

from __future__ import annotations

import importlib
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from .companions import diagnose, import_companion
from .errors import UsageError, require
from .suites.atari import is_plain_game
from .suites.dm_control import prepare_opengl
from .suites.minigrid import make_minigrid
from .suites.vizdoom import make_doom


class Suite(NamedTuple):
    mark: str  # a class that its tasks descend from, or their namespace
    prefix: str | tuple[str, ...] = ()  # what their ids begin with, where that tells which packages to import
    packages: tuple[str, ...] = ()  # importing these registers its tasks
    make: Callable[..., gym.Env] | None = None  # builds one environment, where gym.make alone will not do


SUITES = {
    "atari": Suite("AtariEnv", packages=("ale_py",)),
    "mujoco": Suite("MujocoEnv"),
    "minigrid": Suite("MiniGridEnv", packages=("minigrid",), make=make_minigrid),
    "vizdoom": Suite("VizdoomEnv", "Vizdoom", ("vizdoom.gymnasium_wrapper",), make_doom),
    "dm_control": Suite("dm_control", "dm_control/", ("dm_control", "shimmy")),  # Shimmy alone registers nothing
    "popgym": Suite("", "popgym-", ("popgym",)),
    "robotics": Suite("", ("AdroitHand", "AntMaze", "FrankaKitchen", "PointMaze"), ("gymnasium_robotics",)),
}


def find_task(gym_id: str) -> tuple[EnvSpec, str]:
    """An id's registration, and the suite that this shows it to be from."""
    prepare_opengl(gym_id)
    module, _, name = gym_id.rpartition(":")
    require(not re.search(r"^\.|/|\.py$", module), f"--gym-id {gym_id} names a file: write it as my_module:{name}")
    try:
        if module:
            sys.path[:] = [os.getcwd(), *(folder for folder in sys.path if folder != os.getcwd())]
            importlib.import_module(module)
        entry_point: Any = find_registration(name, gym_id).entry_point
        creator = gym.envs.registration.load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        raise missing_package(gym_id, error) from None
    spec = gym.registry[name]
    marks = {spec.namespace, *(ancestor.__name__ for ancestor in getattr(creator, "__mro__", ()))}
    suite = next((suite for suite in SUITES if SUITES[suite].mark in marks), "other")
    return spec, "other" if suite == "atari" and not is_plain_game(spec, creator) else suite


def find_registration(name: str, gym_id: str) -> EnvSpec:
    for suite in SUITES.values():
        for package in suite.packages if name not in gym.registry and name.startswith(suite.prefix) else ():
            importlib.import_module(package)
    absent = [] if name in gym.registry or import_companion("envs") else ["rightnet's own tasks need its envs/ folder"]
    for package in (package for suite in SUITES.values() if not suite.prefix for package in suite.packages):
        try:
            if name not in gym.registry:
                importlib.import_module(package)
        except ModuleNotFoundError:
            absent.append(f"for the tasks of {package}: pip install {package}")
    if name not in gym.registry:
        fix = diagnose("suggest_task", name) or "name a task of your own as my_module:MyEnv-v0"
        raise UsageError(f"--gym-id {gym_id} is not registered: {fix}" + "".join(f" ({hint})" for hint in absent))
    return gym.registry[name]


def missing_package(gym_id: str, error: Exception) -> UsageError:
    fix = diagnose("suggest_package", gym_id, error) or "install what it needs"
    return UsageError(f"--gym-id {gym_id} cannot be loaded: {error}; {fix}")
