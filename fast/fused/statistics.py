"""Stands in for the plumbing's `normalise` or `scale_rewards`, once a run is long enough to repay loading Numba."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from rightnet.fast.stand_ins import Function, StandIn
from rightnet.fast.trust import CHECKED_CALLS, Results, Trust

PLAIN_CALLS = 64


class FusedStatistics(StandIn):
    """`name` is the function's in statistics_numba.py. That returns None for inputs that it does not take."""

    def __init__(self, plain: Function, name: str) -> None:
        super().__init__(plain, plain, Trust("the fused statistics"))
        self.name = name
        self.calls = -PLAIN_CALLS

    def __call__(self, stats: Any, *inputs: Any) -> Any:
        if not self.trust.holds or type(stats).__name__ not in ("RunningStats", "RobustStats"):
            return self.plain(stats, *inputs)
        if self.name == "normalise" and (not all(inputs[1:3]) or inputs[0].ndim > 2):  # it only looks, or has an image
            return self.plain(stats, *inputs)
        self.calls += 1
        if self.calls in CHECKED_CALLS:
            self.trust.examine_aside(
                [], lambda: results(self.plain, stats, *inputs), lambda: results(self.load_and_run, stats, *inputs)
            )
        result = self.equal(stats, *inputs) if self.trust.holds else None
        return self.plain(stats, *inputs) if result is None else result

    def load_and_run(self, *inputs: Any) -> Any:
        from . import statistics_numba

        self.equal = getattr(statistics_numba, self.name)
        result = self.equal(*inputs)
        if result is None:  # nothing has been compared, so the kernel waits for its next check
            self.equal = lambda *_: None
            return self.plain(*inputs)
        return result


def results(function: Callable[..., Any], *inputs: Any) -> Results:
    stats, *others = deepcopy(inputs)
    outputs = [function(stats, *others), stats.mean, stats.var, stats.count, *others]
    return [("a result", torch.from_numpy(np.array(x, float))) for x in outputs]
