"""Seeds what Gymnasium leaves to chance: a task's spaces, and all that its constructor draws."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import numpy as np


def seed_of_task(args: Any) -> int:
    return args.seed if args.task_seed is None else args.task_seed


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def seeded_constructor(later_seed: int) -> Iterator[None]:
    """A generator that is made without a seed gets one from NumPy's global generator. So the problem can be had again.

    Once the task is built, such generators follow `later_seed`, so that its episodes still differ with --seed.
    """
    plain_rng, plain_np_random = np.random.default_rng, gym.utils.seeding.np_random
    made: dict[int, np.random.Generator] = {}

    def default_rng(seed: Any = None) -> np.random.Generator:
        if seed is not None:
            return plain_rng(seed)
        return np_random()[0]

    def np_random(seed: int | None = None) -> tuple[np.random.Generator, int]:
        if seed is not None:
            return plain_np_random(seed)
        seed = int(np.random.randint(2**31 - 1))
        made[seed] = plain_rng(seed)
        return made[seed], seed

    with patch.object(np.random, "default_rng", default_rng), patch.object(gym.utils.seeding, "np_random", np_random):
        yield
    for seed, generator in made.items():
        generator.bit_generator.state = plain_rng([later_seed, seed]).bit_generator.state


def spaces_of(env: Any) -> list[gym.Space]:
    """Those of an environment and of each of its wrappers, from the inside out."""
    inner = spaces_of(env.env) if isinstance(env, gym.Wrapper) else []
    held = [*inner, env.observation_space, env.action_space, *vars(type(env)).values(), *vars(env).values()]
    return list({id(x): x for x in held if isinstance(x, gym.Space)}.values())


def seed_spaces(env: gym.Env, seed: int) -> None:
    """A task may draw its states from its spaces."""
    seeds = np.random.default_rng([seed, 1])
    for space in spaces_of(env):
        space.seed(int(seeds.integers(2**31)))
