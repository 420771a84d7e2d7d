"""Mamba's causal convolution and its SiLU as a fused CPU kernel, a drop-in for `ppo_mamba.causal_conv`.

    z_t = bias + Σ_s tap_{s-t} x_s,  over the steps s from t - K + 1 to t that belong to t's episode
    y_t = z_t σ(z_t)

Shapes: B batch, T time, E channels, K taps.

Steps before x have s < 0. They are the K - 1 rows of `past`, the oldest first. The last tap weighs the current step.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .numba_common import ONE, Array, call, check_inputs, empty, kernel, sigmoid, zeros
from .products import transposed
from .simd import LANES, load, store


@kernel
def conv_forward(x: Array, past: Array, weight: Array, bias: Array, starts: Array) -> tuple[Array, ...]:
    """y, the next `past`, and z for the backward pass."""
    (batch, T, E), K = x.shape, weight.shape[2]
    taps = transposed(weight.reshape(E, K))
    y, next_past, z = empty(x.shape), zeros(past.shape), empty(x.shape)
    for b in range(batch):
        first = -K  # where the episode began
        for t in range(T):
            first = t if starts[b, t] else first
            for e in range(0, E, LANES):
                mixed = load(bias, (e,))
                for s in range(max(first, t - K + 1), t + 1):
                    source = load(past, (b, s + K - 1, e)) if s < 0 else load(x, (b, s, e))
                    mixed += load(taps, (s - t + K - 1, e)) * source
                store(z, (b, t, e), mixed)
                store(y, (b, t, e), mixed * sigmoid(mixed))
        for s in range(max(first, T - K + 1), T):
            for e in range(0, E, LANES):
                source = load(past, (b, s + K - 1, e)) if s < 0 else load(x, (b, s, e))
                store(next_past, (b, s - T + K - 1, e), source)
    return y, next_past, z


@kernel
def conv_backward(
    x: Array, past: Array, weight: Array, starts: Array, z: Array, dy: Array, dnext_past: Array
) -> tuple[Array, ...]:
    """Gradients of x, past, weight and bias: the same loops, with each product read the other way."""
    (batch, T, E), K = x.shape, weight.shape[2]
    taps = transposed(weight.reshape(E, K))
    dsteps, dtaps, dbias = zeros((batch, K - 1 + T, E)), zeros(taps.shape), zeros((E,))  # dsteps: of past, then x
    for b in range(batch):
        first = -K
        for t in range(T):
            first = t if starts[b, t] else first
            for e in range(0, E, LANES):
                mixed = load(z, (b, t, e))
                gate = sigmoid(mixed)
                dz = load(dy, (b, t, e)) * gate * (ONE + mixed * (ONE - gate))
                store(dbias, (e,), load(dbias, (e,)) + dz)
                for s in range(max(first, t - K + 1), t + 1):
                    step, tap = (b, s + K - 1, e), (s - t + K - 1, e)
                    source = load(past, step) if s < 0 else load(x, (b, s, e))
                    store(dsteps, step, load(dsteps, step) + dz * load(taps, tap))
                    store(dtaps, tap, load(dtaps, tap) + dz * source)
        for s in range(max(first, T - K + 1), T):
            for e in range(0, E, LANES):
                step = b, s + K - 1, e
                store(dsteps, step, load(dsteps, step) + load(dnext_past, (b, s - T + K - 1, e)))
    return dsteps[:, K - 1 :], dsteps[:, : K - 1], transposed(dtaps).reshape(weight.shape), dbias


class Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, past: Tensor, weight: Tensor, bias: Tensor, starts: Tensor) -> tuple[Tensor, ...]:
        x = x.contiguous()  # one copy serves both passes
        y, next_past, z = call(conv_forward, x, past, weight, bias, starts)
        ctx.save_for_backward(x, past, weight, starts, z)
        return y, next_past

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dnext_past: Tensor) -> tuple[Tensor | None, ...]:
        return *call(conv_backward, *ctx.saved_tensors, dy, dnext_past), None


def causal_conv(conv: Any, x: Tensor, past: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """A depthwise nn.Conv1d; x [B, T, E]; past [B, K - 1, E]; starts [B, T] -> y [B, T, E], the next past."""
    (batch, T, E), (K,) = x.shape, conv.kernel_size
    inputs = x, past, conv.weight, conv.bias, starts
    shapes = (batch, T, E), (batch, K - 1, E), (E, 1, K), (E,), (batch, T)
    check_inputs("x, past, weight, bias and starts", inputs, shapes)
    y, past = Conv.apply(*inputs) if torch.is_grad_enabled() else call(conv_forward, *inputs)[:2]
    return y, past
