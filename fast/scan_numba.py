"""Mamba's selective scan as a fused CPU kernel, a drop-in for `ppo_mamba.selective_scan`.

    decay_t = exp(delta_t A), or 0 where an episode starts
    h_t     = decay_t h_{t-1} + B_t delta_t x_t
    y_t     = Σ_n C_t h_t

Shapes: B batch, T time, N state size, E channels, W channels in one block.

Autograd would keep all the states, [B, T, N, E]. Here the forward pass keeps none, and the backward pass
recomputes them, [T, W] at a time, which fits in the cache (Gu and Dao 2023, section 3.3, do so on a GPU).
"""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor
from torch.autograd.function import once_differentiable

from .numba_common import Array, call, check_inputs, exp, kernel

BLOCK = 128  # channels that the backward pass handles at a time


@kernel
def scan_forward(x: Array, delta: Array, A: Array, B: Array, C: Array, h0: Array, starts: Array) -> tuple[Array, Array]:
    """The outputs and the last state. Only the current state is ever held."""
    batch, T, E = x.shape
    y, h = np.zeros_like(x), h0.copy()
    for b in range(batch):
        for t in range(T):
            keep = float32(not starts[b, t])
            for n in range(len(A)):
                B_t, C_t = B[b, t, n], C[b, t, n]
                for e in range(E):
                    decay = keep * exp(delta[b, t, e] * A[n, e])
                    state = decay * h[b, n, e] + B_t * delta[b, t, e] * x[b, t, e]
                    h[b, n, e] = state
                    y[b, t, e] += C_t * state
    return y, h


@kernel
def block_backward(
    x: Array, delta: Array, A: Array, B: Array, C: Array, h0: Array, starts: Array, dy: Array, dh: Array
) -> tuple[Array, ...]:
    """Gradients for one sequence and one block: x, delta, dy [T, W]; A, h0, dh [N, W]; B, C [T, N]; starts [T]."""
    T, W = x.shape
    u = delta * x
    du, ddelta, dA, dh = np.zeros_like(x), np.zeros_like(x), np.zeros_like(A), dh.copy()
    dB, dC = np.empty_like(B), np.empty_like(C)
    # Reading row t of one array and writing row t + 1 would fail LLVM's overlap check and run without SIMD.
    h, h_before, decay = h0.copy(), np.empty_like(x), np.empty_like(x)
    for n in range(len(A)):
        for t in range(T):  # replay the forward pass
            keep, B_t, dC_t = float32(not starts[t]), B[t, n], float32(0)
            for e in range(W):
                decay[t, e] = keep * exp(delta[t, e] * A[n, e])
                h_before[t, e] = h[n, e]
                h[n, e] = decay[t, e] * h_before[t, e] + B_t * u[t, e]
                dC_t += dy[t, e] * h[n, e]
            dC[t, n] = dC_t
        for t in range(T - 1, -1, -1):  # carry dh back through it
            B_t, C_t, dB_t = B[t, n], C[t, n], float32(0)
            for e in range(W):
                dstate = dh[n, e] + C_t * dy[t, e]
                dB_t += dstate * u[t, e]
                du[t, e] += dstate * B_t
                dh[n, e] = dstate * decay[t, e]
                dexponent = dh[n, e] * h_before[t, e]
                ddelta[t, e] += dexponent * A[n, e]
                dA[n, e] += dexponent * delta[t, e]
            dB[t, n] = dB_t
    return du * delta, ddelta + du * x, dA, dB, dC, dh


def scan_backward(
    x: Array, delta: Array, A: Array, B: Array, C: Array, h0: Array, starts: Array, dy: Array, dh: Array
) -> tuple[Array, ...]:
    """Gradients of the six float inputs, given those of y and of the last h, summed block by block."""
    batch, _, E = x.shape
    dx, ddelta, dA, dB, dC, dh0 = grads = tuple(np.zeros_like(array) for array in (x, delta, A, B, C, h0))
    for b in range(batch):
        for first in range(0, E, BLOCK):
            w = slice(first, first + BLOCK)
            block = x[b, :, w], delta[b, :, w], A[:, w], B[b], C[b], h0[b, :, w], starts[b], dy[b, :, w], dh[b, :, w]
            totals = dx[b, :, w], ddelta[b, :, w], dA[:, w], dB[b], dC[b], dh0[b, :, w]
            for total, part in zip(totals, block_backward(*map(np.ascontiguousarray, block))):
                total += part
    return grads


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs)
        return call(scan_forward, *inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dh: Tensor) -> tuple[Tensor | None, ...]:
        return *call(scan_backward, *ctx.saved_tensors, dy, dh), None


def selective_scan(
    x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, h: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    """x, delta [B, T, E]; A [N, E]; B, C [B, T, N]; h [B, N, E]; starts [B, T] -> y [B, T, E], last h [B, N, E]."""
    inputs = x, delta, A, B, C, h, starts
    (batch, T, E), N = x.shape, A.shape[0]
    shapes = (batch, T, E), (batch, T, E), (N, E), (batch, T, N), (batch, T, N), (batch, N, E), (batch, T)
    check_inputs("x, delta, A, B, C, h and starts", inputs, shapes)
    y, h = Scan.apply(*inputs) if torch.is_grad_enabled() else call(scan_forward, *inputs)
    return y, h
