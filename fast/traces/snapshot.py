"""Lets work on the side leave no mark on the run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .reads import Reads


class Snapshot:
    """Of all that a function which only computes on tensors can change, and of the optimisers' rates."""

    def __init__(self, reads: Reads, slots: list[tuple[Any, str]]) -> None:
        self.copies = [(x.data, x.detach().clone()) for x in reads.tensors if 0 not in x.stride()]
        self.gradients = [(x, x.grad) for x in reads.weights if x.is_leaf]
        self.copies += [(gradient.data, gradient.clone()) for _, gradient in self.gradients if gradient is not None]
        self.held = [(table, name, table[name]) for table, name in reads.slots + slots]
        self.rates = [(group, "lr", group["lr"]) for x in reads.optimizers for group in x.param_groups]
        self.generator = torch.get_rng_state()

    def changed_rate(self) -> str | None:
        return "a learning rate" if any(group[key] != rate for group, key, rate in self.rates) else None

    def restore(self) -> None:
        with torch.inference_mode():  # in which any tensor may be written
            for x, copy in self.copies:
                x.copy_(copy)
        for weight, gradient in self.gradients:
            weight.grad = gradient
        for table, name, value in self.held + self.rates:
            table[name] = value
        torch.set_rng_state(self.generator)

    @contextmanager
    def restored_after(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.restore()
