"""Acting with Mamba or Mamba-2 without PyTorch's overhead: `Player.step` equals `ppo_mamba.Core.forward` at T = 1.

In training, `gated_output` equals the lesson's function of that name.

Shapes: B batch, D features, E channels, N states, H heads of P channels.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rightnet.fast.kernels.conv_numba import conv_forward
from rightnet.fast.kernels.norm_numba import rms_norm
from rightnet.fast.kernels.numba_common import ONE, Array, empty, kernel, sigmoid, zeros
from rightnet.fast.kernels.products import array, dense, weights_of
from rightnet.fast.kernels.scan_numba import scan_forward
from rightnet.fast.kernels.simd import LANES, load, store

State = tuple[Array, Array]  # the convolution's past, and h as [B, N, E]


@kernel
def gated(y: Array, skip: Array, x: Array, gate: Array) -> Array:
    """(y + D x) silu(gate)"""
    result = empty(y.shape)
    for b in range(len(y)):
        for e in range(0, y.shape[1], LANES):
            z = load(gate, (b, e))
            store(result, (b, e), (load(y, (b, e)) + load(skip, (e,)) * load(x, (b, e))) * z * sigmoid(z))
    return result


@kernel
def gated_backward(y: Array, skip: Array, x: Array, gate: Array, dresult: Array) -> tuple[Array, ...]:
    dy, dskip, dx, dgate = empty(y.shape), zeros(skip.shape), empty(y.shape), empty(y.shape)
    for b in range(len(y)):
        for e in range(0, y.shape[1], LANES):
            z, x_b, D, d = load(gate, (b, e)), load(x, (b, e)), load(skip, (e,)), load(dresult, (b, e))
            s = sigmoid(z)
            dsum = d * z * s
            store(dy, (b, e), dsum)
            store(dskip, (e,), load(dskip, (e,)) + dsum * x_b)
            store(dx, (b, e), dsum * D)
            store(dgate, (b, e), d * (load(y, (b, e)) + D * x_b) * s * (ONE + z * (ONE - s)))
    return dy, dskip, dx, dgate


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.arrays = list(map(array, inputs))
        return torch.from_numpy(gated(*ctx.arrays))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dresult: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.from_numpy, gated_backward(*ctx.arrays, array(dresult))))


def gated_output(y: Tensor, skip: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    if not (y.shape == x.shape == gate.shape and skip.shape == y.shape[2:]):  # the kernels check no bounds
        raise ValueError(f"D, x and the gate do not suit y of shape {tuple(y.shape)}")
    return Gated.apply(y.flatten(0, 1), skip, x.flatten(0, 1), gate.flatten(0, 1)).view(y.shape)


def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def as_step(x: Array) -> Array:
    """[B, ·] → [B, 1, ·], contiguous."""
    return np.ascontiguousarray(x)[:, None]


class Player:
    """Acts for one rollout, as ppo_acting.py asks."""

    def __init__(self, core: Any, state: dict[str, Tensor], steps: int) -> None:
        mixer = core.mixer
        self.norm = array(core.norm.weight), core.norm.eps
        self.in_proj, self.out_proj = weights_of(mixer.in_proj), weights_of(mixer.out_proj)
        self.conv = array(mixer.conv1d.weight), array(mixer.conv1d.bias)
        self.sizes, A, h = mixer.sizes, -mixer.A_log.exp(), state["ssm"]
        self.heads = h.shape[1::2] if h.ndim == 4 else None  # Mamba-2's H and P
        if self.heads:
            self.A, self.D = (array(x).repeat(self.heads[1]) for x in (A, mixer.D))
            self.dt_bias, self.inner_norm = array(mixer.dt_bias), (array(mixer.norm.weight), mixer.norm.eps)
            h = h.transpose(1, 2).flatten(2)
        else:
            self.A, self.D = array(A.T), array(mixer.D)
            self.x_proj, self.dt_proj = weights_of(mixer.x_proj), weights_of(mixer.dt_proj)
        self.first = array(state["conv"]), array(h)

    def step(self, u: Array, state: State, starts: Array) -> tuple[Array, State]:
        mix = self.mamba2 if self.heads else self.mamba
        y, state = mix(dense(rms_norm(u, *self.norm), *self.in_proj), *state, starts.reshape(-1, 1))
        return u + dense(y, *self.out_proj), state

    def mamba(self, widened: Array, past: Array, h: Array, starts: Array) -> tuple[Array, State]:
        (rank, N, _), E = self.sizes, len(self.D)
        x, past, _ = conv_forward(as_step(widened[:, :E]), past, *self.conv, starts)
        chosen = dense(x[:, 0], *self.x_proj)
        delta = softplus(dense(np.ascontiguousarray(chosen[:, :rank]), *self.dt_proj))
        B, C = as_step(chosen[:, rank:-N]), as_step(chosen[:, -N:])
        y, h = scan_forward(x, delta[:, None], self.A, B, C, h, starts)
        return gated(y[:, 0], self.D, x[:, 0], widened[:, E:]), (past, h)

    def mamba2(self, widened: Array, past: Array, h: Array, starts: Array) -> tuple[Array, State]:
        E, N, H = self.sizes
        xBC, past, _ = conv_forward(as_step(widened[:, E:-H]), past, *self.conv, starts)
        x, B, C = as_step(xBC[:, 0, :E]), as_step(xBC[:, 0, E:-N]), as_step(xBC[:, 0, -N:])
        delta = softplus(widened[:, -H:] + self.dt_bias).repeat(E // H, 1)
        y, h = scan_forward(x, delta[:, None], self.A[None], B, C, h, starts)
        return rms_norm(gated(y[:, 0], self.D, x[:, 0], widened[:, :E]), *self.inner_norm), (past, h)

    def export(self, state: State) -> dict[str, Tensor]:
        past, h = map(torch.from_numpy, state)
        return {"conv": past, "ssm": h.unflatten(2, self.heads).transpose(1, 2) if self.heads else h}
