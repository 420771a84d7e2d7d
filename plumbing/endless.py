"""Keeps CQL from waiting for ever for the episodes that it is scored by."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import torch

from rightnet.cql import Args, Envs

from .errors import UsageError
from .registry import find_task

SCRIPTS = ("cql",)

LONGEST_EPISODE = 30_000  # the steps to wait for the end of an episode that has no time limit


def has_time_limit(args: Args) -> bool:
    return bool(args.max_episode_steps or find_task(args.gym_id)[0].max_episode_steps)


def check_episodes_end(args: Args) -> None:
    """Before anything is learned, see that a task without a time limit ends an episode of random play."""
    if has_time_limit(args) or args.resume:
        return
    envs = Envs(replace(args, num_envs=1), torch.device("cpu"))
    with closing(envs.vector) as vector:
        vector.reset(seed=0)
        vector.action_space.seed(0)
        for _ in range(LONGEST_EPISODE):
            _, _, terminated, truncated, _ = vector.step(vector.action_space.sample())
            if terminated[0] or truncated[0]:
                return
    raise UsageError(
        f"--gym-id {args.gym_id} has no time limit, and an episode of random play had not ended after "
        f"{LONGEST_EPISODE:,} steps, so the agent could not be scored: give --max-episode-steps"
    )


def steps_of_a_score(args: Args) -> Iterator[int]:
    """Counts the steps of a scoring. Without a time limit they run out, as a good policy may avoid every end."""
    yield from itertools.count() if has_time_limit(args) else range(LONGEST_EPISODE)
    problem = f"an episode had not ended after {LONGEST_EPISODE:,} steps, so there is no score this time"
    print(f"warning: {problem}: start a run with --max-episode-steps", file=sys.stderr)
