"""An LSTM or a GRU that forgets at episode starts, as a fused CPU kernel: `run` equals `ppo_lstm.run_steps`.

The gates come from two projections, u_t = W_ih x_t + b_ih and v_t = W_hh h_{t-1} + b_hh:

    LSTM  i, f, o = σ(u + v)   g = tanh(u + v)   c ← f c + i g   h ← o tanh(c)
    GRU   r, z    = σ(u + v)   n = tanh(u + r v)                 h ← (1 - z) n + z h

Shapes: B batch, T time, D inputs, H hidden units, G gate units (4H or 3H, in PyTorch's order), S states (h, c or h).

Only v has to wait for the previous step. So u and the weights' gradients are each one large matrix product in
PyTorch, and the kernels hold just the recurrence. The forward pass leaves the gates in place of v, for the
backward pass: i, f, g and o, or r, z and n. In `extra` it leaves tanh(c), or the part of v that r scales.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from . import linear_onednn
from .numba_common import ONE, Array, call, check_inputs, empty, inline, kernel, sigmoid, tanh
from .products import add_product, array, dense, transposed
from .simd import LANES, load, store

ONEDNN = linear_onednn.pays_here() and linear_onednn.works()

# ----------------------------------------------------- One step -----------------------------------------------------
# Here u and v are [B, gates, H], and a state is [S, B, H].


@inline
def summed(u: Array, v: Array, b: int, gate: int, j: int) -> Any:
    return load(u, (b, gate, j)) + load(v, (b, gate, j))


@inline
def lstm_gates(v: Array, b: int, j: int) -> tuple[Any, ...]:
    return load(v, (b, 0, j)), load(v, (b, 1, j)), load(v, (b, 2, j)), load(v, (b, 3, j))


@inline
def gru_gates(v: Array, b: int, j: int) -> tuple[Any, ...]:
    return load(v, (b, 0, j)), load(v, (b, 1, j)), load(v, (b, 2, j))


@kernel
def advance(u: Array, v: Array, extra: Array, state: Array) -> None:
    """Take the state one step on. The gates come first, in a loop of their own, where they need not wait in turn."""
    S, batch, H = state.shape
    for b in range(batch):
        for j in range(0, H, LANES):
            for gate in (0, 1):
                store(v, (b, gate, j), sigmoid(summed(u, v, b, gate, j)))
            if S == 2:
                store(v, (b, 2, j), tanh(summed(u, v, b, 2, j)))
                store(v, (b, 3, j), sigmoid(summed(u, v, b, 3, j)))
    for b in range(batch):
        for j in range(0, H, LANES):
            if S == 2:
                i, f, g, o = lstm_gates(v, b, j)
                c = f * load(state, (1, b, j)) + i * g
                squashed = tanh(c)
                store(state, (1, b, j), c)
                store(extra, (b, j), squashed)
                store(state, (0, b, j), o * squashed)
            else:
                r, z, v_n = gru_gates(v, b, j)
                n = tanh(load(u, (b, 2, j)) + r * v_n)
                store(extra, (b, j), v_n)
                store(v, (b, 2, j), n)
                store(state, (0, b, j), (ONE - z) * n + z * load(state, (0, b, j)))


@kernel
def lstm_step_back(v: Array, extra: Array, c: Array, du: Array, dstate: Array) -> None:
    """Given the c before the step, fill du (which is dv too) and take dstate back, leaving out the path via v."""
    for b in range(len(c)):
        for j in range(0, c.shape[1], LANES):
            i, f, g, o = lstm_gates(v, b, j)
            old, dh = load(c, (b, j)), load(dstate, (0, b, j))
            squashed = load(extra, (b, j))
            dc = load(dstate, (1, b, j)) + dh * o * (ONE - squashed * squashed)
            store(du, (b, 0, j), dc * g * i * (ONE - i))
            store(du, (b, 1, j), dc * old * f * (ONE - f))
            store(du, (b, 2, j), dc * i * (ONE - g * g))
            store(du, (b, 3, j), dh * squashed * o * (ONE - o))
            store(dstate, (0, b, j), 0 * dh)
            store(dstate, (1, b, j), dc * f)


@kernel
def gru_step_back(v: Array, extra: Array, h: Array, du: Array, dv: Array, dstate: Array) -> None:
    """Given the h before the step, fill du and dv and take dstate back, leaving out the path via v."""
    for b in range(len(h)):
        for j in range(0, h.shape[1], LANES):
            r, z, n = gru_gates(v, b, j)
            dh = load(dstate, (0, b, j))
            dn = dh * (ONE - z) * (ONE - n * n)
            dr, dz = dn * load(extra, (b, j)) * r * (ONE - r), dh * (load(h, (b, j)) - n) * z * (ONE - z)
            for gate, for_u, for_v in ((0, dr, dr), (1, dz, dz), (2, dn, dn * r)):
                store(du, (b, gate, j), for_u)
                store(dv, (b, gate, j), for_v)
            store(dstate, (0, b, j), dh * z)


# -------------------------------------------------- The recurrence --------------------------------------------------


@kernel
def rnn_forward(u: Array, W: Array, bias: Array, state: Array, starts: Array) -> tuple[Array, ...]:
    """u [T, B, G]; W = W_hhᵀ; state [S, B, H] -> y [B, T, H], the last state, v, extra, each step's state."""
    (T, batch, G), (S, _, H), state = u.shape, state.shape, state.copy()
    y, v, extra, before = empty((batch, T, H)), empty(u.shape), empty((T, batch, H)), empty((S, T, batch, H))
    by_gate = T, batch, G // H, H
    u_gates, v_gates = u.reshape(by_gate), v.reshape(by_gate)
    for t in range(T):
        for b in range(batch):
            if starts[b, t]:
                state[:, b] = 0
            for s in range(S):
                for j in range(0, H, LANES):
                    store(before, (s, t, b, j), load(state, (s, b, j)))
            for j in range(0, G, LANES):
                store(v, (t, b, j), load(bias, (j,)))
        add_product(v[t], state[0], W)
        advance(u_gates[t], v_gates[t], extra[t], state)
        for b in range(batch):
            for j in range(0, H, LANES):
                store(y, (b, t, j), load(state, (0, b, j)))
    return y, state, v, extra, before


