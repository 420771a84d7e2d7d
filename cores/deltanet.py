"""Gated DeltaNet (arXiv 2412.06464), as one residual block.

Each head keeps a matrix S, a table from keys to values. A step lets it fade by α, looks up what it holds for the key k,
and moves that a share β of the way to the value v. Then it looks up the query q:

    S ← α S,    S ← S + β k (v - Sᵀ k)ᵀ,    o = Sᵀ q / √d         α = exp(-A softplus(a + bias)),  β = σ(b)

q, k and v come from the input through a short convolution over time and a SiLU, and q and k have length 1. o is
normalised, gated and projected. The paper's S is the transpose of this one. Values are as wide as keys here, where the
authors' are twice as wide.

Shapes: B environments, T steps, D features, H heads of size d, K taps of the convolution.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

State = dict[str, Tensor]
CHUNK = 64  # steps that are computed together


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, beta: Tensor, S: Tensor) -> tuple[Tensor, Tensor]:
    """One step. q, k and v are [B, H, d], log α and β are [B, H], and S is [B, H, d, d]."""
    S = log_alpha.exp()[..., None, None] * S
    correction = beta[..., None, None] * (v[:, :, None] - k[:, :, None] @ S)
    S = torch.addcmul(S, k[..., None], correction)
    return (q[:, :, None] @ S)[:, :, 0], S


def delta_chunk(
    q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, beta: Tensor, starts: Tensor, S: Tensor
) -> tuple[Tensor, Tensor]:
    """The same for a chunk, with T after H (the paper's chunkwise algorithm).

    Step t adds kₜ cₜᵀ to S, where its correction cₜ = βₜ (vₜ - Sᵀ kₜ) depends linearly on the corrections before it. So
    they all solve one triangular system. The output is then attention over the corrections.
    """
    episode = starts.cumsum(-1)  # [B, 1, T]
    linked = (episode[..., :, None] == episode[..., None, :]).tril().to(q.dtype)  # [t, s]: s ≤ t, in the same episode
    decay = (log_alpha[..., None] * linked.tril(-1)).cumsum(-2).exp() * linked  # the α of steps s + 1 to t
    entering = (log_alpha.cumsum(-1).exp() * (episode == 0))[..., None]  # what is left of the first S at step t
    beta = beta[..., None]
    overlaps = (beta * k) @ k.mT * decay  # only the part below the diagonal is read
    wanted = beta * (v - entering * (k @ S))
    corrections = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
    o = entering * (q @ S) + (q @ k.mT * decay) @ corrections
    return o, entering[:, :, -1:] * S + (decay[:, :, -1, :, None] * k).mT @ corrections


class GatedDeltaNet(nn.Module):
    def __init__(self, width: int, heads: int = 4, d_conv: int = 4) -> None:
        super().__init__()
        self.heads, self.size = heads, math.ceil(width / heads)
        inner = heads * self.size
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.in_proj = nn.Linear(width, 4 * inner + 2 * heads, bias=False)
        self.parts = [3 * inner, inner, heads, heads]  # q, k and v; the gate; a; b
        self.taps = nn.Parameter(torch.empty(d_conv, 3 * inner).uniform_(-1, 1) / math.sqrt(d_conv))  # oldest first
        self.A_log = nn.Parameter(torch.zeros(heads))
        self.dt_bias = nn.Parameter(torch.logspace(-2.5, -1, heads).expm1().log())  # memories of 300 to 10 steps
        self.out_norm = nn.RMSNorm(self.size, eps=1e-5)
        self.out_proj = nn.Linear(inner, width, bias=False)
        self.out_proj.weight.data *= 4  # or the past is too faint beside the input

    def initial_state(self, batch: int) -> State:
        past = self.taps.new_zeros(batch, *self.taps[1:].shape)  # the convolution's last K - 1 inputs
        return {"past": past, "S": self.taps.new_zeros(batch, self.heads, self.size, self.size)}

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The convolution's input, the gate, log α and β."""
        qkv, gate, a, b = self.in_proj(self.norm(x)).split(self.parts, -1)
        return qkv, gate, -self.A_log.exp() * F.softplus(a + self.dt_bias), b.sigmoid()

    def split_heads(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, each as [..., H, d]."""
        q, k, v = F.silu(convolved).unflatten(-1, (3, self.heads, -1)).unbind(-3)
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        return q / math.sqrt(self.size), k, v

    def read(self, o: Tensor, gate: Tensor) -> Tensor:
        return self.out_proj(self.out_norm(o).flatten(-2) * F.silu(gate))

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        qkv, gate, log_alpha, beta = self.project(x)
        window = torch.cat([state["past"], qkv[:, None]], 1)  # [B, K, ·]
        o, S = delta_rule(*self.split_heads((window * self.taps).sum(1)), log_alpha, beta, state["S"])
        return x + self.read(o, gate), {"past": window[:, 1:], "S": S}

    def convolve(self, x: Tensor, past: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Over the last K steps of each episode. Returns the next `past` too."""
        length, y = x.shape[1], x * self.taps[-1]
        x = torch.cat([past, x], 1)
        episode = F.pad(starts.cumsum(1), (past.shape[1], 0))[..., None].to(x.dtype)
        for age, tap in enumerate(self.taps[:-1]):
            same_episode = (episode[:, age : age + length] == episode[:, -length:]).to(x.dtype)
            y = torch.addcmul(y, x[:, age : age + length] * same_episode, tap)
        return y, x[:, length:] * (episode[:, length:] == episode[:, -1:])

    def forward(self, x: Tensor, state: State, starts: Tensor) -> tuple[Tensor, State]:
        qkv, gate, log_alpha, beta = self.project(x)
        convolved, past = self.convolve(qkv, state["past"], starts)
        sequences = *self.split_heads(convolved), log_alpha, beta, starts[..., None]
        outputs, S = [], state["S"]
        for q, k, v, log_alpha, beta, resets in zip(*(part.transpose(1, 2).split(CHUNK, 2) for part in sequences)):
            o, S = delta_chunk(q.contiguous(), k.contiguous(), v, log_alpha.contiguous(), beta, resets, S)
            outputs.append(o.transpose(1, 2))
        return x + self.read(torch.cat(outputs, 1), gate), {"past": past, "S": S}
