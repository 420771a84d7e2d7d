"""What ppo_core.py asks of its settings."""

from __future__ import annotations

import math

from rightnet.ppo_core import Args, check_batch

from ..core_faults import check_named_core
from ..errors import require
from ..seam import assistant
from ..settings import check_ranges

SCRIPTS = ("ppo_core",)


def check_args(args: Args) -> None:
    check_ranges(args)
    assistant().check_settings(args)
    count = args.num_minibatches
    envs = args.num_envs
    fix = f"a minibatch holds whole sequences, so choose a divisor such as {math.gcd(envs, count)}"
    require(envs % count == 0, f"--num-minibatches {count} does not divide --num-envs {envs}: {fix}")
    check_batch(args)
    check_named_core(args)
