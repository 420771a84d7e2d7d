"""GTrXL's gate, with its elementwise work in two kernels each way instead of some thirty operations.

    r = σ(y_r + x_r)    z = σ(y_z + x_z - bias)    h = tanh(y_h + U (r ⊙ x))    result = x + z ⊙ (h - x)

Shapes: M steps, D features. from_y is [M, 3, D] and holds y_r, y_z and y_h; from_x is [M, 2, D].
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .numba_common import ONE, Array, call, empty, kernel, sigmoid, tanh, zeros
from .rnn_numba import linear
from .simd import LANES, load, store


@kernel
def reset(x: Array, from_y: Array, from_x: Array) -> tuple[Array, Array]:
    """r, and r ⊙ x"""
    r, product = empty(x.shape), empty(x.shape)
    for m in range(len(x)):
        for j in range(0, x.shape[1], LANES):
            gate = sigmoid(load(from_y, (m, 0, j)) + load(from_x, (m, 0, j)))
            store(r, (m, j), gate)
            store(product, (m, j), gate * load(x, (m, j)))
    return r, product


@kernel
def blend(x: Array, from_y: Array, from_x: Array, from_reset: Array, bias: Array) -> tuple[Array, Array, Array]:
    """z, h and the result"""
    z, h, result = empty(x.shape), empty(x.shape), empty(x.shape)
    for m in range(len(x)):
        for j in range(0, x.shape[1], LANES):
            gate = sigmoid(load(from_y, (m, 1, j)) + load(from_x, (m, 1, j)) - load(bias, (j,)))
            new, old = tanh(load(from_y, (m, 2, j)) + load(from_reset, (m, j))), load(x, (m, j))
            store(z, (m, j), gate)
            store(h, (m, j), new)
            store(result, (m, j), old + gate * (new - old))
    return z, h, result


@kernel
def blend_backward(x: Array, z: Array, h: Array, dresult: Array) -> tuple[Array, Array, Array]:
    """The gradients of x so far, of from_y but for y_r, and of the bias."""
    dx, dfrom_y, dbias = empty(x.shape), empty((len(x), 3, x.shape[1])), zeros(x.shape[1:])
    for m in range(len(x)):
        for j in range(0, x.shape[1], LANES):
            d, gate, new = load(dresult, (m, j)), load(z, (m, j)), load(h, (m, j))
            dgate = d * (new - load(x, (m, j))) * gate * (ONE - gate)
            store(dx, (m, j), d * (ONE - gate))
            store(dfrom_y, (m, 1, j), dgate)
            store(dfrom_y, (m, 2, j), d * gate * (ONE - new * new))
            store(dbias, (j,), load(dbias, (j,)) - dgate)
    return dx, dfrom_y, dbias


@kernel
def reset_backward(x: Array, r: Array, dproduct: Array, dx: Array, dfrom_y: Array) -> tuple[Array, Array]:
    for m in range(len(x)):
        for j in range(0, x.shape[1], LANES):
            d, gate = load(dproduct, (m, j)), load(r, (m, j))
            store(dx, (m, j), load(dx, (m, j)) + d * gate)
            store(dfrom_y, (m, 0, j), d * load(x, (m, j)) * gate * (ONE - gate))
    return dx, dfrom_y


class Gating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, W_y: Tensor, W_x: Tensor, U: Tensor, bias: Tensor) -> Tensor:
        from_y, from_x = linear(y, W_y).view(len(x), 3, -1), linear(x, W_x).view(len(x), 2, -1)
        r, product = call(reset, x, from_y, from_x)
        z, h, result = call(blend, x, from_y, from_x, linear(product, U), bias)
        ctx.save_for_backward(x, y, W_y, W_x, U, r, product, z, h)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dresult: Tensor) -> tuple[Tensor, ...]:
        x, y, W_y, W_x, U, r, product, z, h = ctx.saved_tensors
        dx, dfrom_y, dbias = call(blend_backward, x, z, h, dresult)
        dfrom_reset = dfrom_y[:, 2]
        dx, dfrom_y = call(reset_backward, x, r, linear(dfrom_reset, U.T), dx, dfrom_y)
        dfrom_x, dfrom_y = dfrom_y[:, :2].flatten(1), dfrom_y.flatten(1)
        dweights = (linear(d.T, inputs.T) for d, inputs in ((dfrom_y, y), (dfrom_x, x), (dfrom_reset, product)))
        return dx.add_(linear(dfrom_x, W_x.T)), linear(dfrom_y, W_y.T), *dweights, dbias


def gate(module: Any, x: Tensor, y: Tensor) -> Tensor:
    """`ppo_trxl.gated_update`."""
    if x.shape != y.shape:  # the kernels check no bounds
        raise ValueError(f"x and y have the shapes {tuple(x.shape)} and {tuple(y.shape)}")
    weights = module.from_y.weight, module.from_x.weight, module.from_reset_x.weight, module.bias
    return Gating.apply(x.flatten(0, -2), y.flatten(0, -2), *weights).view(x.shape)
