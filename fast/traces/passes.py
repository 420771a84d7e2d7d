"""One step of a function and of its backward pass, compiled, and a loop that drives them over time.

Tensors have time first here, so that each step has a block of its own. What the backward pass needs of the forward
pass goes onto a tape in the same way.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import schedule
from .graph import Buffer, Map, Node, Product, buffers_of
from .program import Place, Program
from .recorder import Recorder, outside_torch

LARGE = 4  # times the size of a step's output

Tensors = list[Tensor]
Step = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]  # a step's inputs and the state → outputs, next state


class Passes:
    """`inputs` are [T, ...]. `known` are the other tensors that `step` may read."""

    def __init__(self, step: Step, inputs: Tensors, state: Tensors, known: Tensors) -> None:
        self.step = step
        self.known = known
        self.length = len(inputs[0])
        self.counts = len(inputs), len(state)
        learns = torch.is_grad_enabled()
        self.weights = [x for x in known if x.requires_grad and learns]

        recorder = Recorder(known)
        xs = [recorder.input_like(copy_of(x[0])).requires_grad_(x.requires_grad) for x in inputs]
        before = [recorder.input_like(copy_of(x)).requires_grad_(learns and x.is_floating_point()) for x in state]
        with recorder.recording():
            ys, after = step(xs, before)
            self.outputs = [*map(recorder.output_of, ys)]
            next_state = [recorder.output_of(x, may_be_itself=True) for x in after]
        recorder.refuse_writes_to(xs + before)
        if [(x.shape, x.dtype) for x in before] != [(x.shape, x.dtype) for x in after]:
            raise ValueError("a step changes the shape or the type of its state")

        # The forward pass gets the inputs, the states of all steps, the outputs and the tape.
        self.places = places_of(recorder, xs + before + self.outputs)
        self.count = len(xs + before + self.outputs) + 1
        for old, new in zip(before, next_state):
            number, _, size = self.places[recorder.register(old)]
            self.places[recorder.register(new)] = Place(number, size, size)
        self.tape_size = 0
        forward = recorder.nodes
        self.learning = [x.requires_grad for x in ys + after]
        if any(self.learning):
            recorder.nodes = []
            self.record_backward(recorder, forward, xs + before, ys + after)
        forward = schedule.simplified(forward, set(self.places))
        self.forward = Program(*schedule.lift(forward, set(self.places)), self.places, self.count)

    def record_backward(self, recorder: Recorder, forward: list[Node], given: Tensors, made: Tensors) -> None:
        """It also gets the gradients of the outputs and the inputs at all steps, and the state's and the weights'."""
        self.sources = sources = given + self.weights
        self.reach = [reach_of(x, sources) for x in made]
        dmade = [recorder.input_like(copy_of(x)) for x in made]
        dys, dstate = dmade[: len(self.outputs)], dmade[len(self.outputs) :]
        dweights = [recorder.input_like(copy_of(x)) for x in self.weights]
        with recorder.recording():
            pairs = zip(sources, gradients_of(made, sources, dmade))
            found = [torch.zeros_like(x) if gradient is None else gradient for x, gradient in pairs]
            dgiven = [*map(recorder.output_of, found[: len(given)])]
            for total, gradient in zip(dweights, found[len(given) :]):
                total.add_(gradient)
            for carried, gradient in zip(dstate, dgiven[self.counts[0] :]):
                carried.copy_(gradient)
        stepped = dys + [dx for x, dx in zip(given[: self.counts[0]], dgiven) if x.requires_grad]
        places = places_of(recorder, stepped, self.count)
        places |= places_of(recorder, dstate + dweights, self.count + len(stepped), is_stepped=False)

        totals = {*map(recorder.register, dweights)}
        nodes = schedule.simplified(recorder.nodes, set(places), earlier=forward)
        nodes = schedule.add_products_in_place(nodes, totals)
        fixed, varying = schedule.lift(schedule.simplified(forward, set(recorder.buffers.values())), set(self.places))
        again = cheaper_to_repeat(varying, set(self.places), LARGE * self.outputs[0].nbytes if dstate else math.inf)
        nodes = schedule.needed(fixed + again + nodes, set(places))
        taped = writes_of(varying) - writes_of(again)
        self.add_to_tape([view.buffer for node in nodes for view in node.reads if view.buffer in taped])
        places |= self.places

        # The weights' gradients are one large product over all steps, whose factors go onto a tape of their own.
        count = self.count + len(stepped + dstate + dweights)
        static = writes_of(fixed) | {buffer for buffer, place in places.items() if not place.step}
        products = over_all_steps(nodes, totals, static, self.length)
        self.notes_size = 0
        for buffer in (view.buffer for x in products.values() for view in (x.a, x.b) if view.buffer not in places):
            places[buffer] = Place(count, self.notes_size, buffer.size)
            self.notes_size += schedule.padded(self.length * buffer.size)
        nodes = [node for n, node in enumerate(nodes) if n not in products]
        self.backward = Program(*schedule.lift(nodes, set(places)), places, count + 1)
        self.after_backward = Program([], [*products.values()], places, count + 1)

    def add_to_tape(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            if buffer not in self.places and buffer.kept is None:
                self.places[buffer] = Place(self.count - 1, self.tape_size, buffer.size)
                self.tape_size += schedule.padded(self.length * buffer.size)

    def __call__(self, inputs: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        inputs = [copy_of(x) if x.is_inference() else x.contiguous() for x in inputs]  # which autograd could not save
        results = Steps.apply(self, *inputs, *state, *self.weights)
        return list(results[: len(self.outputs)]), list(results[len(self.outputs) :])

    def split(self, tensors: Any) -> tuple[Tensors, Tensors]:
        """The inputs and the state, which the weights follow."""
        inputs, state = self.counts
        return list(tensors[:inputs]), list(tensors[inputs : inputs + state])

    def run(self, program: Program, times: range, tensors: Tensors, changed: Tensors) -> None:
        def run_steps(*given: Tensor) -> None:
            program.prepare()
            program.run(given[: program.count], times)
            if program is not self.forward:
                self.after_backward.run(given[: program.count])

        outside_torch(run_steps, tensors + self.known, changed)

    def by_torch(self, inputs: Tensors, state: Tensors) -> Tensors:
        history = []
        for xs in zip(*inputs):
            ys, state = self.step(list(xs), state)
            history.append(ys)
        return [*map(torch.stack, zip(*history)), *state]


class Steps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *sources: Tensor) -> tuple[Tensor, ...]:
        inputs, state = passes.split(sources)
        states = [x.new_empty(passes.length + 1, *x.shape) for x in state]
        for every, first in zip(states, state):
            every[0].copy_(first)
        outputs = [y.new_empty(passes.length, *y.shape) for y in passes.outputs]
        tape = torch.empty(passes.tape_size, dtype=torch.uint8)
        made = [*states, *outputs, tape]
        passes.run(passes.forward, range(passes.length), inputs + made, made)
        ctx.passes = passes
        ctx.save_for_backward(*sources, *states, tape)
        ctx.set_materialize_grads(False)
        results = (*outputs, *(every[-1].clone() for every in states))
        ctx.mark_non_differentiable(*(x for x, learns in zip(results, passes.learning) if not learns))
        return results

    @staticmethod
    def backward(ctx: Any, *dresults: Tensor | None) -> tuple[Tensor | None, ...]:
        passes = ctx.passes
        *saved, tape = ctx.saved_tensors
        sources, states = saved[: len(passes.sources)], saved[len(passes.sources) :]
        inputs, state = passes.split(sources)
        if torch.is_grad_enabled():  # a gradient of this gradient is wanted
            return None, *gradients_of(passes.by_torch(inputs, state), sources, dresults, create_graph=True)
        count = len(passes.outputs)
        dys = [y.new_zeros(passes.length, *y.shape) if d is None else d for y, d in zip(passes.outputs, dresults)]
        dstate = [x.new_zeros(x.shape) if d is None else copy_of(d) for x, d in zip(state, dresults[count:])]
        dinputs = {n: torch.empty_like(x) for n, x in enumerate(inputs) if passes.sources[n].requires_grad}
        dweights = [x.new_zeros(x.shape) for x in passes.weights]
        made = [*dinputs.values(), *dstate, *dweights, tape.new_empty(passes.notes_size)]
        unread = [tape] * count  # in the places of the outputs
        given = [*inputs, *states, *unread, tape, *(dy.contiguous() for dy in dys)]
        passes.run(passes.backward, range(passes.length)[::-1], given + made, made)
        # What no used result depends on gets no gradient, rather than zeros, which an optimiser would act on.
        reach = [reach for reach, d in zip(passes.reach, dresults) if d is not None or state]
        gradients = [*map(dinputs.get, range(len(inputs))), *dstate, *dweights]
        is_wanted = [is_needed and any(row) for is_needed, *row in zip(ctx.needs_input_grad[1:], *reach)]
        return None, *(gradient if wanted else None for gradient, wanted in zip(gradients, is_wanted))


def writes_of(nodes: list[Node]) -> set[Buffer]:
    return {view.buffer for node in nodes for view in node.writes}


def cheaper_to_repeat(forward: list[Node], placed: set[Buffer], least: float) -> list[Node]:
    """The maps that make large buffers. The backward pass computes those again, as a tape would overflow the cache."""
    last_write = schedule.last_writes(forward)
    large = {buffer for buffer in last_write if buffer.size >= least and buffer.kept is None} - placed
    for n, node in enumerate(forward):
        is_stale = any(last_write.get(buffer, 0) > n for buffer in buffers_of(node.reads) - buffers_of(node.writes))
        if is_stale or not isinstance(node, Map):
            large -= buffers_of(node.writes)
    return [node for node in forward if isinstance(node, Map) and node.out.buffer in large]


def over_all_steps(nodes: list[Node], totals: set[Buffer], static: set[Buffer], length: int) -> dict[int, Product]:
    """By their numbers, the products that add to a total and can wait, each with the terms of every step."""
    last_write = schedule.last_writes(nodes)
    products = {}
    for n, node in enumerate(nodes):
        if isinstance(node, Product) and node.out.buffer in totals and node.out.shape[0] == 1 and length > 1:
            _, a, b, _ = node
            terms = a.shape[2]
            follow_on = 4 * terms * a.strides[2] == a.buffer.size and 4 * terms * b.strides[1] == b.buffer.size
            stay = all(x not in static and x.kept is None and last_write.get(x, 0) <= n for x in (a.buffer, b.buffer))
            if follow_on and stay:
                a = a._replace(shape=(1, a.shape[1], length * terms))
                products[n] = node._replace(a=a, b=b._replace(shape=(1, length * terms, b.shape[2])))
    return products


def copy_of(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def places_of(recorder: Recorder, tensors: Tensors, first: int = 0, is_stepped: bool = True) -> dict[Buffer, Place]:
    return {recorder.register(x): Place(n, 0, x.nbytes * is_stepped) for n, x in enumerate(tensors, first)}


def gradients_of(results: Any, sources: Any, dresults: Any, **options: bool) -> list[Tensor | None]:
    """With None for each source that has none."""
    used = [(x, d) for x, d in zip(results, dresults) if x.requires_grad and d is not None]
    learning = [x for x in sources if x.requires_grad]
    if not used:
        return [None] * len(sources)
    outputs, doutputs = zip(*used)
    found = iter(torch.autograd.grad(outputs, learning, doutputs, retain_graph=True, allow_unused=True, **options))
    return [next(found) if x.requires_grad else None for x in sources]


def reach_of(result: Tensor, sources: Tensors) -> list[bool]:
    return [x is not None for x in gradients_of([result], sources, [torch.ones_like(result)])]
