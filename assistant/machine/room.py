"""Lets a run trade memory for speed, once it is known that there is room."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from rightnet.fast import heap
from rightnet.stored.protocols import Json

from .limits import PROC, host_limits, read_size

ROOM = 3  # times a run's first peak
MOST_GROWTH = 2  # likewise


def keep_freed_memory(run: Any, closing: ExitStack) -> None:
    """PPO also keeps its large blocks after its first update. A replay's should be taken no sooner than it fills."""
    closing.enter_context(heap.keeping_freed_memory())
    peaks: list[float] = []

    def decide(row: Json) -> None:
        peaks[1:] = [1e9 * row.get("metrics/peak_rss_GB", 0)]  # the first, and the latest
        if len(peaks) == 1 and has_room(peaks[0]):
            heap.keep_large_blocks()
        elif peaks[-1] > MOST_GROWTH * peaks[0]:
            heap.stop_growing()

    if hasattr(run.args, "num_minibatches"):
        run.listeners.append(decide)


def has_room(peak: float) -> bool:
    """What other processes have taken counts too, as the runs of a sweep would otherwise all grow."""
    available = read_size(PROC / "meminfo", "MemAvailable")
    return ROOM * peak <= min([available, *(limit.size for limit in host_limits())])
