"""Notices, in a few microseconds, what a run changes between two comparisons of a faster path with the plain code."""

import sys
from collections.abc import Iterable, Mapping
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from .tracing import Called

MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Watch:
    """Over these networks and optimisers, and over the names of the functions that were called."""

    def __init__(self, parts: list[Any], calls: Iterable[Called] = ()) -> None:
        self.parts = parts
        self.modules = [module for part in parts if isinstance(part, nn.Module) for module in part.modules()]
        self.optimizers = [part for part in parts if isinstance(part, torch.optim.Optimizer)]
        self.weights = [weight for module in self.modules for weight in module.parameters(recurse=False)]
        self.hooks = hook_tables(self.modules, self.optimizers)
        self.bindings = [binding_of(called) for called in calls if not called.layer]
        self.bindings += [(vars(x), name) for x in self.modules for name, part in vars(x).items() if callable(part)]
        # These two are live views, so that `look` has no loop of Python's over the modules.
        self.attributes = [vars(x) for x in (*self.modules, *self.optimizers)]
        self.members = [table.values() for x in self.modules for table in (x._modules, x._parameters)]
        self.seen = self.look()

    def look(self) -> list[Any]:
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        return [
            *map(len, self.attributes),  # one more may hide a method
            *map(attrgetter("training"), self.modules),
            *map(id, chain.from_iterable(self.members)),
            *map(Tensor.data_ptr, self.weights),
            *map(attrgetter("requires_grad"), self.weights),
            *[state["exp_avg"].data_ptr() for state in states if "exp_avg" in state],
            *[id(group) for optimizer in self.optimizers for group in optimizer.param_groups],
            *[namespace.get(name) for namespace, name in self.bindings],
        ]

    def has_hooks(self) -> bool:
        on_gradients = map(attrgetter("_backward_hooks"), self.weights)
        after_gradients = map(attrgetter("_post_accumulate_grad_hooks"), self.weights)
        return any(self.hooks) or any(on_gradients) or any(after_gradients)

    def sees_change(self, parts: list[Any]) -> bool:
        return parts != self.parts or self.has_hooks() or self.look() != self.seen


def hook_tables(modules: list[nn.Module], optimizers: list[Any]) -> list[Any]:
    """The dicts in which torch keeps hooks on these, its global ones included."""
    tables = [getattr(module, name) for module in modules for name in MODULE_HOOKS]
    if modules:
        tables += [getattr(nn.modules.module, f"_global{name}") for name in MODULE_HOOKS]
    for optimizer in optimizers:
        home = sys.modules[torch.optim.Optimizer.__module__]
        tables += [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
        tables += [home._global_optimizer_pre_hooks, home._global_optimizer_post_hooks]
    return tables


def binding_of(called: Called) -> tuple[Mapping[str, Any], str]:
    """Where the function is looked up, and so where a patch of it would show."""
    owner, _, method = called.name.partition(".")
    if method and isinstance(called.names.get(owner), type):
        return vars(called.names[owner]), method
    return called.names, owner
