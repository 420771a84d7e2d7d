"""What Mamba's core asks of its settings."""

from __future__ import annotations

from ppo_mamba import Args

from ..errors import require

SCRIPTS = ("ppo_mamba",)


def relative_rate(args: Args) -> float:
    require(args.learning_rate > 0 or not args.mamba_lr, f"--mamba-lr {args.mamba_lr} needs --learning-rate above 0")
    return 1.0 if args.mamba_lr is None else args.mamba_lr / (args.learning_rate or 1)
