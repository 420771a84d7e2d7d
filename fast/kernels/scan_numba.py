"""The scans of Mamba and Mamba-2 as a fused CPU kernel: drop-ins for `selective_scan` and `chunked_scan`.

    decay_t = exp(delta_t A), or 0 where an episode starts
    h_t     = decay_t h_{t-1} + B_t delta_t x_t
    y_t     = Σ_n C_t h_t

Shapes: B batch, T time, N state size, E channels, H heads of P channels. A is [N, E], or [1, E] for Mamba-2, where
all of a channel's states decay alike.

Autograd would keep all the states, [B, T, N, E]. Here the forward pass keeps none, and the backward pass recomputes
them for one vector of channels at a time, which fits in the cache (Gu and Dao 2023, section 3.3, do so on a GPU).
"""

from typing import Any

import torch
from numpy import float32
from torch import Tensor
from torch.autograd.function import once_differentiable

from .numba_common import Array, call, check_inputs, empty, exp, kernel, zeros
from .simd import LANES, full, load, store, total


@kernel
def scan_forward(x: Array, delta: Array, A: Array, B: Array, C: Array, h0: Array, starts: Array) -> tuple[Array, Array]:
    """The outputs and the last state. Only the current state is ever held."""
    (batch, T, E), N = x.shape, h0.shape[1]
    y, h = empty(x.shape), empty(h0.shape)
    for b in range(batch):
        for t in range(T):
            keep, before = float32(not starts[b, t]), h if t else h0
            for e in range(0, E, LANES):
                step, read, decay = load(delta, (b, t, e)), full(0), full(0)
                written = step * load(x, (b, t, e))
                for n in range(N):
                    if n < len(A):
                        decay = keep * exp(step * load(A, (n, e)))
                    state = decay * load(before, (b, n, e)) + B[b, t, n] * written
                    store(h, (b, n, e), state)
                    read += C[b, t, n] * state
                store(y, (b, t, e), read)
    return y, h


@kernel
def scan_backward(
    x: Array, delta: Array, A: Array, B: Array, C: Array, h0: Array, starts: Array, dy: Array, dh: Array
) -> tuple[Array, ...]:
    """Gradients of the six float inputs, given those of y and of the last h."""
    (batch, T, E), N, rates = x.shape, h0.shape[1], len(A)
    dx, ddelta, dA, dh0 = empty(x.shape), empty(x.shape), zeros(A.shape), empty(h0.shape)
    dB, dC = empty(B.shape), empty(C.shape)
    states, decays, carried = empty((T + 1, N, LANES)), empty((T, rates, LANES)), empty((N, LANES))
    for b in range(batch):
        dB_lanes, dC_lanes = zeros((T, N, LANES)), zeros((T, N, LANES))  # summing across lanes is slow, so it waits
        for e in range(0, E, LANES):
            for n in range(N):
                store(states, (0, n, 0), load(h0, (b, n, e)))
                store(carried, (n, 0), load(dh, (b, n, e)))
            for t in range(T):  # replay the forward pass
                keep, step, dread = float32(not starts[b, t]), load(delta, (b, t, e)), load(dy, (b, t, e))
                written, decay = step * load(x, (b, t, e)), full(0)
                for n in range(N):
                    if n < rates:
                        decay = keep * exp(step * load(A, (n, e)))
                        store(decays, (t, n, 0), decay)
                    state = decay * load(states, (t, n, 0)) + B[b, t, n] * written
                    store(states, (t + 1, n, 0), state)
                    store(dC_lanes, (t, n, 0), load(dC_lanes, (t, n, 0)) + dread * state)
            for t in range(T - 1, -1, -1):  # carry the state's gradient back through it
                step, x_t, dread = load(delta, (b, t, e)), load(x, (b, t, e)), load(dy, (b, t, e))
                written, dwritten, dstep, dexponent = step * x_t, full(0), full(0), full(0)
                for n in range(N - 1, -1, -1):
                    dstate = load(carried, (n, 0)) + C[b, t, n] * dread
                    store(dB_lanes, (t, n, 0), load(dB_lanes, (t, n, 0)) + dstate * written)
                    dwritten += dstate * B[b, t, n]
                    dstate *= load(decays, (t, min(n, rates - 1), 0))
                    store(carried, (n, 0), dstate)
                    dexponent += dstate * load(states, (t, n, 0))
                    if n < rates:  # all the states that share this rate have been added up
                        dstep += dexponent * load(A, (n, e))
                        store(dA, (n, e), load(dA, (n, e)) + dexponent * step)
                        dexponent = full(0)
                store(dx, (b, t, e), dwritten * step)
                store(ddelta, (b, t, e), dstep + dwritten * x_t)
            for n in range(N):
                store(dh0, (b, n, e), load(carried, (n, 0)))
        for t in range(T):
            for n in range(N):
                dB[b, t, n], dC[b, t, n] = total(load(dB_lanes, (t, n, 0))), total(load(dC_lanes, (t, n, 0)))
    return dx, ddelta, dA, dB, dC, dh0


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
    (batch, T, E), N = x.shape, B.shape[-1]
    rates = 1 if len(A) == 1 else N
    shapes = (batch, T, E), (batch, T, E), (rates, E), (batch, T, N), (batch, T, N), (batch, N, E), (batch, T)
    check_inputs("x, delta, A, B, C, h and starts", inputs, shapes)
    y, h = Scan.apply(*inputs) if torch.is_grad_enabled() else call(scan_forward, *inputs)
    return y, h


def head_scan(
    x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, h: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    """x [B, T, H, P]; delta [B, T, H]; A [H]; B, C [B, T, N]; h [B, H, N, P] -> y [B, T, H, P], the last h."""
    heads = x.shape[2:]
    delta, A = delta[..., None].expand(x.shape).flatten(2), A[:, None].expand(heads).reshape(1, -1)
    y, h = selective_scan(x.flatten(2), delta, A, B, C, h.transpose(1, 2).flatten(2), starts)
    return y.unflatten(2, heads), h.unflatten(2, heads).transpose(1, 2)
