"""What maml.py asks of its settings."""

from __future__ import annotations

from rightnet.maml import Args, steps_per_update

from ..errors import require
from ..seam import assistant
from ..settings import check_ranges

SCRIPTS = ("maml",)


def check_args(args: Args) -> None:
    check_ranges(args)
    assistant().check_settings(args)
    for flag, given in (("norm-reward", args.norm_reward), ("clip-rewards", args.clip_rewards)):
        require(not given, f"--{flag} would hide the returns that adaptation is judged by: drop the flag")
    require(
        args.total_timesteps >= steps_per_update(args),
        f"--total-timesteps {args.total_timesteps} is less than one update: give at least {steps_per_update(args)} "
        "(--num-tasks × --num-envs × the time limit × one more than --inner-steps)",
    )
