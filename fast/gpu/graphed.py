"""Runs one of the script's functions as a CUDA graph, for as long as the graph does what the function does.

A graph runs Python only while it is captured. After that a `print` is silent and a counter stands still, which no
comparison can see. So a graph holds only stock code, torch's own layers, and modules that say `capturable = True`.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from rightnet.fast.stand_ins import Function, Stepping
from rightnet.fast.tracing import Called, Calls
from rightnet.fast.trust import CHECKED_CALLS, Declined, Trust

from . import graphs

FIRST_ACTS = 16  # calls that are all compared, since one batch of actions may be right by chance
MOST_CAPTURES = 8


class GraphTrust(Trust):
    def objection_to(self, called: Called) -> str | None:
        is_torchs = called.layer and called.layer.__module__.startswith(("torch.", "rightnet.fast."))
        if is_torchs or called.is_capturable or (not called.layer and called.is_stock()):
            return None
        cause = f"{called.name} is edited or your own, and a graph would run its Python only once"
        is_method = "." in called.name and "STOCK_DIGEST" not in called.names
        return f"{cause}. If it only computes on tensors, give its class `capturable = True`" if is_method else cause

    def refuse_edits(self, calls: Calls) -> None:
        for _, cause in self.objections(calls):
            raise Declined(cause)


class Graphed(Stepping):
    """The function's inputs are tensors, numbers and None, in tuples and dicts; and networks, an optimiser, settings.

    It may change only what the optimiser does. Each layout of the inputs gets a graph: TrXL's state, for example,
    has no cache in a rollout's first step.
    """

    def __init__(self, plain: Function) -> None:
        super().__init__(plain, self.replay, GraphTrust("CUDA graphs", "graphs"))
        self.graphs: dict[Any, tuple[graphs.Graph, list[Any]]] = {}  # each with the gradients that it writes
        self.last: Any = None  # the graph whose gradients the weights have
        self.captures = 0
        self.optimizer: Any = None
        self.device = torch.device("cpu")

    def is_due(self, inputs: tuple[Any, ...], parts: list[Any]) -> bool:
        if self.trust.watch.sees_change(parts):
            self.graphs.clear()
        self.optimizer = next((part for part in parts if isinstance(part, torch.optim.Optimizer)), None)
        self.leaves, self.structure = tree_flatten(inputs)
        self.layout = tuple(map(layout_of, self.leaves)), names_in(inputs)
        self.trust.calls[None] += 1
        calls = self.trust.calls[None]
        return self.layout not in self.graphs or calls in CHECKED_CALLS or (calls <= FIRST_ACTS and not self.optimizer)

    def prepare(self, inputs: tuple[Any, ...], parts: list[Any], calls: Calls) -> None:
        assert isinstance(self.trust, GraphTrust)
        self.trust.refuse_edits(calls)
        if self.optimizer and not is_fused_adam(self.optimizer):
            raise Declined("the optimiser is not the lesson's fused Adam")
        self.last = None
        if self.layout in self.graphs:
            return
        self.captures += 1
        if self.captures > MOST_CAPTURES:
            raise Declined("the network, its settings or the shapes of its inputs keep changing")
        self.device = next(parts[0].parameters()).device
        blank = [torch.zeros_like(x) for x in self.tensors()]  # other inputs than it is compared on
        graph = graphs.Graph(self.captured, tuple(blank), self.device)
        self.graphs[self.layout] = graph, [weight.grad for weight in self.weights()]

    def weights(self) -> list[Tensor]:
        return [weight for group in self.groups() for weight in group["params"]]

    def groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups if self.optimizer else []

    def tensors(self) -> list[Tensor]:
        """What may differ from call to call, on the device: the inputs' tensors and numbers, and then the rates."""
        values = [*filter(is_variable, self.leaves), *(group["lr"] for group in self.groups())]
        return [self.on_device(x) for x in values]

    def on_device(self, x: Any) -> Tensor:
        if isinstance(x, Tensor):
            return x.to(self.device, non_blocking=True)
        return torch.full((), float(x), device=self.device)

    def captured(self, *tensors: Tensor) -> Any:
        given = iter(tensors)
        inputs = tree_unflatten([next(given) if is_variable(x) else x for x in self.leaves], self.structure)
        with ExitStack() as modes:
            modes.enter_context(self.device)  # a core may make its blank state without naming a device
            if self.optimizer:
                modes.enter_context(capturable(self.optimizer, list(given)))
                modes.enter_context(tf32_from_backward_pass())
            else:
                modes.enter_context(torch.no_grad())
            return self.plain(*inputs)

    def replay(self, *inputs: Any) -> Any:
        graph, gradients = self.graphs[self.layout]
        outputs = graph(*self.tensors())
        if self.last is not graph:
            self.last = graph
            for weight, gradient in zip(self.weights(), gradients):
                weight.grad = gradient
        return outputs


def is_variable(x: Any) -> bool:
    return isinstance(x, (Tensor, int, float))


def names_in(inputs: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(name for x in inputs if isinstance(x, dict) for name in x)


def layout_of(x: Any) -> Any:
    """What a graph takes as fixed."""
    if isinstance(x, Tensor):
        return x.shape, x.dtype
    if isinstance(x, torch.optim.Optimizer):
        return repr([[group[name] for name in x.defaults if name != "lr"] for group in x.param_groups])
    if is_dataclass(x):
        return repr([*vars(x).values()])
    return None if is_variable(x) else id(x)


def is_fused_adam(optimizer: Any) -> bool:
    """Fused Adam counts its steps on the device, so its state is the same with and without graphs."""
    return isinstance(optimizer, torch.optim.Adam) and all(group.get("fused") for group in optimizer.param_groups)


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
