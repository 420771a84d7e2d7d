"""Mamba's causal convolution and its SiLU as a fused CPU kernel, a drop-in for `ppo_mamba.causal_conv`.

    z_t = bias + Σ_s tap_{s-t} x_s,  over the steps s from t - K + 1 to t that belong to t's episode
    y_t = z_t σ(z_t)

Shapes: B batch, T time, E channels, K taps.

Steps before x have s < 0. They are the rows of `past`, where Python's negative indices find them: past[b, -1] is
step -1. In the same way, taps[-1] weighs the current step.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import checks
from .numba_common import ONE, Array, call, check_inputs, kernel, sigmoid


@kernel
def conv_forward(x: Array, past: Array, weight: Array, bias: Array, starts: Array) -> tuple[Array, ...]:
    """y, the next `past`, and z for the backward pass."""
    taps = weight[:, 0].T.copy()  # [K, E]
    (batch, T, E), K = x.shape, len(taps)
    y, next_past, z = np.empty_like(x), np.zeros_like(past), np.empty_like(x)
    for b in range(batch):
        first = -K  # where the episode began
        for t in range(T):
            first = t if starts[b, t] else first
            for e in range(E):
                z[b, t, e] = bias[e]
            for s in range(max(first, t - K + 1), t + 1):
                source = past if s < 0 else x
                for e in range(E):
                    z[b, t, e] += taps[s - t - 1, e] * source[b, s, e]
            for e in range(E):
                y[b, t, e] = z[b, t, e] * sigmoid(z[b, t, e])
        for s in range(max(first, T - K + 1), T):
            source = past if s < 0 else x
            for e in range(E):
                next_past[b, s - T, e] = source[b, s, e]
    return y, next_past, z


@kernel
def conv_backward(
    x: Array, past: Array, weight: Array, starts: Array, z: Array, dy: Array, dnext_past: Array
) -> tuple[Array, ...]:
    """Gradients of x, past, weight and bias: the same loops, with each product read the other way."""
    taps = weight[:, 0].T.copy()
    (batch, T, E), K = x.shape, len(taps)
    dx, dpast, dtaps = np.zeros_like(x), np.zeros_like(past), np.zeros_like(taps)
    dbias, dz = np.zeros(E, x.dtype), np.empty(E, x.dtype)
    for b in range(batch):
        first = -K
        for t in range(T):
            first = t if starts[b, t] else first
            for e in range(E):
                gate = sigmoid(z[b, t, e])
                dz[e] = dy[b, t, e] * gate * (ONE + z[b, t, e] * (ONE - gate))
                dbias[e] += dz[e]
            for s in range(max(first, t - K + 1), t + 1):
                source, dsource = (past, dpast) if s < 0 else (x, dx)
                for e in range(E):
                    dsource[b, s, e] += dz[e] * taps[s - t - 1, e]
                    dtaps[s - t - 1, e] += dz[e] * source[b, s, e]
        for s in range(max(first, T - K + 1), T):
            dsource = dpast if s < 0 else dx
            for e in range(E):
                dsource[b, s, e] += dnext_past[b, s - T, e]
    return dx, dpast, dtaps.T[:, None], dbias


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


def pick(plain: Any) -> Any:
    """`causal_conv`, if it agrees with `plain`, the script's; otherwise `plain`."""

    def results(function: Any) -> list[Tensor]:
        shapes = (3, 12, 40), (3, 3, 40), (40, 1, 4), (40,)
        x, past, weight, bias = (tensor.requires_grad_() for tensor in checks.noise(shapes, seed=0))
        conv = SimpleNamespace(weight=weight, bias=bias, kernel_size=(4,))
        return checks.with_gradients(function(conv, x, past, checks.example_starts(12)), [x, past, weight, bias])

    return checks.checked("convolution", causal_conv, plain, results) or plain
