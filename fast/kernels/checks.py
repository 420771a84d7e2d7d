"""Compares a kernel with the script's own code before anything trains on it.

The drift meter cannot stand in for this: it sees no backward pass, and no fault that acting and training share.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

TOLERANCE = 3e-5  # of a result's largest entry: well above float32's rounding, and below TF32's


def noise(shapes: Sequence[Sequence[int]], seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)  # the global one belongs to the run
    return [torch.randn(shape, generator=generator) for shape in shapes]


def example_starts(length: int) -> Tensor:
    """Three sequences: one never resets, one at its first step, and one a few times."""
    return torch.tensor([[t in times for t in range(length)] for times in ([], [0], [9, 10, 32, 67])])


def with_gradients(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, and the gradients of a random weighting of them, on the CPU."""
    weights = [x.to(outputs[0]) for x in noise([output.shape for output in outputs], seed=1)]
    return [tensor.detach().cpu() for tensor in (*outputs, *torch.autograd.grad(outputs, leaves, weights))]


def compare(name: str, ours: Tensor, theirs: Tensor) -> None:
    if ours.shape != theirs.shape:
        raise ArithmeticError(f"{name} has shape {tuple(ours.shape)}, not {tuple(theirs.shape)}")
    error = float((ours - theirs).abs().max() / theirs.abs().max()) if ours.numel() else 0
    if not error <= TOLERANCE:  # NaN fails too
        raise ArithmeticError(f"{name} differs from the plain code's by a relative {error:.1e}")


@torch.inference_mode(False)  # gradients are on here, whatever the caller's mode
def checked(name: str, kernel: Any, plain: Any, results: Callable[[Any], list[Tensor]]) -> Any:
    """`kernel` if it gives the same `results` as `plain`, and otherwise None, with a warning. This also compiles it."""
    try:
        for ours, theirs in zip(results(kernel), results(plain), strict=True):
            compare("a result", ours, theirs)
    except Exception as error:  # compilers raise all kinds
        print(f"warning: the {name} kernel failed its start-up check ({error}); using plain torch", file=sys.stderr)
        return None
    return kernel
