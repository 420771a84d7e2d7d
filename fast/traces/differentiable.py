"""Stand-ins whose results have a gradient: a network's forward pass, and a core's loop over time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rightnet.fast.stand_ins import Function, with_gradients
from rightnet.fast.trust import Declined, Results

from .passes import Passes
from .reads import Reads
from .traced import Traced
from .trees import filler, refill, tensors_in


class Differentiable(Traced):
    def visit_more(self, inputs: tuple[Any, ...], reads: Reads) -> None:
        if reads.names & {"apply", "register_hook"}:  # then the backward pass may have Python of its own
            self.results(lambda x: self.with_slots(x, self.held()), inputs, reads)

    def results(self, function: Callable[[Any], Any], inputs: tuple[Any, ...], reads: Reads) -> Results:
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in tensors_in(inputs)]
        outputs = tensors_in(function(refill(inputs, leaves)))
        outputs = [x.where(x.abs() < 1e8, 0) for x in outputs if x.is_floating_point()]  # a mask's -1e9 hides the rest
        return with_gradients(outputs, leaves + reads.weights)


class Forward:
    """A function's trace, as a single step without a state."""

    def __init__(self, function: Function, tree: Any, reads: Reads) -> None:
        fill = filler(tree)

        def step(inputs: list[Tensor], _: Any) -> Any:
            result = function(*fill(iter(inputs)))
            self.fill = filler(result)
            return tensors_in(result), []

        self.passes = Passes(step, [x[None] for x in tensors_in(tree)], [], reads.tensors)

    def prepare(self) -> None:
        """Each pass does that itself."""

    def __call__(self, tensors: list[Tensor]) -> Any:
        outputs, _ = self.passes([x[None] for x in tensors], [])
        return self.fill(y.squeeze(0) for y in outputs)


class TracedForward(Differentiable):
    def record(self, tree: Any, reads: Reads) -> Forward:
        return Forward(self.with_slots, tree, reads)


class Recurrence:
    """The trace of one step of `run_steps(core, x, state, starts)`, driven over all."""

    def __init__(self, run_steps: Function, inputs: tuple[Any, ...], reads: Reads) -> None:
        core, x, state, starts = inputs
        self.names = list(state)

        def step(now: list[Tensor], before: list[Tensor]) -> Any:
            x_t, start = now
            y, after = run_steps(core, x_t[:, None], dict(zip(self.names, before)), start[:, None])
            return [y.squeeze(1)], [after[name] for name in self.names]

        self.passes = Passes(step, [x.transpose(0, 1), starts.T], [*state.values()], reads.tensors)

    def prepare(self) -> None:
        """Each pass does that itself."""

    def __call__(self, tensors: list[Tensor]) -> Any:
        x, *state, starts = tensors
        (y,), state = self.passes([x.transpose(0, 1), starts.T], state)
        return (y.transpose(0, 1).contiguous(), dict(zip(self.names, state))), []


class TracedRecurrence(Differentiable):
    """`plain` maps (core, x, state, starts) as `run_steps` does, which is a loop of equal steps."""

    def __init__(self, plain: Function, run_steps: Function, suits: Function) -> None:
        super().__init__(plain, "the traced loop over time")
        self.run_steps = run_steps
        self.suits = suits

    def arguments(self, inputs: tuple[Any, ...]) -> Any:
        return inputs if self.suits(*inputs) else None

    def visit_more(self, inputs: tuple[Any, ...], reads: Reads) -> None:
        super().visit_more(inputs, reads)
        core, x, state, starts = inputs
        if self.run_steps is not self.plain and type(core).forward is not torch.nn.Module.forward:
            self.results(lambda given: self.run_steps(*given), (core, x[:, :1], state, starts[:, :1]), reads)

    def record(self, tree: Any, reads: Reads) -> Recurrence:
        if self.slots:
            raise Declined(f"a step keeps a tensor in the attribute {self.slots[0][1]}")
        return Recurrence(self.run_steps, tree[0], reads)

    def with_slots(self, inputs: tuple[Any, ...], held: list[Tensor]) -> Any:
        y, state = self.plain(*inputs)
        return (y, {name: state[name] for name in inputs[2]}), []
