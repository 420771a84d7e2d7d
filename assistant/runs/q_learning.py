"""Settings of DQN and Ape-X with which nothing can be learned."""

from __future__ import annotations

import sys
from typing import Any

from rightnet.stored.protocols import Refusal


def check_q_learning(refusal: Refusal, args: Any) -> None:
    low, high = getattr(args, "support", (0, 1))
    if low >= high:
        raise refusal(f"--v-min {low} is not below --v-max {high}: widen the range")
    if args.adam_eps == 0:
        raise refusal(f"--adam-eps {args.adam_eps} would divide by zero: give a small positive number")
    if args.learning_starts >= args.total_timesteps:
        print(f"warning: nothing is learned before --learning-starts {args.learning_starts}: lower it", file=sys.stderr)
