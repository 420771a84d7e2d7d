"""What impala.py asks of its settings."""

from __future__ import annotations

from rightnet.impala import Args, check_actors

from ..errors import require
from ..seam import assistant
from ..settings import check_ranges

SCRIPTS = ("impala",)


def check_args(args: Args) -> None:
    check_ranges(args)
    assistant().check_settings(args)
    require(
        args.total_timesteps >= args.batch_size,
        f"--total-timesteps {args.total_timesteps} is less than one update: give at least {args.batch_size} "
        "(--num-rollouts × --num-envs × --num-steps)",
    )
    require(args.c_clip <= args.rho_clip, f"--c-clip {args.c_clip} is above --rho-clip {args.rho_clip}: lower it")
    check_actors(args)
