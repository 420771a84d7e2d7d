"""Mamba's selective scan as a fused GPU kernel, a drop-in for `ppo_mamba.selective_scan`.

    decay_t = exp(delta_t A), or 0 where an episode starts
    h_t     = decay_t h_{t-1} + B_t delta_t x_t
    y_t     = Σ_n C_t h_t

Shapes: B batch, T time, N state size, E channels.

Each program holds one tile of one sequence's state in registers and walks through time. The forward pass keeps the
state that enters each chunk of steps, and the backward pass replays a chunk at a time from those.

A sum over states or channels spans several tiles. Each writes its own part and torch adds them up, since atomic
additions would round differently from run to run. The tile is fixed, so one compiled kernel serves every size.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

TILE_N, TILE_E, CHUNK = tl.constexpr(16), tl.constexpr(32), tl.constexpr(32)
WARPS = 1  # so that a sum within a tile waits for no other warp

kernel = triton.jit(do_not_specialize=["T", "N", "E"])


@triton.jit
def locate_tile(N: int, E: int) -> tl.tuple:
    """This program's sequence, states and channels; their offsets in an [N, E] matrix; and which of those exist."""
    b = tl.program_id(0).to(tl.int64)  # offsets that grow from it may pass 2^31
    n = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    e = tl.program_id(2) * TILE_E + tl.arange(0, TILE_E)
    return b, n, e, n[:, None] * E + e[None, :], (n < N)[:, None] & (e < E)[None, :]


@triton.jit
def load_row(matrix: tl.tensor, row: tl.tensor, columns: tl.tensor, width: int) -> tl.tensor:
    return tl.load(matrix + row * width + columns, columns < width, other=0.0)


@triton.jit
def store_part(
    parts: tl.tensor, row: tl.tensor, columns: tl.tensor, width: int, terms: tl.tensor, axis: tl.constexpr
) -> None:
    """Sum a tile over its states (axis 0) or channels (axis 1), into its own place in parts [B, T, tiles, width]."""
    place = row * tl.num_programs(axis + 1) + tl.program_id(axis + 1)
    tl.store(parts + place * width + columns, tl.sum(terms, axis), columns < width)


@triton.jit
def load_step(
    inputs: tl.tuple, rates: tl.tensor, row: tl.tensor, n: tl.tensor, e: tl.tensor, N: int, E: int
) -> tl.tuple:
    """One step's x, delta, B and decay, shaped to broadcast over the tile. Its row is b T + t."""
    x, delta, B, starts = inputs
    x_t, delta_t = load_row(x, row, e, E)[None, :], load_row(delta, row, e, E)[None, :]
    decay = tl.exp(delta_t * rates) * tl.where(tl.load(starts + row), 0.0, 1.0)
    return x_t, delta_t, load_row(B, row, n, N)[:, None], decay


@kernel
def scan_forward(
    x: tl.tensor, delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, starts: tl.tensor, first_h: tl.tensor,
    y: tl.tensor, last_h: tl.tensor, entering: tl.tensor,  # outputs
    T: int, N: int, E: int,
) -> None:  # fmt: skip
    b, n, e, tile, inside = locate_tile(N, E)
    rates = tl.load(A + tile, inside, other=0.0)
    h = tl.load(first_h + b * N * E + tile, inside, other=0.0)
    chunks = tl.cdiv(T, CHUNK)
    for chunk in range(chunks):
        tl.store(entering + (b * chunks + chunk) * N * E + tile, h, inside)
        for i in range(tl.minimum(CHUNK, T - chunk * CHUNK)):
            row = b * T + chunk * CHUNK + i
            x_t, delta_t, B_t, decay = load_step((x, delta, B, starts), rates, row, n, e, N, E)
            h = decay * h + B_t * (delta_t * x_t)
            store_part(y, row, e, E, load_row(C, row, n, N)[:, None] * h, 0)
    tl.store(last_h + b * N * E + tile, h, inside)


