"""What sac_core.py asks of its settings."""

from __future__ import annotations

import sys

from rightnet.sac_core import Args

from ..core_faults import check_named_core
from ..errors import require
from ..seam import assistant
from ..settings import check_ranges

SCRIPTS = ("sac_core",)


def check_args(args: Args) -> None:
    check_ranges(args)
    assistant().check_settings(args)
    require(
        args.total_timesteps >= args.num_envs, f"--total-timesteps is less than --num-envs {args.num_envs}: give more"
    )
    least = 2 * args.batch_length * args.num_envs
    require(
        args.buffer_size >= least, f"--buffer-size {args.buffer_size} holds too few stretches: give {least} or more"
    )
    most = (args.batch_length - 2) // 2
    require(args.batch_length > 1, "--batch-length 1 has no room for what follows a step: give more")
    require(args.burn_in <= most, f"--burn-in {args.burn_in} takes half of --batch-length: give at most {most}")
    require(args.alpha > 0, f"--alpha {args.alpha} has no logarithm: give a small positive number")
    require(args.rescale_actions, "--no-rescale-actions would keep the policy within [-1, 1]: drop the flag")
    waits = {"learning-starts": args.learning_starts, "batch-length": args.batch_length * args.num_envs}
    for flag, steps in waits.items():
        if steps >= args.total_timesteps:
            print(f"warning: this run will make no update, as --{flag} waits for {steps} steps", file=sys.stderr)
    check_named_core(args)
