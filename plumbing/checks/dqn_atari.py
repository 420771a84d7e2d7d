"""What dqn_atari.py asks of its settings."""

from __future__ import annotations

from rightnet.dqn_atari import Args

from ..errors import require
from ..seam import assistant
from ..settings import check_ranges

SCRIPTS = ("dqn_atari",)


def check_args(args: Args) -> None:
    check_ranges(args)
    assistant().check_settings(args)
    for flag, value, least in (("total-timesteps", args.total_timesteps, 1), ("buffer-size", args.buffer_size, 3)):
        least *= args.num_envs
        require(value >= least, f"--{flag} {value} is too small for --num-envs {args.num_envs}: give at least {least}")
