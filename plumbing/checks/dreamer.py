"""What dreamer.py asks of its settings."""

from __future__ import annotations

import sys

from rightnet.dreamer import Args

from ..errors import require
from ..seam import assistant
from ..settings import check_ranges

SCRIPTS = ("dreamer",)


def check_args(args: Args) -> None:
    check_ranges(args)
    assistant().check_settings(args)
    for flag, value, least, what in (
        ("total-timesteps", args.total_timesteps, args.action_repeat, "--action-repeat"),
        ("buffer-size", args.buffer_size, args.batch_length, "--batch-length"),
    ):
        least *= args.num_envs
        require(value >= least, f"--{flag} {value} is less than --num-envs × {what}: give at least {least}")
    require(not args.norm_images, "--norm-images hides the pixels that the model learns to draw: drop the flag")
    if args.learning_starts >= args.total_timesteps:
        print(f"warning: nothing is learned before --learning-starts {args.learning_starts}: lower it", file=sys.stderr)
