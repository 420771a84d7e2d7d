"""Chooses the fast kernel of a recurrent or a transformer core."""

from __future__ import annotations

from typing import Any

from .companions import import_companion
from .devices import pick_device


def pick_kernel(module: str, args: Any, *plain: Any) -> tuple[Any, str]:
    """The CPU kernel in this module of fast/, if it agrees with the core's own code, or None; and a name for that."""
    fast = (
        import_companion(f"fast.{'fused' if module == 'trxl_numba' else 'kernels'}.{module}")
        if pick_device(args).type == "cpu"
        else None
    )
    kernel = fast and fast.pick(*plain)
    return kernel, "numba" if kernel else "torch"
