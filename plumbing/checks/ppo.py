"""What ppo.py asks of its settings."""

from __future__ import annotations

import math

from rightnet.ppo import Args, check_batch

from ..errors import require
from ..seam import assistant
from ..settings import check_ranges

SCRIPTS = ("ppo",)


def check_args(args: Args) -> None:
    check_ranges(args)
    assistant().check_settings(args)
    require(
        args.batch_size % args.num_minibatches == 0,
        f"--num-minibatches {args.num_minibatches} does not divide the rollout's {args.batch_size} steps (--num-envs × "
        f"--num-steps): choose a divisor such as {math.gcd(args.batch_size, args.num_minibatches)}",
    )
    check_batch(args)
