"""Traces of functions whose results need no gradient: a step of acting, or a whole step of learning."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from rightnet.fast.changes import hook_tables
from rightnet.fast.stand_ins import flat, parts_among
from rightnet.fast.trust import Declined, Results

from . import schedule
from .program import Place, Program
from .reads import EFFECT, Reads
from .recorder import Recorder, outside_torch
from .traced import Traced
from .trees import filler, refill, tensors_in
from .windows import Room, Window


class Trace:
    """Of `function(*tree)`. It leaves the weights' gradients as that does, always in the same tensors.

    `rooms` are for the inputs, by their numbers, that the function only slides on and returns. `windows` finds those.
    """

    def __init__(
        self, function: Callable[..., Any], tree: Any, reads: Reads, rooms: dict[int, Room] | None = None
    ) -> None:
        self.rooms = rooms or {}
        recorder = Recorder(reads.tensors)
        inputs = [self.input_like(recorder, x, self.rooms.get(n)) for n, x in enumerate(tensors_in(tree))]
        leaves = [(weight, weight.grad) for weight in reads.weights if weight.is_leaf]
        with recorder.recording():
            result = function(*refill(tree, inputs))
            results = tensors_in(result)
            self.sources = [self.source_of(x, inputs) for x in results]
            new = [x for x, source in zip(results, self.sources) if source is None]
            outputs = [recorder.output_of(x, may_be_itself=True) for x in new]
        self.fill = filler(result)
        self.models = outputs
        self.gradients = [(weight, weight.grad) for weight, earlier in leaves if weight.grad is not earlier]
        for _, gradient in self.gradients:
            if gradient is not None:
                recorder.register(gradient).kept = gradient
        recorder.refuse_writes_to(inputs)
        windows = (recorder.windows.get(recorder.register(x)) for x in inputs)
        self.windows = {n: Room(x.axis or 0, x.added) for n, x in enumerate(windows) if x and x.added}
        self.places = {recorder.register(x): Place(n) for n, x in enumerate(inputs + outputs)}
        self.nodes = schedule.simplified(recorder.nodes, set(self.places))

    @cached_property
    def program(self) -> Program:
        return Program(*schedule.lift(self.nodes, set(self.places)), self.places, len(self.places))

    def prepare(self) -> None:
        self.program.prepare()

    def input_like(self, recorder: Recorder, x: Tensor, room: Room | None) -> Tensor:
        if room:
            x = room.place(x)
        x = recorder.input_like(x, spare=room.added * x.stride(room.axis) if room else 0)
        recorder.windows[recorder.register(x)] = Window(x, bool(room), room.axis if room else None)
        return x

    def source_of(self, result: Tensor, inputs: list[Tensor]) -> int | None:
        """The number of the input that this result is, as it came or slid on."""
        for n, x in enumerate(inputs):
            slid = self.rooms[n].advance(x) if n in self.rooms else x
            if (result.data_ptr(), result.shape, result.stride()) == (slid.data_ptr(), x.shape, x.stride()):
                return n if result.dtype == x.dtype else None
        return None

    def __call__(self, tensors: list[Tensor]) -> Any:
        for n, room in self.rooms.items():
            tensors[n] = room.place(tensors[n])
        outputs = [*map(torch.empty_like, self.models)]
        self.program.run(tensors + outputs)
        for weight, gradient in self.gradients:
            weight.grad = gradient
        if len(outputs) == len(self.sources):
            return self.fill(iter(outputs))
        for n, room in self.rooms.items():
            tensors[n] = room.advance(tensors[n])
        made = iter(outputs)
        return self.fill(next(made) if n is None else tensors[n] for n in self.sources)


class TracedActing(Traced):
    patience = 64

    def arguments(self, inputs: tuple[Any, ...]) -> Any:
        return None if torch.is_grad_enabled() else inputs

    def record(self, tree: Any, reads: Reads) -> Trace:
        trace = Trace(self.with_slots, tree, reads)
        is_ours_alone = self.era is not None  # or someone may change one state in place, and with it the others
        return Trace(self.with_slots, tree, reads, trace.windows) if trace.windows and is_ours_alone else trace

    def results(self, function: Callable[[Any], Any], inputs: tuple[Any, ...], reads: Reads) -> Results:
        outputs = (x.double() for x in tensors_in(function(inputs)))
        return [("an output", x.where(x.abs() < 1e8, 0)) for x in outputs]  # a mask's -1e9 would hide the rest


class TracedPlaying(TracedActing):
    patience = 1000  # a few episodes would not repay it


class TracedLearning(Traced):
    """For a function that steps optimisers. Their rates, and the floats among its inputs, may differ at each call."""

    is_aside = False  # whether an optimiser that runs as Python must stand still
    optimizers: tuple[Optimizer, ...] = ()

    def adopt(self, reads: Reads) -> None:
        super().adopt(reads)
        self.optimizers = tuple(dict.fromkeys([*self.optimizers, *reads.optimizers]))

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def arguments(self, inputs: tuple[Any, ...]) -> Any:
        if not self.optimizers:  # any others are found later
            self.optimizers = tuple(x for x in parts_among(inputs) if isinstance(x, Optimizer))
        rates = [group["lr"] for group in self.groups()]
        numbers = [x for x in inputs if isinstance(x, float)]
        others = [... if isinstance(x, float) else x for x in inputs]
        return others, torch.from_numpy(np.array(numbers + rates, np.float32))

    def record(self, tree: Any, reads: Reads) -> Trace:
        def learn(arguments: Any, held: list[Tensor]) -> Any:
            others, numbers = arguments
            numbers = iter(numbers.unbind())
            inputs = tuple(next(numbers) if x is ... else x for x in others)
            with ExitStack() as changes:
                rates = [(group, next(numbers)) for group in self.groups()]
                for group, rate in rates:
                    changes.enter_context(replacing(group, "lr", rate))
                result = self.with_slots(inputs, held)
                if any(group["lr"] is not rate for group, rate in rates):
                    raise Declined(f"its Python changes a learning rate, {EFFECT}")
                return result

        with self.aside(reads.optimizers):
            return Trace(learn, tree, reads)

    def results(self, function: Callable[[Any], Any], inputs: tuple[Any, ...], reads: Reads) -> Results:
        before = flat(reads.weights)
        with self.aside(reads.optimizers):
            returned = tensors_in(function(inputs))
        return [
            ("the step", flat(reads.weights) - before),
            ("the gradient", flat([x.grad for x in reads.weights if x.is_leaf and x.grad is not None])),
            ("the loss", flat(returned)),
        ]

    @contextmanager
    def aside(self, optimizers: list[Optimizer]) -> Iterator[None]:
        """Adam's step is traced. Any other may count in Python, so a trace calls it, but not in this block."""
        with ExitStack() as changes:
            changes.enter_context(replacing(vars(self), "is_aside", True))
            for optimizer in (x for x in optimizers if not is_plain_adam(x)):
                changes.enter_context(replacing(vars(optimizer), "step", self.deferred_step(optimizer)))
            yield

    def deferred_step(self, optimizer: Optimizer) -> Callable[[], None]:
        def defer() -> None:
            weights = [x for group in optimizer.param_groups for x in group["params"] if x.grad is not None]

            def step(*tensors: Tensor) -> None:
                if not self.is_aside:
                    for weight, gradient in zip(weights, tensors):
                        weight.grad = gradient
                    optimizer.step()

            tensors = [x.grad for x in weights] + weights
            outside_torch(step, tensors, changed=tensors)

        return defer


def is_plain_adam(optimizer: Optimizer) -> bool:
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    is_watched = "step" in vars(optimizer) or any(hook_tables([], [optimizer]))
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and is_fused and not is_watched


@contextmanager
def replacing(table: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    earlier = {key: table[key]} if key in table else {}
    table[key] = value
    try:
        yield
    finally:
        table.update(earlier)
        if not earlier:
            del table[key]