@kernel
def rnn_backward(
    W: Array, starts: Array, v: Array, extra: Array, before: Array, dy: Array, dstate: Array
) -> tuple[Array, ...]:
    """Gradients of u, v and the first state, given those of y and the last state. Here W = W_hh."""
    (S, T, batch, H), dstate = before.shape, dstate.copy()
    du = empty(v.shape)
    dv = du if S == 2 else empty(v.shape)
    by_gate = T, batch, len(W) // H, H
    gates, du_gates, dv_gates = v.reshape(by_gate), du.reshape(by_gate), dv.reshape(by_gate)
    for t in range(T - 1, -1, -1):
        for b in range(batch):
            for j in range(0, H, LANES):
                store(dstate, (0, b, j), load(dstate, (0, b, j)) + load(dy, (b, t, j)))
        if S == 2:
            lstm_step_back(gates[t], extra[t], before[1, t], du_gates[t], dstate)
        else:
            gru_step_back(gates[t], extra[t], before[0, t], du_gates[t], dv_gates[t], dstate)
        add_product(dstate[0], dv[t], W)
        for b in range(batch):
            if starts[b, t]:
                dstate[:, b] = 0
    return du, dv, dstate


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear, on oneDNN where that is faster. In a wide layer these products cost more than the recurrence."""
    return (linear_onednn.linear if ONEDNN else F.linear)(x, weight, bias)


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, weight: Tensor, bias: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, ...]:
        y, state, *kept = call(rnn_forward, u, weight.T, bias, state, starts)
        ctx.save_for_backward(weight, starts, *kept)
        return y, state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dstate: Tensor) -> tuple[Tensor | None, ...]:
        *_, before = saved = ctx.saved_tensors
        du, dv, dstate = call(rnn_backward, *saved, dy, dstate)
        dv, h = dv.flatten(0, 1), before[0].flatten(0, 1)  # [T B, G] and [T B, H]
        return du, linear(dv.T, h.T), dv.sum(0), dstate, None


def run(rnn: Any, x: Tensor, state: dict[str, Tensor], starts: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """x [B, T, D]; state h, and c for an LSTM, [B, H]; starts [B, T] -> y [B, T, H], the last state."""
    names, gates = ("hc", 4) if isinstance(rnn, nn.LSTMCell) else ("h", 3)
    w_input, w_hidden, b_input, b_hidden = rnn.weight_ih, rnn.weight_hh, rnn.bias_ih, rnn.bias_hh
    (batch, T, _), H, first = x.shape, rnn.hidden_size, torch.stack([state[name] for name in names])
    shapes = (batch, T, rnn.input_size), (gates * H, H), (gates * H,), (len(names), batch, H), (batch, T)
    check_inputs("x, W_hh, b_hh, the stacked state and starts", (x, w_hidden, b_hidden, first, starts), shapes)
    u = linear(x.transpose(0, 1).contiguous(), w_input, b_input)  # [T, B, G]: time first, so that a step is one block
    y, last = Recurrence.apply(u, w_hidden, b_hidden, first, starts)
    return y, dict(zip(names, last))


class Player:
    """Acts for one rollout, as ppo_acting.py asks. Its state is h, and c for an LSTM, as one array [S, B, H]."""

    def __init__(self, core: Any, state: dict[str, Tensor], steps: int) -> None:
        rnn = core.rnn
        self.input_layer = transposed(array(rnn.weight_ih)), array(rnn.bias_ih)
        self.w_hidden, self.b_hidden = transposed(array(rnn.weight_hh)), array(rnn.bias_hh)
        self.names = "hc" if isinstance(rnn, nn.LSTMCell) else "h"
        self.first = np.stack([array(state[name]) for name in self.names])

    def step(self, x: Array, state: Array, starts: Array) -> tuple[Array, Array]:
        u = dense(x, *self.input_layer)
        _, state, *_ = rnn_forward(u[None], self.w_hidden, self.b_hidden, state, starts.reshape(-1, 1))
        return state[0], state

    def export(self, state: Array) -> dict[str, Tensor]:
        return dict(zip(self.names, torch.from_numpy(state)))