@kernel
def scan_backward(
    x: tl.tensor, delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, starts: tl.tensor, entering: tl.tensor,
    dy: tl.tensor, dlast_h: tl.tensor,
    dx: tl.tensor, ddelta: tl.tensor, dA: tl.tensor, dB: tl.tensor, dC: tl.tensor, dfirst_h: tl.tensor,  # outputs
    replayed: tl.tensor,  # room for the state before each step of one chunk
    T: int, N: int, E: int,
) -> None:  # fmt: skip
    b, n, e, tile, inside = locate_tile(N, E)
    rates = tl.load(A + tile, inside, other=0.0)
    drates = tl.zeros_like(rates)
    dh = tl.load(dlast_h + b * N * E + tile, inside, other=0.0)
    chunks = tl.cdiv(T, CHUNK)
    for chunk in range(chunks - 1, -1, -1):
        steps = tl.minimum(CHUNK, T - chunk * CHUNK)
        h = tl.load(entering + (b * chunks + chunk) * N * E + tile, inside, other=0.0)
        for i in range(steps):  # replay the forward pass
            row = b * T + chunk * CHUNK + i
            x_t, delta_t, B_t, decay = load_step((x, delta, B, starts), rates, row, n, e, N, E)
            tl.store(replayed + (b * CHUNK + i) * N * E + tile, h, inside)
            h = decay * h + B_t * (delta_t * x_t)
            store_part(dC, row, n, N, load_row(dy, row, e, E)[None, :] * h, 1)
        tl.debug_barrier()  # a thread may read what another one wrote ...
        for i in range(steps - 1, -1, -1):  # carry dh back through it
            row = b * T + chunk * CHUNK + i
            x_t, delta_t, B_t, decay = load_step((x, delta, B, starts), rates, row, n, e, N, E)
            dstate = dh + load_row(C, row, n, N)[:, None] * load_row(dy, row, e, E)[None, :]
            dh = dstate * decay
            dexponent = dh * tl.load(replayed + (b * CHUNK + i) * N * E + tile, inside, other=0.0)
            drates += dexponent * delta_t
            store_part(dx, row, e, E, dstate * B_t * delta_t, 0)
            store_part(ddelta, row, e, E, dstate * B_t * x_t + dexponent * rates, 0)
            store_part(dB, row, n, N, dstate * (delta_t * x_t), 1)
        tl.debug_barrier()  # ... or overwrite what another has yet to read
    tl.store(dA + b * N * E + tile, drates, inside)
    tl.store(dfirst_h + b * N * E + tile, dh, inside)


def count_tiles(N: int, E: int) -> tuple[int, int]:
    return triton.cdiv(N, TILE_N.value), triton.cdiv(E, TILE_E.value)


def launch(function: Any, x: Tensor, delta: Tensor, A: Tensor, *others: Tensor) -> None:
    """Run one program for each tile of each sequence. Outputs must be contiguous already."""
    (batch, T, E), N = x.shape, len(A)
    tensors = [tensor.contiguous() for tensor in (x, delta, A, *others)]
    with torch.cuda.device_of(x):
        function[batch, *count_tiles(N, E)](*tensors, T, N, E, num_warps=WARPS)


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, delta, A, B, C, h, starts = inputs
        (batch, T, E), N = x.shape, len(A)
        y, last_h = x.new_empty(batch, T, count_tiles(N, E)[0], E), x.new_empty(batch, N, E)
        entering = x.new_empty(batch, triton.cdiv(T, CHUNK.value), N, E)
        launch(scan_forward, x, delta, A, B, C, starts, h, y, last_h, entering)
        ctx.save_for_backward(x, delta, A, B, C, starts, entering)
        return y.sum(2), last_h

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dlast_h: Tensor) -> tuple[Tensor | None, ...]:
        (batch, T, E), N = dy.shape, dlast_h.shape[1]
        n_tiles, e_tiles = count_tiles(N, E)
        dx, ddelta = dy.new_empty(batch, T, n_tiles, E), dy.new_empty(batch, T, n_tiles, E)
        dB, dC = dy.new_empty(batch, T, e_tiles, N), dy.new_empty(batch, T, e_tiles, N)
        dA, dh, replayed = dy.new_empty(batch, N, E), dy.new_empty(batch, N, E), dy.new_empty(batch, CHUNK.value, N, E)
        launch(scan_backward, *ctx.saved_tensors, dy, dlast_h, dx, ddelta, dA, dB, dC, dh, replayed)
        return dx.sum(2), ddelta.sum(2), dA.sum(0), dB.sum(2), dC.sum(2), dh, None


def check_inputs(x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, h: Tensor, starts: Tensor) -> None:
    """The kernels see bare pointers, so a wrong shape must stop here."""
    (batch, T, E), N = x.shape, len(A)
    shapes = delta.shape, A.shape, B.shape, C.shape, h.shape, starts.shape
    expected = (batch, T, E), (N, E), (batch, T, N), (batch, T, N), (batch, N, E), (batch, T)
    if shapes != expected:
        raise ValueError(f"delta, A, B, C, h and starts must have shapes {expected}, not {tuple(map(tuple, shapes))}")
    if any(tensor.dtype != torch.float32 for tensor in (x, delta, A, B, C, h)) or starts.dtype != torch.bool:
        raise TypeError("the Triton scan takes float32 tensors, and a bool tensor of starts")
    if any(tensor.device != x.device for tensor in (delta, A, B, C, h, starts)):
        raise TypeError("the Triton scan takes tensors on one device")


def selective_scan(
    x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, h: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    """x, delta [B, T, E]; A [N, E]; B, C [B, T, N]; h [B, N, E]; starts [B, T] -> y [B, T, E], last h [B, N, E]."""
    check_inputs(x, delta, A, B, C, h, starts)
    return Scan.apply(x, delta, A, B, C, h, starts)
