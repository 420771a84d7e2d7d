"""Traces of functions whose results need no gradient: a step of acting, or a whole step of learning."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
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
from .reads import Reads
from .recorder import Recorder, outside_torch
from .traced import Traced
from .trees import filler, refill, tensors_in


class Trace:
    """Of `function(*tree)`. It leaves the weights' gradients as that does, always in the same tensors."""

    def __init__(self, function: Callable[..., Any], tree: Any, reads: Reads) -> None:
        recorder = Recorder(reads.tensors)
        inputs = [*map(recorder.input_like, tensors_in(tree))]
        leaves = [(weight, weight.grad) for weight in reads.weights if weight.is_leaf]
        with recorder.recording():
            result = function(*refill(tree, inputs))
            outputs = [recorder.output_of(x, least_share=0.9) for x in tensors_in(result)]
        self.fill = filler(result)
        self.makers = [*map(maker_of, outputs)]
        self.gradients = [(weight, weight.grad) for weight, earlier in leaves if weight.grad is not earlier]
        for _, gradient in self.gradients:
            if gradient is not None:
                recorder.register(gradient).kept = gradient
        recorder.refuse_writes_to(inputs)
        ports = inputs + outputs
        offsets = [-int(x.storage_offset()) * x.itemsize for x in ports]  # a buffer may begin before its tensor
        places = {recorder.register(x): Place(n, offsets[n]) for n, x in enumerate(ports)}
        nodes = schedule.simplified(recorder.nodes, set(places))
        self.program = Program(*schedule.lift(nodes, set(places)), places, len(ports))
        self.prepare = self.program.prepare

    def __call__(self, tensors: list[Tensor]) -> Any:
        outputs = [make() for make in self.makers]
        self.program.run(tensors + outputs)
        for weight, gradient in self.gradients:
            weight.grad = gradient
        return self.fill(iter(outputs))


def maker_of(x: Tensor) -> Callable[[], Tensor]:
    """A function that makes an empty tensor like x, within as large a buffer."""
    size = x.untyped_storage().nbytes() // x.itemsize
    if size == x.numel():
        return partial(torch.empty_like, x)
    return lambda: x.new_empty(size).as_strided(x.shape, x.stride(), x.storage_offset())


class TracedActing(Traced):
    patience = 64

    def arguments(self, inputs: tuple[Any, ...]) -> Any:
        return None if torch.is_grad_enabled() else inputs

    def record(self, tree: Any, reads: Reads) -> Trace:
        return Trace(self.with_slots, tree, reads)

    def results(self, function: Callable[[Any], Any], inputs: tuple[Any, ...], reads: Reads) -> Results:
        outputs = (x.double() for x in tensors_in(function(inputs)))
        return [("an output", x.where(x.abs() < 1e8, 0)) for x in outputs]  # a mask's -1e9 would hide the rest


class TracedLearning(Traced):
    """For a function that steps the optimisers among its inputs. Its floats and their rates may differ at each call."""

    is_aside = False  # whether an optimiser that runs as Python must stand still

    def arguments(self, inputs: tuple[Any, ...]) -> Any:
        rates = [group["lr"] for x in optimizers_among(inputs) for group in x.param_groups]
        numbers = [x for x in inputs if isinstance(x, float)]
        others = [... if isinstance(x, float) else x for x in inputs]
        return others, torch.from_numpy(np.array(numbers + rates, np.float32))

    def record(self, tree: Any, reads: Reads) -> Trace:
        optimizers = optimizers_among(tree[0][0])
        if len(optimizers) < len(reads.optimizers):
            raise Declined("it uses an optimiser that is none of its arguments")

        def learn(arguments: Any, held: list[Tensor]) -> Any:
            others, numbers = arguments
            numbers = iter(numbers.unbind())
            inputs = tuple(next(numbers) if x is ... else x for x in others)
            with ExitStack() as changes:
                for group in (group for optimizer in optimizers for group in optimizer.param_groups):
                    changes.enter_context(replacing(group, "lr", next(numbers)))
                return self.with_slots(inputs, held)

        with self.aside(optimizers):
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


def optimizers_among(inputs: tuple[Any, ...]) -> list[Optimizer]:
    return [x for x in parts_among(inputs) if isinstance(x, Optimizer)]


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
