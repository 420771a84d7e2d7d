"""What apex_dqn.py asks of its settings."""

from __future__ import annotations

from rightnet.apex_dqn import Args, check_actors

from ..errors import require
from ..seam import assistant
from ..settings import check_ranges

SCRIPTS = ("apex_dqn",)


def check_args(args: Args) -> None:
    check_ranges(args)
    assistant().check_settings(args)
    rollout = args.num_envs * args.num_steps
    for flag, value, least, reason in (
        ("total-timesteps", args.total_timesteps, rollout, "one rollout"),
        ("buffer-size", args.buffer_size, 5 * rollout, "five rollouts"),
        ("num-steps", args.num_steps, args.frame_stack, "--frame-stack"),
    ):
        require(value >= least, f"--{flag} {value} is less than {reason}: give at least {least}")
    check_actors(args)
