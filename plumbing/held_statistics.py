"""Keeps the scale of MAML's observations the same before and after it adapts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from .observations import Observer
from .statistics import RobustStats, RunningStats

SCRIPTS = ("maml",)


class HeldStats(RobustStats):
    """Scales as `live` does now, and passes new observations on to it."""

    def __init__(self, live: RunningStats) -> None:
        vars(self).update(vars(live))
        self.live = live

    def update(self, batch: np.ndarray) -> None:
        self.live.update(batch)


@contextmanager
def held_statistics(observer: Observer) -> Iterator[None]:
    """What is observed in this block changes the scale only after it."""
    live = observer.stats, observer.last_stats
    observer.stats, observer.last_stats = map(HeldStats, live)
    try:
        yield
    finally:
        observer.stats, observer.last_stats = live
