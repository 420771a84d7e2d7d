"""Where a run computes."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .errors import require


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min([cores, *cpu_quotas()]))


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """In cores, those of the process's control group, such as a container, and of the groups above it."""
    groups = [Path()]
    with suppress(OSError):
        for name in re.findall(r"^\d+:(?:|.*\bcpu\b.*?):/(.*)", (root / "proc/self/cgroup").read_text(), re.MULTILINE):
            groups += [Path(name), *Path(name).parents]
    for group in groups:
        version_2 = [group / "cpu.max"]
        version_1 = ["cpu" / group / "cpu.cfs_quota_us", "cpu" / group / "cpu.cfs_period_us"]
        for files in (version_2, version_1):
            with suppress(OSError, ValueError):  # without a quota, it reads "max" or -1
                quota, period = " ".join((root / "sys/fs/cgroup" / file).read_text() for file in files).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)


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
