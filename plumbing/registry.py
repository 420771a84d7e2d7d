"""Finds the task that an id names, and its suite."""

from __future__ import annotations

import importlib
import os
import re
import sys
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from .errors import UsageError, require
from .seam import assistant
from .suites.minigrid import make_minigrid
from .suites.mujoco import prepare_opengl
from .suites.vizdoom import make_doom
from .surroundings import Surroundings


class Suite(NamedTuple):
    mark: str  # the classes that its tasks descend from, or their namespace
    prefix: str | tuple[str, ...] = ""  # what their ids begin with, where that tells which packages to import
    packages: tuple[str, ...] = ()  # importing these registers its tasks
    make: Any = None  # builds one environment, where gym.make alone will not do


SUITES = {
    "mujoco": Suite("MujocoEnv"),
    "box2d": Suite("LunarLander BipedalWalker"),  # not CarRacing, which shows pixels
    "vizdoom": Suite("VizdoomEnv", "Vizdoom", ("vizdoom.gymnasium_wrapper",), make_doom),
    "dm_control": Suite("dm_control", "dm_control/", ("dm_control", "shimmy")),  # Shimmy alone registers nothing
    "popgym": Suite("", "popgym-", ("popgym",)),
    "robotics": Suite("", ("AdroitHand", "AntMaze", "FrankaKitchen", "PointMaze"), ("gymnasium_robotics",)),
    "atari": Suite("AtariEnv", packages=("ale_py",)),
    "minigrid": Suite("MiniGridEnv", packages=("minigrid",), make=make_minigrid),
}


def find_task(gym_id: str) -> tuple[EnvSpec, str]:
    """An id's registration, and the suite that this shows it to be from."""
    module, _, name = gym_id.rpartition(":")
    require(not re.search(r"^\.|/|\.py$", module), f"--gym-id {gym_id} names a file: write it as my_module:{name}")
    try:
        with assistant().finding(gym_id):
            prepare_opengl(gym_id)
            search_here_first(module)
            spec, creator = Surroundings(choices_of(gym_id), is_environment=False).call(import_task, module, name)
    except gym.error.UnregisteredEnv:
        fix = "write my_module:MyEnv-v0; rightnet's own tasks need its envs/ folder"
        raise UsageError(f"--gym-id {gym_id} is not registered: {fix}") from None
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        raise UsageError(f"--gym-id {gym_id} cannot be loaded: {error}; install what it needs") from None
    return spec, suite_of(spec, creator)


def choices_of(gym_id: str) -> dict[str, Any]:
    """For the task's `Surroundings`."""
    return assistant().choices_of_tasks.setdefault(gym_id.partition(":")[0], {})


def search_here_first(module: str) -> None:
    """A module of the user's may lie in the working directory."""
    if module and module.partition(".")[0] not in sys.modules:
        sys.path[:] = [os.getcwd(), *(folder for folder in sys.path if folder != os.getcwd())]


def users_class(flag: str, name: str, choices: str) -> Any:
    """What my_module:MyClass names."""
    require(bool(re.fullmatch(r"\w[\w.-]*(?<!\.py):\w+", name)), f"{flag} {name} is unknown: {choices}")
    module, _, kind = name.partition(":")
    search_here_first(module)
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        fix = "run from the folder that holds it, and install what it needs"
        raise UsageError(f"{flag} {name} cannot be loaded ({error}): {fix}") from None
    require(hasattr(found, kind), f"{flag} {name}: {found.__file__} has no {kind}: mend that name, or your file's")
    return getattr(found, kind)


def import_task(module: str, name: str) -> tuple[EnvSpec, Any]:
    if module:
        importlib.import_module(module)
    spec = assistant().find_batched(name) or find_registration(name)
    return spec, load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point


def find_registration(name: str) -> EnvSpec:
    for suite in SUITES.values():
        if name in gym.registry or not name.startswith(suite.prefix):
            continue
        for package in suite.packages:
            try:
                importlib.import_module(package)
            except ModuleNotFoundError:
                if suite.prefix:  # without one, the package was only a guess
                    raise
    if name not in gym.registry:
        raise gym.error.UnregisteredEnv(name)
    return gym.registry[name]


def suite_of(spec: EnvSpec, creator: Any) -> str:
    if spec.entry_point is None:  # it has only a vector entry point
        return "batched"
    marks = {spec.namespace, *(ancestor.__name__ for ancestor in getattr(creator, "__mro__", ()))}
    suite = next((name for name in SUITES if marks & set(SUITES[name].mark.split())), "other")
    is_variant = spec.kwargs.get("mode") or spec.kwargs.get("difficulty") or spec.kwargs.get("obs_type") == "ram"
    if suite == "atari" and (is_variant or creator.__module__ != "ale_py.env"):  # ALE's batch cannot play those
        return "other"
    return suite
