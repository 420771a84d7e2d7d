"""Builds a task's raw environments."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from .lesson import Args
from .registry import SUITES, choices_of, find_task
from .seam import assistant, faster
from .suites.atari import is_stock_game, make_atari
from .surroundings import Surroundings, in_one_call
from .task_seeds import seed_globals, seed_of_task, seed_spaces, seeded_constructor


class Task(gym.Wrapper):
    """One environment of a batch. It keeps its latest `info`, as batching those fails if they vary in shape."""

    def __init__(self, env: gym.Env, surroundings: Surroundings | None = None) -> None:
        super().__init__(env)
        self.surroundings = surroundings or Surroundings({})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            seed_spaces(self.env, seed)
        self.obs, self.info = self.surroundings.call(self.env.reset, seed=seed, options=options or None)
        return self.obs, self.info

    def step(self, action: Any) -> Any:
        result = self.env.step(action) if Surroundings.is_inside else self.surroundings.call(self.env.step, action)
        self.obs, reward, terminated, truncated, self.info = result
        if type(reward) not in (float, int):
            reward = np.asarray(reward).item()
        return self.obs, reward, terminated, truncated, self.info

    def render(self) -> Any:
        return self.surroundings.call(self.env.render)

    def close(self) -> None:
        self.surroundings.call(self.env.close)

    def get_wrapper_attr(self, name: str) -> Any:
        value = super().get_wrapper_attr(name)
        has_chosen = self.surroundings.shared or self.surroundings.own
        return partial(self.surroundings.call, value) if has_chosen and callable(value) else value

    def legal(self) -> Any:
        """The mask for the next action, or None."""
        for source in (self.info, self.obs):
            if isinstance(source, dict) and "action_mask" in source:
                return source["action_mask"]
        if not self.has_wrapper_attr("action_masks"):
            return None
        masks = self.get_wrapper_attr("action_masks")
        return masks() if callable(masks) else masks


def make_vector_env(args: Args, render_mode: str | None = None) -> Any:
    """The raw environments. They never reset by themselves: Envs.step does that."""
    seed_globals(seed_of_task(args))  # a constructor may draw from them
    spec, suite = find_task(args.gym_id)
    with assistant().building(args):
        if suite == "batched":
            return assistant().make_batched(args, spec, render_mode)
        if suite == "atari" and is_stock_game(spec):
            return make_atari(args, spec.kwargs, json.loads(args.env_kwargs))
        return faster(make_batch, args)(args, spec, suite, render_mode)


def make_batch(args: Args, spec: EnvSpec, suite: str, render_mode: str | None) -> Any:
    make = faster(make_env, args)  # --env-workers runs it in other processes
    drawing = {"render_mode": render_mode} if render_mode else {}

    def make_task() -> Task:
        surroundings = Surroundings(choices_of(args.gym_id))
        env = surroundings.call(make, args, spec, suite, json.loads(args.env_kwargs) | drawing)
        return Task(env, surroundings)

    never = gym.vector.AutoresetMode.DISABLED
    vector: Any = gym.vector.SyncVectorEnv([make_task] * args.num_envs, copy=False, autoreset_mode=never)
    vector._add_info = lambda *_: {}  # each Task keeps its own
    vector.step = in_one_call(vector.step, [task.surroundings for task in vector.envs])
    return vector


def make_env(args: Args, spec: EnvSpec, suite: str, kwargs: dict[str, Any]) -> gym.Env:
    """One environment. Atari's own ids never come here: `make_atari` builds their whole batch, in C++."""
    if suite in SUITES and (make := SUITES[suite].make):
        return make(args, spec, kwargs)
    if args.max_episode_steps and "max_num_frames_per_episode" in spec.kwargs:
        kwargs = {"max_num_frames_per_episode": None} | kwargs  # an Atari game's own limit gives way
    with seeded_constructor(args.seed):
        return gym.make(spec, max_episode_steps=args.max_episode_steps, **kwargs)
