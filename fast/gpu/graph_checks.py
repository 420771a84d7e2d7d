"""Runs a function as a CUDA graph for as long as the graph does what the function does.

The two are compared on the first real inputs, and again at growing intervals. After a failed capture or a difference,
the function itself runs, and one line says why.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from rightnet.fast import lessons

from . import graphs

CHECKED_CALLS = {16**power for power in range(8)}
# Of a result's norm. Rounding is far smaller, and the effect of a stale input or a stale rate far larger.
TOLERANCE = 1e-3
# The backward pass of a graph is in TF32, and an optimiser magnifies the rounding in a gradient's smallest parts.
TOLERANCES = {"the gradient": 3e-2, "the loss": 1e-2, "the step": 0.5}
COMPILED = "--compile makes graphs of its own"


@cache  # a script may have several graphs
def warn(reason: str) -> None:
    print(f"warning: running without CUDA graphs, which is slower: {reason}", file=sys.stderr)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: " + str(error).partition("\n")[0]


def compare(name: str, ours: Tensor, theirs: Tensor) -> None:
    error = float((ours.float() - theirs.float()).norm())
    size = float(theirs.float().norm())
    if not error <= TOLERANCES.get(name, TOLERANCE) * size + 1e-6:  # NaN fails too
        raise ArithmeticError(f"{name} differs from the plain code's by {error:.1e} in {size:.1e}")


def layout_of(x: Any) -> Any:
    """TrXL's state has no cache in a rollout's first step, for example, so that needs a graph of its own."""
    if isinstance(x, dict):
        return tuple((name, layout_of(part)) for name, part in x.items())
    return tuple(map(layout_of, x)) if isinstance(x, tuple) else getattr(x, "dtype", x is None)


class Trust:
    """Whether the graphs of these networks are in use. They are given up together."""

    def __init__(self, networks: list[Any]) -> None:
        self.networks = networks
        self.holds = True

    def look_for_hooks(self) -> None:
        if any(map(lessons.has_hooks, self.networks)):
            self.give_up("a graph would not call the network's hooks")

    def give_up(self, reason: str) -> None:
        if self.holds:
            warn(reason)
        self.holds = False


class Acting:
    """A function that changes nothing. Its inputs are tensors, floats and None, in tuples and dicts."""

    job = "acting"
    first_checks = 16  # calls; one batch of actions may be right by chance

    def __init__(self, function: Callable[..., Any], device: torch.device, trust: Trust) -> None:
        self.function = function
        self.device = device
        self.trust = trust
        self.graphs: dict[Any, graphs.Graph] = {}  # one for each layout of the inputs
        self.calls = 0

    def __call__(self, *inputs: Any) -> Any:
        if not self.calls:
            self.trust.look_for_hooks()
        if not self.trust.holds:
            self.graphs.clear()
            return self.function(*inputs)
        tensors = tree_map(self.as_tensor, (inputs, self.settings()))
        layout = layout_of(inputs)
        self.calls += 1
        if self.calls <= self.first_checks or self.calls in CHECKED_CALLS or layout not in self.graphs:
            try:
                self.check(layout, inputs, tensors)
            except Exception as error:  # drivers raise all kinds
                self.trust.give_up(f"the graph for {self.job} failed its check ({describe(error)})")
                return self(*inputs)
        return self.graphs[layout](*tensors)

    def as_tensor(self, x: Any) -> Tensor | None:
        if isinstance(x, (int, float)):
            return torch.full((), float(x), device=self.device)
        return x if x is None else x.to(self.device, non_blocking=True)

    def check(self, layout: Any, inputs: tuple[Any, ...], tensors: tuple[Any, ...]) -> None:
        if layout not in self.graphs:
            with self.undone():  # on other inputs than it is checked on
                blank = tree_map_only(Tensor, torch.zeros_like, tensors)
                self.graphs[layout] = graphs.Graph(self.captured, blank, self.device)
        ours = self.effects(lambda: self.graphs[layout](*tensors))
        theirs = self.effects(lambda: self.function(*inputs))
        for (name, our), (_, their) in zip(ours, theirs, strict=True):
            compare(name, our, their)

    def settings(self) -> list[float]:
        """Numbers that the function reads, and that may change between calls."""
        return []

    def captured(self, inputs: tuple[Any, ...], settings: list[Tensor]) -> Any:
        with torch.no_grad(), self.device:  # a core may make its blank state without naming a device
            return self.function(*inputs)

    @contextmanager
    def undone(self) -> Iterator[None]:
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            yield

    def effects(self, call: Callable[[], Any]) -> list[tuple[str, Tensor]]:
        with self.undone():
            return [("an output", x) for x in tree_leaves(call())]


class Learning(Acting):
    """A function that takes one step of this optimiser. A graph holds `graphable`, if that is given, in its place."""

    job = "learning"
    first_checks = 1

    def __init__(self, function: Callable[..., Any], optimizer: Any, trust: Trust, graphable: Any = None) -> None:
        self.optimizer = optimizer
        self.graphable = graphable or function
        self.weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        super().__init__(function, self.weights[0].device, trust)

    def __call__(self, *inputs: Any) -> Any:
        if not is_fused_adam(self.optimizer, lessons.names_of(self.trust.networks[0])):
            self.trust.give_up("the optimiser is not the lesson's fused Adam, or it has hooks")
        return super().__call__(*inputs)

    def settings(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def captured(self, inputs: tuple[Any, ...], settings: list[Tensor]) -> Any:
        with capturable(self.optimizer, settings), tf32_from_backward_pass():
            return self.graphable(*inputs)

    def tensors(self) -> list[Tensor]:
        return self.weights + tree_leaves(list(self.optimizer.state.values()))

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Put the weights and Adam's state back, in place. State that is new becomes zeros, as Adam's begins."""
        saved = {tensor: tensor.detach().clone() for tensor in self.tensors()}
        try:
            with super().undone():
                yield
        finally:
            for tensor in self.tensors():
                tensor.detach().copy_(saved.get(tensor, torch.zeros_like(tensor)))

    def effects(self, call: Callable[[], Any]) -> list[tuple[str, Tensor]]:
        with self.undone():
            weights, means = self.weights_and_means()
            outputs = flat(tree_leaves(call()))
            new_weights, new_means = self.weights_and_means()
        return [("the step", new_weights - weights), ("the gradient", new_means - means), ("the loss", outputs)]

    def weights_and_means(self) -> tuple[Tensor, Tensor]:
        return flat(self.weights), flat([state["exp_avg"] for state in self.optimizer.state.values() if state])


def flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([x.detach().flatten() for x in tensors])


def is_fused_adam(optimizer: Any, lesson: dict[str, Any]) -> bool:
    """Fused Adam counts its steps on the device, so its state is the same with and without graphs."""
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer)
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    is_lessons = type(optimizer) in (torch.optim.Adam, lesson.get("Muon"))
    return is_lessons and is_fused and not hooked


@contextmanager
def capturable(optimizer: Any, rates: list[Tensor]) -> Iterator[None]:
    """Adam reads its rates from the device meanwhile. Afterwards it is as before, and so is what a checkpoint holds."""
    before = [{name: group[name] for name in ("lr", "capturable")} for group in optimizer.param_groups]
    for group, rate in zip(optimizer.param_groups, rates):
        group.update(lr=rate, capturable=True)
    try:
        yield
    finally:
        for group, settings in zip(optimizer.param_groups, before):
            group.update(settings)


@contextmanager
def tf32_from_backward_pass() -> Iterator[None]:
    """TF32 rounds to 10 bits. That does a gradient no harm, but in a forward pass it parts training from acting."""
    backends: list[Any] = [torch.backends.cudnn, torch.backends.cuda.matmul]
    before = [backend.allow_tf32 for backend in backends]

    class FromBackwardPass(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is Tensor.backward:
                for backend in backends:
                    backend.allow_tf32 = True
            return function(*args, **kwargs or {})

    try:
        with FromBackwardPass():
            yield
    finally:
        for backend, allowed in zip(backends, before):
            backend.allow_tf32 = allowed
