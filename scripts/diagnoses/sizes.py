"""Refuses sizes that cannot fit in memory."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..protocols import Refusal, ScriptArgs


def check_size(refusal: Refusal, args: ScriptArgs) -> None:
    pass


def check_replay_size(refusal: Refusal, args: Any, frame_bytes: int) -> None:
    limits = [math.inf]
    with suppress(AttributeError, ValueError):  # Windows has no sysconf, but refuses too large an array by itself
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for container_limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(container_limit).read_text()))
    slot_bytes, room = frame_bytes + 128, min(limits) - 1e9  # with links and priorities, and 1 GB for all the rest
    if args.buffer_size * slot_bytes > room:
        raise refusal(
            f"--buffer-size {args.buffer_size} needs {args.buffer_size * slot_bytes / 1e9 + 1:.1f} GB, and this "
            f"machine has {min(limits) / 1e9:.1f} GB: give at most {max(0, int(room // slot_bytes))}"
        )
