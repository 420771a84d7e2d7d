"""Mamba-3 (arXiv 2603.15569) in its single-input form, as one residual block.

    h ← exp(Δ A) R (h + (1 - λ) Δ B' x'ᵀ) + λ Δ B xᵀ,    y = hᵀ C + D x

It differs from Mamba-2 in three ways. The write is a trapezoid: a share λ is this step's B xᵀ, and the rest is the last
step's, B' x'ᵀ. That takes the place of the convolution. R turns half of the state's rows, in pairs, by the angles
-Δ θ, as complex rates would, so that the state can count. And B and C are normalised, and get a bias for each head.

Δ, A, λ and θ all depend on the input, with the activations of the authors' code (mamba-ssm at e9594ce). That code keeps
the sum of the angles and turns B and C by it. Here the state turns, which gives the same y and lets no angle grow.

Shapes, in square brackets: B environments, T steps, H heads of P channels, N states.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

State = dict[str, Tensor]  # h [B, H, N, P], and the last step's B and x
CHUNK = 64  # steps that are computed together


class Terms(NamedTuple):
    """What the recurrence needs of a step, as [B, H, ·], or of a chunk, as [B, H, T, ·]."""

    x: Tensor  # P
    B: Tensor  # N
    C: Tensor  # N
    angles: Tensor  # Δ θ, for the first N / 4 pairs of states
    log_decay: Tensor  # Δ A; this and the next two have a last axis of 1
    now: Tensor  # λ Δ
    late: Tensor  # (1 - λ) Δ


def turn(x: Tensor, angles: Tensor, axis: int = -1) -> Tensor:
    """Along an axis of N states, turn entries i and i + n together, by the i-th of n angles."""
    n, cos, sin = angles.shape[axis], angles.cos(), angles.sin()
    a, b, rest = x.split([n, n, x.shape[axis] - 2 * n], axis)
    return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], axis)


def with_late_write(state: State, late: Tensor) -> Tensor:
    return torch.addcmul(state["h"], state["B"][..., None], (late * state["x"])[:, :, None])


def scan_step(terms: Terms, state: State) -> tuple[Tensor, State]:
    x, B, C, angles, log_decay, now, late = terms
    h = log_decay.exp()[..., None] * turn(with_late_write(state, late), -angles[..., None], -2)
    h = torch.addcmul(h, B[..., None], (now * x)[:, :, None])
    return (C[:, :, None] @ h)[:, :, 0], {"h": h, "B": B, "x": x}


def scan_chunk(terms: Terms, starts: Tensor, state: State) -> tuple[Tensor, State]:
    """Unrolled, the recurrence is attention: step t reads step s's x, weighted by Cₜ · Bₛ and the decay between."""
    x, B, C, angles, log_decay, now, late = terms
    episode = starts.cumsum(1)[:, None, :, None]  # [B, 1, T, 1]
    earlier = (episode == episode.mT).tril(-1).to(x.dtype)  # [t, s]: s < t, in the same episode
    faded = (log_decay * earlier).cumsum(2).exp()  # over steps s + 1 to t; a difference of two long sums would round
    entering = log_decay.cumsum(2).exp() * (episode == 0)  # what is left of the first h at step t
    staying = faded[:, :, -1:].mT * (episode == episode[:, :, -1:])  # and of step s's write at the end
    angles = angles - math.tau * (angles / math.tau).round()  # whole turns would only cost the sum its last digits
    turned = angles.cumsum(2)  # turning B and C by that stands for turning h
    keys, queries = turn(torch.stack([B, C]), turned)
    writes = (now + F.pad(late, (0, 0, -1, 1))) * keys  # step s + 1 completes step s's write
    h = with_late_write(state, late[:, :, 0])
    y = (queries @ writes.mT * (faded * earlier)) @ x + (entering * queries) @ h
    y = torch.addcmul(y, now * (B * C).sum(-1, keepdim=True), x)  # a step reads only the first share of its own write
    h = entering[:, :, -1:] * h + (staying * writes).mT @ x
    return y, {"h": turn(h, -turned[:, :, -1:].mT, -2), "B": B[:, :, -1], "x": x[:, :, -1]}


class Mamba3(nn.Module):
    def __init__(self, width: int, d_state: int = 16, expand: int = 2, heads: int = 4) -> None:
        super().__init__()
        if d_state < 4:
            raise ValueError("it needs d_state ≥ 4, or no pair of states would turn")
        H, P, N = self.sizes = heads, math.ceil(expand * width / heads), d_state
        self.parts = [H * P, H * P, N, N, H, H, H, N // 4]  # the gate, x, B, C, Δ, A, λ and θ
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.in_proj = nn.Linear(width, sum(self.parts), bias=False)
        self.in_proj.weight.data.split(self.parts)[4].mul_(4)  # Δ differs widely between inputs
        self.in_proj.weight.data.split(self.parts)[7].mul_(0.1)  # at first a cue turns slowly, and stays readable
        self.dt_bias = nn.Parameter(torch.logspace(-2.5, 0, H).expm1().log())  # memories of 300 steps to 1
        self.B_norm, self.C_norm = nn.RMSNorm(N, eps=1e-5), nn.RMSNorm(N, eps=1e-5)
        self.B_bias, self.C_bias = nn.Parameter(torch.ones(H, N)), nn.Parameter(torch.ones(H, N))
        for factor in (self.B_norm.weight, self.C_norm.weight, self.B_bias, self.C_bias):
            factor.data /= 4  # C · B starts near 1, not N, so that the state does not drown the input
        self.D = nn.Parameter(torch.ones(H, 1))
        self.out_proj = nn.Linear(H * P, width, bias=False)

    def initial_state(self, batch: int) -> State:
        (H, P, N), zeros = self.sizes, self.D.new_zeros
        return {"h": zeros(batch, H, N, P), "B": zeros(batch, H, N), "x": zeros(batch, H, P)}

    def project(self, u: Tensor) -> tuple[Terms, Tensor]:
        """[..., D] → the terms, as [..., H, ·], and the gate."""
        gate, x, B, C, delta, rate, share, theta = self.in_proj(self.norm(u)).split(self.parts, -1)
        delta = F.softplus(delta + self.dt_bias)[..., None]
        A = -(rate.relu() + 1 / (1 - rate.clamp(max=0))).clamp(min=1e-4)[..., None]
        B = self.B_norm(B)[..., None, :] + self.B_bias
        C = self.C_norm(C)[..., None, :] + self.C_bias
        angles = delta * (math.pi * theta.tanh())[..., None, :]
        now = delta * share.sigmoid()[..., None]
        return Terms(x.unflatten(-1, self.sizes[:2]), B, C, angles, delta * A, now, delta - now), gate

    def read(self, y: Tensor, x: Tensor, gate: Tensor) -> Tensor:
        return self.out_proj(torch.addcmul(y, self.D, x).flatten(-2) * F.silu(gate))

    def step(self, u: Tensor, state: State) -> tuple[Tensor, State]:
        terms, gate = self.project(u)
        y, state = scan_step(terms, state)
        return u + self.read(y, terms.x, gate), state

    def forward(self, u: Tensor, state: State, starts: Tensor) -> tuple[Tensor, State]:
        terms, gate = self.project(u)
        chunks = zip(*(term.transpose(1, 2).contiguous().split(CHUNK, 2) for term in terms))
        outputs = []
        for chunk, resets in zip(chunks, starts.split(CHUNK, 1)):
            y, state = scan_chunk(Terms(*chunk), resets, state)
            outputs.append(y.transpose(1, 2))
        return u + self.read(torch.cat(outputs, 1), terms.x, gate), state
