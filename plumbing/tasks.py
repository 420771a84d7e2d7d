"""Builds a task's raw environments."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from .companions import import_companion
from .errors import UsageError, require
from .lesson import Args
from .registry import SUITES, find_task, missing_package
from .suites.atari import make_atari
from .suites.mujoco import quieten_mujoco


def make_vector_env(args: Args, render_mode: str | None = None) -> Any:
    """The raw environments. They never reset by themselves: Envs.step does that."""
    spec, suite = find_task(args.gym_id)
    if suite == "mujoco":
        quieten_mujoco()
    kwargs: Any = None
    with suppress(ValueError):
        kwargs = json.loads(args.env_kwargs)
    require(isinstance(kwargs, dict), f"""--env-kwargs {args.env_kwargs} is no JSON object: write '{{"length": 8}}'""")
    try:
        if suite == "atari":
            return make_atari(args, spec.kwargs, kwargs)
        kwargs |= {"render_mode": render_mode} if render_mode else {}
        makers = [lambda: make_env(args, spec, suite, kwargs)] * args.num_envs
        vector: Any = gym.vector.SyncVectorEnv(makers, copy=False, autoreset_mode=gym.vector.AutoresetMode.DISABLED)
        vector._add_info = lambda *_: {}  # nothing reads the infos, and batching them fails if they vary in shape
        simulators = import_companion("fast.simulators") if args.env_backend == "auto" else None
        return (simulators and simulators.accelerate(vector)) or vector
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        raise missing_package(args.gym_id, error) from None
    except (TypeError, ValueError, gym.error.Error) as error:
        if not json.loads(args.env_kwargs).keys() & re.findall(r"\w+", str(error.__context__ or error)):
            raise  # a fault in the environment, which keeps its traceback
        raise UsageError(f"--env-kwargs {args.env_kwargs} does not suit {args.gym_id}: {error}") from None


def make_env(args: Args, spec: EnvSpec, suite: str, kwargs: dict[str, Any]) -> gym.Env:
    if suite in SUITES and (make := SUITES[suite].make):
        return make(args, spec, kwargs)
    return gym.make(spec, max_episode_steps=args.max_episode_steps, **kwargs)
