"""Lets a run trade memory for speed, once it is known that there is room."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from rightnet.fast import heap
from rightnet.stored.protocols import Json

from .limits import PROC, host_limits, read_size

GROWTH = 3  # times its first peak, which a run that keeps its large blocks has stayed well under


def keep_freed_memory(run: Any, closing: ExitStack) -> None:
    """PPO also keeps its large blocks after its first update. A replay's should be taken no sooner than it fills."""
    closing.enter_context(heap.keeping_freed_memory())
    first = run.meters.updates + 1

    def decide(row: Json) -> None:
        if run.meters.updates == first and has_room(1e9 * row.get("metrics/peak_rss_GB", 0)):
            heap.keep_large_blocks()

    if hasattr(run.args, "num_minibatches"):
        run.listeners.append(decide)


def has_room(peak: float) -> bool:
    """What other processes have taken counts too, as the runs of a sweep would otherwise all grow."""
    available = read_size(PROC / "meminfo", "MemAvailable")
    return GROWTH * peak <= min([available, *(limit.size for limit in host_limits())])
