"""What dqn_atari.py asks of its settings."""

from __future__ import annotations

import sys

from dqn_atari import Args

from ..errors import require
from ..settings import check_ranges

SCRIPTS = ("dqn_atari",)


def check_args(args: Args) -> None:
    check_ranges(args)
    for flag, value, least in (("total-timesteps", args.total_timesteps, 1), ("buffer-size", args.buffer_size, 3)):
        least *= args.num_envs
        require(value >= least, f"--{flag} {value} is too small for --num-envs {args.num_envs}: give at least {least}")
    require(args.v_min < args.v_max, f"--v-min {args.v_min} is not below --v-max {args.v_max}: widen the range")
    require(args.adam_eps > 0, f"--adam-eps {args.adam_eps} would divide by zero: give a small positive number")
    if args.learning_starts >= args.total_timesteps:
        print(f"warning: nothing is learned before --learning-starts {args.learning_starts}: lower it", file=sys.stderr)
