"""What a2c.py asks of its settings."""

from __future__ import annotations

from rightnet.a2c import Args

from ..errors import require
from ..seam import assistant
from ..settings import check_ranges

SCRIPTS = ("a2c",)


def check_args(args: Args) -> None:
    check_ranges(args)
    assistant().check_settings(args)
    require(
        args.total_timesteps >= args.batch_size,
        f"--total-timesteps {args.total_timesteps} is less than one rollout: give at least {args.batch_size} "
        "(--num-envs × --num-steps)",
    )
    require(args.batch_size > 1 or not args.norm_adv, "--norm-adv has a single advantage to normalise: drop it")
    require(args.rmsprop_eps > 0, f"--rmsprop-eps {args.rmsprop_eps} would divide by zero: give a small number")
