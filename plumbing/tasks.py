"""Builds a task's raw environments."""

from __future__ import annotations

import json
import random
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from .companions import diagnose, import_companion
from .lesson import Args
from .registry import SUITES, find_task
from .suites.atari import is_stock_game, make_atari
from .suites.mujoco import quieten_mujoco


class Task(gym.Wrapper):
    """One environment of a batch. It keeps its latest `info`, as batching those fails if they vary in shape."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.obs, self.info = self.env.reset(seed=seed, options=options or None)
        return self.obs, self.info

    def step(self, action: Any) -> Any:
        self.obs, reward, terminated, truncated, self.info = self.env.step(action)
        return self.obs, np.asarray(reward).item(), terminated, truncated, self.info

    def legal(self) -> Any:  # the mask for the next action, or None
        for source in (self.info, self.obs):
            if isinstance(source, dict) and "action_mask" in source:
                return source["action_mask"]
        masks = self.get_wrapper_attr("action_masks") if self.has_wrapper_attr("action_masks") else None
        return masks() if callable(masks) else masks


def make_vector_env(args: Args, render_mode: str | None = None) -> Any:
    """The raw environments. They never reset by themselves: Envs.step does that."""
    random.seed(args.seed)  # a constructor may draw from the global generators
    np.random.seed(args.seed % 2**32)
    spec, suite = find_task(args.gym_id)
    quieten_mujoco()
    try:
        if suite == "atari" and is_stock_game(spec):
            return make_atari(args, spec.kwargs, json.loads(args.env_kwargs))
        drawing = {"render_mode": render_mode} if render_mode else {}
        make = diagnose("make_in_workers", args, make_env) or make_env
        makers = [lambda: Task(make(args, spec, suite, json.loads(args.env_kwargs) | drawing))] * args.num_envs
        vector: Any = gym.vector.SyncVectorEnv(makers, copy=False, autoreset_mode=gym.vector.AutoresetMode.DISABLED)
    except Exception as error:
        diagnose("explain_construction", args, error)
        raise
    vector._add_info = lambda *_: {}
    simulators = import_companion("fast.simulators.batches") if args.env_backend == "auto" else None
    return (simulators and simulators.accelerate(vector)) or vector


def make_env(args: Args, spec: EnvSpec, suite: str, kwargs: dict[str, Any]) -> gym.Env:
    if suite in SUITES and (make := SUITES[suite].make):
        return make(args, spec, kwargs)
    return gym.make(spec, max_episode_steps=args.max_episode_steps, **kwargs)
