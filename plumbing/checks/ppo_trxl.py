"""What the transformer asks of its settings."""

from __future__ import annotations

import math

from rightnet.ppo_trxl import Args

from ..errors import require

SCRIPTS = ("ppo_trxl",)


def check_heads(args: Args) -> None:
    require(
        args.hidden_dim % args.trxl_num_heads == 0,
        f"--trxl-num-heads {args.trxl_num_heads} does not divide --trxl-dim {args.hidden_dim}: "
        f"choose a divisor such as {math.gcd(args.hidden_dim, args.trxl_num_heads)}",
    )
