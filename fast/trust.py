"""Decides whether a faster path may stand in for the script's own code.

It may not if it would bypass an edited function, a layer that it does not know, or a hook. As a backstop, its results
must also equal the plain code's on the run's real data. All this is looked into at the first call, again at growing
intervals, and after any change to the network or the optimiser.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from . import ledger, tracing
from .changes import Watch

Results = list[tuple[str, Tensor]]  # each with a name for a message

CHECKED_CALLS = {16**power for power in range(8)}
TOLERANCE = 1e-3  # of a result's norm: far above rounding, and far below the effect of a stale input
# Rounding can tip a ReLU or a clip, a graph's backward pass is in TF32, and Adam magnifies a gradient's smallest parts.
TOLERANCES = {"the loss": 1e-2, "the gradient": 3e-2, "the step": 0.5}
IMITATED = (nn.Linear, nn.Sequential, nn.Identity, nn.Tanh, nn.ReLU, nn.LayerNorm, nn.RMSNorm, nn.LSTMCell, nn.GRUCell)


class Declined(Exception):
    """Its message is the cause."""


class Needless(Declined):
    """The plain code is as fast here, so there is nothing to say."""


class Trust:
    """Of one faster path. `name` is what a message calls it, and `label` what config.json does."""

    is_paused = False  # no trust is examined while a graph or a trace is recorded
    is_strict = False  # and each is whenever a trace that holds it is

    def __init__(self, name: str, label: str | None = None) -> None:
        self.name = name
        self.holds = True
        self.calls = Counter[object]()
        self.watch = Watch([])
        if label:
            ledger.offers[label].append(self)

    def decline(self, cause: str) -> None:
        self.holds = False
        with tracing.traced(wanted=False):  # or the note would count as the work of a function that is being traced
            ledger.decline(self.name, cause)

    def is_due(self, parts: list[Any], kind: object = None) -> bool:
        """Count a call of this kind, on these networks and optimisers. Returns whether it must be examined."""
        if Trust.is_paused:
            return False
        self.calls[kind] += 1
        return Trust.is_strict or self.calls[kind] in CHECKED_CALLS or self.watch.sees_change(parts)

    def objection_to(self, called: tracing.Called) -> str | None:
        """Why this function must not be bypassed, if it must not."""
        if called.layer:
            return None if issubclass(called.layer, IMITATED) else f"the network has a {called.layer.__name__}"
        return None if called.is_stock() else f"{called.name} is edited or your own"

    def objections(self, calls: tracing.Calls) -> list[tuple[tracing.Called, str]]:
        return [(called, cause) for called in calls if (cause := self.objection_to(called))]

    @contextmanager
    def examining(self, parts: list[Any], calls: tracing.Calls) -> Iterator[None]:
        """Any error in this block declines the path. `calls` are those that the plain code made."""
        try:
            with ledger.off_the_clock(), tracing.traced(wanted=False):
                yield
            self.watch = Watch(parts, calls)
        except Needless:
            self.holds = False
        except Declined as cause:
            self.decline(str(cause))
        except Exception as error:  # compilers and drivers raise all kinds
            causes = [cause for _, cause in self.objections(calls)]
            self.decline(causes[0] if causes else f"it failed its check ({ledger.describe(error)})")

    def examine(self, parts: list[Any], calls: tracing.Calls, theirs: Results, equal: Callable[[], Results]) -> None:
        """The plain code has made these calls, and given these results. `equal` does the same work."""
        with self.examining(parts, calls):
            refuse_hooks(parts)
            suspects = self.objections(calls)
            with tracing.traced(wanted=bool(suspects)) as our_calls:
                ours = equal()
            for called, cause in suspects:
                if our_calls.count(called.code) < called.count:
                    raise Declined(cause)
            compare_all(ours, theirs)

    def examine_aside(self, parts: list[Any], plain: Callable[[], Results], equal: Callable[[], Results]) -> None:
        """The same for work that leaves no trace in the run. Both sides draw the same random numbers."""
        calls = tracing.Calls()
        with self.examining(parts, calls):
            refuse_hooks(parts)  # before they would see a call that is none of the run's
            with torch.random.fork_rng([]), tracing.traced() as calls:
                theirs = plain()
            with torch.random.fork_rng([]):
                self.examine(parts, calls, theirs, equal)
        if self.holds:
            self.watch = Watch(parts, calls)


@contextmanager
def paused() -> Iterator[None]:
    before, Trust.is_paused = Trust.is_paused, True
    try:
        yield
    finally:
        Trust.is_paused = before


@contextmanager
def strict() -> Iterator[None]:
    before, Trust.is_strict = Trust.is_strict, True
    try:
        yield
    finally:
        Trust.is_strict = before


def refuse_hooks(parts: list[Any]) -> None:
    if Watch(parts).has_hooks():
        raise Declined("it would not call the hooks on the network or the optimiser")
    if torch.is_anomaly_enabled():
        raise Declined("torch is looking for anomalies")


def compare_all(ours: Results, theirs: Results) -> None:
    for (name, our), (_, their) in zip(ours, theirs, strict=True):
        compare(name, our, their)


def compare(name: str, ours: Tensor, theirs: Tensor) -> None:
    if ours.shape != theirs.shape:
        raise ArithmeticError(f"{name} has shape {tuple(ours.shape)}, not {tuple(theirs.shape)}")
    ours, theirs = ours.detach().cpu().double(), theirs.detach().cpu().double()
    if not theirs.isfinite().all():  # the run has diverged, and will say so
        return
    error, size = float((ours - theirs).norm()), float(theirs.norm())
    if not error <= TOLERANCES.get(name, TOLERANCE) * size + 1e-6:  # NaN fails too
        raise ArithmeticError(f"{name} differs from the plain code's by {error:.1e} in {size:.1e}")
