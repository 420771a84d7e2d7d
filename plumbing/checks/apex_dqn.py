"""What apex_dqn.py asks of its settings."""

from __future__ import annotations

import sys

from apex_dqn import Args, check_actors

from ..errors import require
from ..settings import check_ranges

SCRIPTS = ("apex_dqn",)


def check_args(args: Args) -> None:
    check_ranges(args)
    rollout = args.num_envs * args.num_steps
    for flag, value, least, reason in (
        ("total-timesteps", args.total_timesteps, rollout, "one rollout"),
        ("buffer-size", args.buffer_size, 5 * rollout, "five rollouts"),
        ("num-steps", args.num_steps, args.frame_stack, "--frame-stack"),
    ):
        require(value >= least, f"--{flag} {value} is less than {reason}: give at least {least}")
    require(args.adam_eps > 0, f"--adam-eps {args.adam_eps} would divide by zero: give a small positive number")
    check_actors(args)
    if args.learning_starts >= args.total_timesteps:
        print(f"warning: nothing is learned before --learning-starts {args.learning_starts}: lower it", file=sys.stderr)
