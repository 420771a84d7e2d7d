"""RMSNorm in one pass each way. On the CPU, PyTorch makes it of some twenty operations.

    y = weight ⊙ s x,    s = 1 / √(mean(x²) + ε)

Shapes: B rows, D features.
"""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .numba_common import ONE, Array, empty, kernel, zeros
from .products import array
from .simd import LANES, full, load, store, total


@kernel
def scale_of(x: Array, b: int, epsilon: float) -> Any:
    squares, D = full(0), x.shape[1]
    for j in range(0, D, LANES):
        squares += load(x, (b, j)) * load(x, (b, j))
    return ONE / np.sqrt(total(squares) / float32(D) + float32(epsilon))


@kernel
def rms_norm(x: Array, weight: Array, epsilon: float) -> Array:
    y = empty(x.shape)
    for b in range(len(x)):
        scale = scale_of(x, b, epsilon)
        for j in range(0, x.shape[1], LANES):
            store(y, (b, j), load(x, (b, j)) * scale * load(weight, (j,)))
    return y


@kernel
def rms_norm_backward(x: Array, weight: Array, epsilon: float, dy: Array) -> tuple[Array, Array]:
    """With g = weight ⊙ dy, the input's gradient is s g - s³ x mean(g ⊙ x)."""
    dx, dweight, D = empty(x.shape), zeros(weight.shape), x.shape[1]
    for b in range(len(x)):
        scale, along = scale_of(x, b, epsilon), full(0)
        for j in range(0, D, LANES):
            product = load(dy, (b, j)) * load(x, (b, j))
            along += product * load(weight, (j,))
            store(dweight, (j,), load(dweight, (j,)) + product * scale)
        shrink = total(along) / float32(D) * scale * scale
        for j in range(0, D, LANES):
            store(dx, (b, j), (load(dy, (b, j)) * load(weight, (j,)) - load(x, (b, j)) * shrink) * scale)
    return dx, dweight


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return torch.from_numpy(rms_norm(array(x).reshape(-1, len(weight)), array(weight), epsilon).reshape(x.shape))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = map(array, ctx.saved_tensors)
        dx, dweight = rms_norm_backward(
            x.reshape(-1, len(weight)), weight, ctx.epsilon, array(dy).reshape(-1, len(weight))
        )
        return torch.from_numpy(dx.reshape(x.shape)), torch.from_numpy(dweight), None


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and x.dtype == self.weight.dtype == torch.float32 and x.shape[-1:] == self.weight.shape):
            return super().forward(x)
        return Norm.apply(x, self.weight, float(self.eps or 0))


def suits(layer: nn.RMSNorm) -> bool:
    return layer.elementwise_affine and layer.eps is not None and layer.weight.ndim == 1
