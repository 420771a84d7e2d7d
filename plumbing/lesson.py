"""The smallest lesson: it plays at random. It shows what the plumbing needs of a lesson, and lets it run on its own.

This file is never copied. In a script, the names that the plumbing imports from here are the script's own.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .settings import CommonArgs, Count, Fraction, check_ranges

Tensors = dict[str, Tensor]
ALIASES = {"env-id": "gym-id"}


@dataclass
class Args(CommonArgs):
    """Play at random."""

    total_timesteps: Count = 1000
    num_envs: Count = 2
    gamma: Fraction = 0.99
    log_interval: Count = 100
    save_interval: Count = 50

    def defaults(self, suite: str) -> Args:
        return Args()


def train(args: Args) -> dict[str, Any]:
    from .envs import set_up  # these import this module
    from .progress import Progress
    from .run import Run

    check_ranges(args)
    envs = set_up(args)
    envs.vector.action_space.seed(args.seed)
    with Run(args, envs, nn.Module()) as run:
        for _ in Progress(run, args.num_envs):
            envs.step(torch.as_tensor(envs.vector.action_space.sample()))
    return run.summary
