"""Where a run computes."""

from __future__ import annotations

import os
from typing import Any

import torch

from .errors import require


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pick_device(args: Any) -> torch.device:
    present = []
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{n}" for n in range(torch.cuda.device_count()))]
    present.append("cpu")
    if torch.backends.mps.is_available():
        present.append("mps")
    chosen = args.device
    if not args.cuda or chosen == "auto:cpu":
        chosen = "cpu"
    elif chosen == "auto":
        chosen = present[0]
    require(chosen in present, f"--device {args.device} is not available here: use {' or '.join(present)}")
    return torch.device(chosen)


def in_bfloat16(wanted: bool = True) -> torch.autocast:
    """A `with` block in which the CPU multiplies in bfloat16, if it has instructions for that."""
    is_fast = torch.cpu._is_avx512_bf16_supported()
    return torch.autocast("cpu", torch.bfloat16, enabled=wanted and is_fast, cache_enabled=False)
