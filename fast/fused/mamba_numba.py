"""Acting with Mamba or Mamba-2 without PyTorch's overhead: `Player.step` equals `ppo_mamba.Core.forward` at T = 1.

In training, `mix` lets Mamba use the same kernel for its gate.

Shapes: B batch, D features, E channels, N states, H heads of P channels.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from rightnet.fast import lessons
from rightnet.fast.kernels import checks
from rightnet.fast.kernels.conv_numba import conv_forward
from rightnet.fast.kernels.norm_numba import rms_norm
from rightnet.fast.kernels.numba_common import ONE, Array, empty, kernel, sigmoid, zeros
from rightnet.fast.kernels.products import array, dense, weights_of
from rightnet.fast.kernels.rnn_numba import linear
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


def mix(mixer: Any, u: Tensor, state: dict[str, Tensor], starts: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """`Mamba.forward`. Two products instead of one leave x and the gate contiguous, as the kernels take them."""
    x, gate = (linear(u, weight) for weight in mixer.in_proj.weight.chunk(2))
    x, past = mixer.conv(mixer.conv1d, x, state["conv"], starts)
    delta, B, C = mixer.x_proj(x).split(mixer.sizes, -1)
    y, h = mixer.scan(x, F.softplus(mixer.dt_proj(delta)), -mixer.A_log.exp().T, B, C, state["ssm"], starts)
    y = Gated.apply(y.flatten(0, 1), mixer.D, x.flatten(0, 1), gate.flatten(0, 1)).view(y.shape)
    return mixer.out_proj(y), {"conv": past, "ssm": h}


@cache
def faster_class(plain: Any) -> Any:
    class Mamba(plain):
        def forward(self, u: Tensor, *others: Any) -> Any:
            fits = u.is_cpu and u.dtype == torch.float32 and not lessons.has_hooks(self)
            return mix(self, u, *others) if fits else super().forward(u, *others)

    return Mamba


def convert(network: nn.Module, names: dict[str, Any]) -> None:
    """Switch Mamba's mixers over, if they are the script's, unedited, and agree. `names` are its globals."""
    mixers: Any = [module for module in network.modules() if type(module) is names.get("Mamba")]
    if not mixers or mixers[0].backend != "numba" or not lessons.are_unedited(names, ("Mamba",)):
        return

    def results(function: Any) -> list[Tensor]:
        mixer, shapes = mixers[0], [(3, *shape) for shape in mixers[0].shapes.values()]
        u, *state = checks.noise([(3, 12, mixer.in_proj.in_features), *shapes], seed=0)
        y, _ = function(mixer, u.requires_grad_(), dict(zip(mixer.shapes, state)), checks.example_starts(12))
        return checks.with_gradients([y], [u, *mixer.parameters()])

    for module in mixers if checks.checked("Mamba", mix, names["Mamba"].forward, results) else ():
        module.__class__ = faster_class(names["Mamba"])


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
