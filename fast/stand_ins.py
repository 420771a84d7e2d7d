"""What `faster` returns: a function that runs an equal while that is trusted, and otherwise the script's own code."""

from collections.abc import Callable
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from . import tracing
from .trust import Results, Trust

Function = Callable[..., Any]
SAMPLED_ROWS = 4  # of a kernel's batch; on all of them, the plain code might not fit in memory


class StandIn:
    def __init__(self, plain: Function, equal: Function, trust: Trust) -> None:
        self.plain = plain
        self.equal = equal
        self.trust = trust

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a network, such as a target, earns its own trust."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), trust=copy(self.trust))
        twin.trust.calls = type(self.trust.calls)()
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled network holds the plain code."""
        return copy, (self.plain,)


class Kernel(StandIn):
    """For a function of tensors, which changes nothing. Its outputs and its gradients are compared.

    `suits` says whether the kernel takes some inputs. `shared` are the places of those that have no batch axis.
    """

    def __init__(self, plain: Function, equal: Function, trust: Trust, suits: Function, shared: tuple[int, ...] = ()):
        super().__init__(plain, equal, trust)
        self.suits = suits
        self.shared = shared

    def __call__(self, *inputs: Any) -> Any:
        if not (self.trust.holds and self.suits(*inputs)):
            return self.plain(*inputs)
        modules = [x for x in inputs if isinstance(x, nn.Module)]
        if self.trust.is_due(modules, torch.is_grad_enabled()):
            self.trust.examine_aside(
                modules,
                lambda: self.results(self.plain, inputs, modules),
                lambda: self.results(self.equal, inputs, modules),
            )
        return self.equal(*inputs) if self.trust.holds else self.plain(*inputs)

    def results(self, function: Function, inputs: tuple[Any, ...], modules: list[nn.Module]) -> Results:
        sample = [x if n in self.shared else tree_map_only(Tensor, first_rows, x) for n, x in enumerate(inputs)]
        sample = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), sample)
        sources = [*tree_leaves(sample), *(weight for module in modules for weight in module.parameters())]
        return with_gradients(tree_leaves(function(*sample)), sources)


def with_gradients(outputs: list[Tensor], sources: list[Any]) -> Results:
    """The outputs, and the gradients of a random sum of them."""
    results = [("an output", x) for x in outputs]
    sources = [x for x in sources if isinstance(x, Tensor) and x.requires_grad]
    if torch.is_grad_enabled() and sources:
        total = torch.stack([(x * torch.randn(x.shape).to(x)).sum() for x in outputs]).sum()
        gradients = torch.autograd.grad(total, sources, materialize_grads=True)
        results += [("a gradient", x) for x in gradients]
    return results


def first_rows(x: Tensor) -> Tensor:
    return x[:SAMPLED_ROWS]


class Stepping(StandIn):
    """For a function that takes a step of the optimisers among its inputs.

    To examine a call, the plain code does it first. Then that is undone, and the equal does the same.
    """

    def __call__(self, *inputs: Any) -> Any:
        if not self.trust.holds:
            return self.plain(*inputs)
        parts = parts_among(inputs)
        return self.examine(inputs, parts) if self.is_due(inputs, parts) else self.equal(*inputs)

    def is_due(self, inputs: tuple[Any, ...], parts: list[Any]) -> bool:
        return self.trust.is_due(parts)

    def prepare(self, inputs: tuple[Any, ...], parts: list[Any], calls: tracing.Calls) -> None:
        """Before the equal is compared. It may raise `Declined`, and whatever it does to the weights is undone."""

    def examine(self, inputs: tuple[Any, ...], parts: list[Any]) -> Any:
        before = Snapshot(parts)
        with tracing.traced() as calls:
            results = [self.plain(*inputs)]
        theirs = before.effects(results[0])
        after = Snapshot(parts)

        def run_equal() -> Results:
            before.restore()
            self.prepare(inputs, parts, calls)
            before.restore()
            results.append(self.equal(*inputs))
            return before.effects(results[-1])

        self.trust.examine(parts, calls, theirs, run_equal)
        if self.trust.holds:
            return results[-1]
        after.restore()
        return results[0]


def parts_among(inputs: tuple[Any, ...]) -> list[Any]:
    """The networks and the optimisers, also those in a dict."""
    flat = [part for x in inputs for part in (x.values() if isinstance(x, dict) else (x,))]
    return [x for x in flat if isinstance(x, (nn.Module, torch.optim.Optimizer))]


class Snapshot:
    """Of some networks and their optimisers, and of torch's random numbers."""

    def __init__(self, parts: list[Any]) -> None:
        networks = [part for part in parts if isinstance(part, nn.Module)]
        self.optimizers = [part for part in parts if isinstance(part, torch.optim.Optimizer)]
        self.device = next(networks[0].parameters()).device
        learning = networks if self.optimizers else []
        self.weights = [weight for network in learning for weight in network.parameters()]
        self.buffers = [buffer for network in learning for buffer in network.buffers()]
        self.saved = {x: x.detach().clone() for x in self.tensors()}
        self.gradients = [weight.grad for weight in self.weights]
        self.cpu_generator = torch.get_rng_state()
        self.gpu_generator = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None

    def states(self) -> list[dict[str, Any]]:
        return [state for optimizer in self.optimizers for state in optimizer.state.values()]

    def tensors(self) -> list[Tensor]:
        return self.weights + self.buffers + [x for x in tree_leaves(self.states()) if isinstance(x, Tensor)]

    def earlier(self, x: Tensor) -> Tensor:
        """An optimiser's state that is new since then counts as zeros, which is how Adam's begins."""
        return self.saved[x] if x in self.saved else torch.zeros_like(x)

    def restore(self) -> None:
        """In place, since a graph holds addresses."""
        for x in self.tensors():
            x.detach().copy_(self.earlier(x))
        for weight, gradient in zip(self.weights, self.gradients):
            weight.grad = gradient
        torch.set_rng_state(self.cpu_generator)
        if self.gpu_generator is not None:
            torch.cuda.set_rng_state(self.gpu_generator, self.device)

    def effects(self, returned: Any) -> Results:
        """What a call since then has done."""
        if not self.optimizers:
            return [("an output", x) for x in tree_leaves(returned)]
        means = [state["exp_avg"] for state in self.states() if "exp_avg" in state]
        return [
            ("the step", flat([x.detach() - self.earlier(x) for x in self.weights])),
            ("the gradient", flat([x - self.earlier(x) for x in means])),
            ("the loss", flat(tree_leaves(returned))),
        ]


def flat(values: list[Any]) -> Tensor:
    return torch.cat([torch.as_tensor(x).detach().flatten() for x in values]) if values else torch.zeros(0)
