"""Attention over a sliding window as a fused CPU kernel, a drop-in for `ppo_trxl.banded_attention` in training.

Shapes: M = B H sequences, T time, W the window, d a head's size. Query t sees keys t to t + W, of W + T.

A block of queries multiplies all the keys that any of them sees, and each then reads its own band of that product.
Keys from before the episode have a bias of -∞, and are skipped, so a short episode costs little in a long window.
"""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor
from torch.autograd.function import once_differentiable

from .numba_common import ONE, Array, call, empty, exp, kernel, zeros
from .products import add_product, transposed
from .simd import LANES, full, highest, if_less, load, load_scores, store, total

BLOCK = 16  # queries


@kernel
def first_keys(bias: Array) -> Array:
    """For each block of queries, a place in the window before which none of them sees anything."""
    M, T, size = bias.shape
    firsts = np.full((M, -(-T // BLOCK)), size, np.intp)
    for m in range(M):
        for t in range(T):
            w = 0
            while w + LANES < size and highest(load_scores(bias, (m, t, w))) == -np.inf:
                w += LANES
            firsts[m, t // BLOCK] = min(firsts[m, t // BLOCK], w)
    return firsts


@kernel
def multiply(out: Array, x: Array, w: Array) -> None:
    for i in range(len(out)):
        for j in range(0, out.shape[1], LANES):
            store(out, (i, j), full(0))
    add_product(out, x, w)


@kernel
def attention_forward(q: Array, k: Array, v: Array, bias: Array) -> tuple[Array, ...]:
    """y [M, T, d]; and for the backward pass, the attention [M, T, W + 1], which is unset before `first_keys`."""
    (M, T, d), size = q.shape, bias.shape[2]
    y, shares, firsts, scale = zeros(q.shape), empty(bias.shape), first_keys(bias), ONE / np.sqrt(float32(d))
    scores, band = zeros((BLOCK, size + BLOCK + LANES)), zeros((BLOCK, size + BLOCK + LANES))
    for m in range(M):
        keys = transposed(k[m])
        for at in range(0, T, BLOCK):
            rows, first = min(BLOCK, T - at), firsts[m, at // BLOCK]
            last = size + rows - 1
            multiply(scores[:rows, first:last], q[m, at : at + rows], keys[:, at + first : at + last])
            for i in range(rows):
                t, top, mass = at + i, full(-np.inf), full(0)
                for w in range(first, size, LANES):
                    score = scale * load(scores, (i, i + w)) + load_scores(bias, (m, t, w))
                    top = if_less(top, score, score, top)
                    store(scores, (i, i + w), score)
                peak = highest(top)
                for w in range(first, size, LANES):
                    share = exp(load(scores, (i, i + w)) - peak)
                    mass += share
                    store(scores, (i, i + w), share)
                inverse = ONE / total(mass)
                for w in range(first, first + BLOCK, LANES):  # an earlier block's band may have begun further left
                    store(band, (i, w), full(0))
                for w in range(first, size, LANES):
                    share = inverse * load(scores, (i, i + w))
                    store(shares, (m, t, w), share)
                    store(band, (i, i + w), share)
            add_product(y[m, at : at + rows], band[:rows, first:last], v[m, at + first : at + last])
    return y, shares, firsts


@kernel
def attention_backward(q: Array, k: Array, v: Array, shares: Array, firsts: Array, dy: Array) -> tuple[Array, ...]:
    (M, T, d), size = q.shape, shares.shape[2]
    dq, dk, dv, dbias = zeros(q.shape), zeros(k.shape), zeros(v.shape), zeros(shares.shape)
    scale, shape = ONE / np.sqrt(float32(d)), (BLOCK, size + BLOCK + LANES)
    dshares, band, dband = zeros(shape), zeros(shape), zeros(shape)
    for m in range(M):
        values = transposed(v[m])
        for at in range(0, T, BLOCK):
            rows, first = min(BLOCK, T - at), firsts[m, at // BLOCK]
            last = size + rows - 1
            queries, keys = slice(at, at + rows), slice(at + first, at + last)
            multiply(dshares[:rows, first:last], dy[m, queries], values[:, keys])
            for i in range(rows):
                t, weighted = at + i, full(0)
                for w in range(first, size, LANES):
                    weighted += load(shares, (m, t, w)) * load(dshares, (i, i + w))
                mean = total(weighted)
                for w in range(first, first + BLOCK, LANES):
                    store(band, (i, w), full(0))
                    store(dband, (i, w), full(0))
                for w in range(first, size, LANES):
                    share = load(shares, (m, t, w))
                    dscore = share * (load(dshares, (i, i + w)) - mean)
                    store(dbias, (m, t, w), dscore)
                    store(band, (i, i + w), share)
                    store(dband, (i, i + w), scale * dscore)
            add_product(dq[m, queries], dband[:rows, first:last], k[m, keys])
            add_product(dk[m, keys], dband[:rows, first:last].T, q[m, queries])
            add_product(dv[m, keys], band[:rows, first:last].T, dy[m, queries])
    return dq, dk, dv, dbias


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()  # one copy serves both passes
        y, shares, firsts = call(attention_forward, q, k, v, bias)
        ctx.save_for_backward(q, k, v, shares, firsts)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        return call(attention_backward, *ctx.saved_tensors, dy)


def banded_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """q [B, H, T, d]; k, v [B, H, W + T, d]; bias [B, H, T, W + 1] -> y [B, H, T, d]."""
    (B, H, T, d), size = q.shape, bias.shape[3]
    # The kernel checks no bounds.
    if not k.shape == v.shape == (B, H, size - 1 + T, d) or bias.shape != (B, H, T, size):
        raise ValueError(f"k, v and bias do not suit queries of shape {tuple(q.shape)}")
    return Attend.apply(*(x.flatten(0, 1) for x in (q, k, v, bias))).view(q.shape)
