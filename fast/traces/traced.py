"""The stand-in that runs a trace of a function, for as long as the trace equals it.

For each layout of the inputs, one call shows which lines run. The next must run no others, and change nothing but
tensors. It is then done again on the side, and traced. The trace is compared with the function there, on the call
after, and at growing intervals. In all these calls the run goes on with the function's own results.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import is_
from typing import Any, Self

import torch
from torch import Tensor

from rightnet.fast.stand_ins import Function, StandIn
from rightnet.fast.tracing import Calls
from rightnet.fast.trust import Declined, Results, Trust, compare_all, strict

from .lines import Lines
from .reads import EFFECT, INNER_TRUST, Reads
from .recorder import Deviation, Recorder
from .snapshot import Snapshot
from .trees import layout_of, leaves_of, tensors_in

CHECKED_CALLS = {1, 2, *(16**power for power in range(2, 8))}
MOST_LAYOUTS = 32
MOST_SETBACKS = 4  # and one more for every 2,000 calls


@dataclass
class Case:
    """One layout of the inputs."""

    lines: Lines
    reads: Reads
    trace: Any = None
    calls: int = 0
    era: object = None  # in which its reads were last found unchanged


class Traced(StandIn):
    """`name` is what a message calls it. A run too short to repay the tracing makes fewer calls than `patience`."""

    patience = 10

    def __init__(self, plain: Function, name: str, otherwise: Function | None = None) -> None:
        super().__init__(plain, plain, Trust(name, "fused"))
        self.otherwise = otherwise or plain
        self.cases: dict[Any, Case] = {}
        self.slots: list[tuple[dict[str, Any], str]] = []
        self.calls = 0
        self.setbacks = 0
        self.era: object = None  # while this is one object, nothing that the function reads can change

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = super().__deepcopy__(memo)
        twin.cases = {}
        twin.slots = []
        return twin

    def arguments(self, inputs: tuple[Any, ...]) -> Any:
        """The inputs as the trace takes them, or None if it does not."""
        return inputs

    def record(self, tree: Any, reads: Reads) -> Any:
        """Returns the trace: a function from the tensors of `tree` to what `with_slots` returns, with a `prepare`."""
        raise NotImplementedError

    def results(self, function: Callable[[Any], Any], inputs: tuple[Any, ...], reads: Reads) -> Results:
        """All that a function of the inputs gives and does."""
        raise NotImplementedError

    def visit_more(self, inputs: tuple[Any, ...], reads: Reads) -> None:
        """Run any lines that the trace will, and a call of the function does not."""

    def adopt(self, reads: Reads) -> None:
        """Take in what has been found to be an input of the trace, though it is none of the function's."""
        self.slots += [new for new in reads.slots if not any(is_same_slot(new, old) for old in self.slots)]

    def held(self) -> list[Tensor]:
        return [table[name] for table, name in self.slots]

    def hold(self, tensors: list[Tensor]) -> None:
        for (table, name), x in zip(self.slots, tensors):
            table[name] = x

    def with_slots(self, inputs: tuple[Any, ...], held: list[Tensor]) -> Any:
        self.hold(held)
        return self.plain(*inputs), self.held()

    def layout(self, arguments: Any) -> tuple[Any, list[Tensor]]:
        return layout_of((*arguments, torch.is_grad_enabled(), *map(Tensor.detach, self.held())))

    def __call__(self, *inputs: Any) -> Any:
        if not self.trust.holds:
            return self.otherwise(*inputs)
        self.calls += 1
        is_early = self.calls <= self.patience and not Trust.is_strict and not self.cases
        if is_early or (arguments := self.arguments(inputs)) is None:
            return self.plain(*inputs)
        key, tensors = self.layout(arguments)
        case = self.cases.get(key)
        if Recorder.active:  # this is a part of another trace
            return self.replay(case, tensors) if case and case.trace else self.plain(*inputs)
        if not case:
            return self.examine(key, inputs)
        if self.era is None or case.era is not self.era:
            case.era = self.era
            if change := case.reads.change():
                self.cases.clear()
                self.set_back(f"{change} keeps changing, and a trace takes it as fixed")
                return self(*inputs)
            if case.trace:
                case.trace.prepare()
        case.calls += 1
        if case.calls in CHECKED_CALLS or Trust.is_strict:
            return self.examine(key, inputs)
        try:
            return self.replay(case, tensors)
        except Deviation as cause:
            del self.cases[key]  # the function may have taken another branch for good
            self.set_back(str(cause))
            return self.plain(*inputs)

    def replay(self, case: Case, tensors: list[Tensor]) -> Any:
        result, held = case.trace(tensors)
        self.hold(held)
        return result

    def set_back(self, cause: str) -> None:
        self.setbacks += 1
        if self.setbacks > MOST_SETBACKS + self.calls / 2000:
            self.trust.decline(cause)

    def examine(self, key: Any, inputs: tuple[Any, ...]) -> Any:
        case = self.cases.get(key)
        before = case and Snapshot(case.reads, self.slots)
        held = [x.detach() for x in self.held()]
        layout, given = layout_of(inputs)
        lines = Lines()
        with lines.noting(), strict():
            result = self.plain(*inputs)
        with self.trust.examining([], Calls()):
            layout_now, given_now = layout_of(inputs)
            if layout_now != layout or not all(map(is_, given, given_now)):
                raise Declined(f"it changes a list or a dict that it is given, {EFFECT}")
            is_known = case and lines.is_within(case.lines) and case.reads.change() != INNER_TRUST
            if case:
                lines.include(case.lines)
            if case and before and is_known:
                self.compare(case, inputs, held, before)
            else:
                self.study(key, inputs, lines)
        if Lines.active:
            Lines.active.include(lines)
        return result

    def study(self, key: Any, inputs: tuple[Any, ...], lines: Lines) -> None:
        if len(self.cases) >= MOST_LAYOUTS:
            raise Declined("the shapes or the numbers that it is given keep changing")
        roots = [self.plain, *leaves_of(inputs)]
        reads = Reads(lines, roots)
        with Snapshot(reads, self.slots).restored_after(), lines.noting():
            self.visit_more(inputs, reads)
        reads = Reads(lines, roots)
        self.adopt(reads)
        self.cases[key] = Case(lines, reads)

    def compare(self, case: Case, inputs: tuple[Any, ...], held: list[Tensor], before: Snapshot) -> None:
        """Each side begins where the run's call did, and so takes the branches that are known to have no effect."""
        if change := case.reads.change() or before.changed_rate():
            raise Declined(f"its Python changes {change}, {EFFECT}")
        with Snapshot(case.reads, self.slots).restored_after():
            if not case.trace:
                before.restore()
                learns = torch.is_grad_enabled()
                with torch.inference_mode(False), torch.set_grad_enabled(learns):
                    case.trace = self.record((self.arguments(inputs), held), case.reads)
            before.restore()
            theirs = self.results(lambda x: self.with_slots(x, held), inputs, case.reads)
            before.restore()
            case.trace.prepare()
            ours = self.results(lambda x: case.trace(tensors_in((self.arguments(x), held))), inputs, case.reads)
            compare_all(ours, theirs)
        case.trace.prepare()


def is_same_slot(one: tuple[Any, str], other: tuple[Any, str]) -> bool:
    return one[0] is other[0] and one[1] == other[1]
