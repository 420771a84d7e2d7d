"""Large linear layers on oneDNN.

PyTorch multiplies float32 matrices with MKL, which leaves AVX-512 unused on AMD processors. oneDNN ships with PyTorch
too and uses it. The arithmetic is the same float32; only the order of the sums differs.
"""

import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# For less than this, the call costs more than it saves.
LEAST_WEIGHTS = 2**13
LEAST_PRODUCTS = 2**21


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x weightᵀ + bias"""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.flatten(0, -2).contiguous()
        return (
            product(rows, weight.T).view(x.shape) if for_x else None,
            product(rows.T, x.flatten(0, -2).contiguous().T) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear, on oneDNN if it is large enough."""
    if x.numel() * weight.shape[0] >= LEAST_PRODUCTS and x.is_cpu and x.dtype == torch.float32 and x.ndim > 1:
        if x.ndim == 2:
            return Product.apply(x, weight, bias)
        # For more axes oneDNN would return a view, and autograd lets nothing change a Function's view in place.
        return Product.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])
    return nn.functional.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


@cache
def pays_here() -> bool:
    """Whether this is an AMD processor with AVX-512. Timing both would choose better, but not the same way each run."""
    vendor = platform.processor()
    with suppress(OSError):
        vendor = Path("/proc/cpuinfo").read_text()
    return "AuthenticAMD" in vendor and torch.backends.cpu.get_cpu_capability() == "AVX512"


def works() -> bool:
    """The operator is not public, so check it on a small product before trusting it."""
    x, weight = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(3, 4).T
    with suppress(AttributeError, RuntimeError):
        return torch.equal(product(x, weight), x @ weight.T)
    return False


def suits(layer: nn.Linear) -> bool:
    return layer.weight.numel() >= LEAST_WEIGHTS and pays_here() and works()
