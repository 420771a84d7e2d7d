"""Chooses the fast kernels of a Mamba core."""

from __future__ import annotations

from typing import Any

from rightnet.ppo_mamba import Args, causal_conv

from .companions import import_companion
from .devices import pick_device
from .errors import UsageError, require

SCRIPTS = ("ppo_mamba",)


def pick_kernels(args: Args, scan: Any) -> tuple[Any, Any, str]:
    """The convolution, the scan and a name for them: those above, or fast/'s once it has checked them against those."""
    if not (scans := import_companion("fast.kernels.scans")):
        require(args.scan in ("auto", "torch"), f"--scan {args.scan} needs rightnet's fast/ folder: use --scan torch")
        return causal_conv, scan, "torch"
    return scans.pick_or_refuse(UsageError, args.scan, args.mamba_version, pick_device(args), causal_conv, scan)
