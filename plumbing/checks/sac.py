"""What sac.py asks of its settings."""

from __future__ import annotations

import sys

from rightnet.sac import Args

from ..errors import require
from ..seam import assistant
from ..settings import check_ranges

SCRIPTS = ("sac",)


def check_args(args: Args) -> None:
    check_ranges(args)
    assistant().check_settings(args)
    for flag, value in (("total-timesteps", args.total_timesteps), ("buffer-size", args.buffer_size)):
        require(value >= args.num_envs, f"--{flag} {value} is less than --num-envs {args.num_envs}: give more")
    require(args.alpha > 0, f"--alpha {args.alpha} has no logarithm: give a small positive number")
    if args.learning_starts >= args.total_timesteps:
        print(f"warning: nothing is learned before --learning-starts {args.learning_starts}: lower it", file=sys.stderr)
