"""What the PPO scripts with memory ask of their settings."""

from __future__ import annotations

import math

from ppo_lstm import Args, check_batch

from ..errors import require
from ..settings import check_ranges

SCRIPTS = ("ppo_lstm", "ppo_mamba", "ppo_trxl")


def check_args(args: Args) -> None:
    check_ranges(args)
    require(
        args.num_envs % args.num_minibatches == 0,
        f"--num-minibatches {args.num_minibatches} does not divide --num-envs {args.num_envs}: a minibatch holds whole "
        f"sequences, so choose a divisor such as {math.gcd(args.num_envs, args.num_minibatches)}",
    )
    check_batch(args)
