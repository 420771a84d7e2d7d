"""Settings of DQN and Ape-X with which nothing can be learned."""

from __future__ import annotations

import sys
from typing import Any

from rightnet.stored.protocols import Refusal


def check_q_learning(refusal: Refusal, args: Any) -> None:
    if hasattr(args, "v_min") and args.v_min >= args.v_max:
        raise refusal(f"--v-min {args.v_min} is not below --v-max {args.v_max}: widen the range")
    if args.adam_eps == 0:
        raise refusal(f"--adam-eps {args.adam_eps} would divide by zero: give a small positive number")
    if args.learning_starts >= args.total_timesteps:
        print(f"warning: nothing is learned before --learning-starts {args.learning_starts}: lower it", file=sys.stderr)
