"""What cql.py asks of its settings."""

from __future__ import annotations

from pathlib import Path

from rightnet.cql import Args

from ..errors import require
from ..files import load_checkpoint
from ..seam import assistant
from ..settings import check_ranges

SCRIPTS = ("cql",)


def check_args(args: Args) -> None:
    check_ranges(args)
    assistant().check_settings(args)
    require(bool(args.dataset_id), "there is no data to learn from: give --dataset-id; scripts/collect.py makes one")
    require(args.alpha > 0, f"--alpha {args.alpha} has no logarithm: give a small positive number")
    require(not args.norm_reward, "--norm-reward follows running episodes, and a dataset has none: drop the flag")
    if args.resume and load_checkpoint(Path(args.resume))["args"]["total_timesteps"] <= args.bc_iters:
        require(
            args.total_timesteps <= args.bc_iters,
            f"the run in {args.resume} only cloned, so it has no critics to go past --bc-iters {args.bc_iters} with: "
            "give at most that many --total-timesteps, or start a new run",
        )
