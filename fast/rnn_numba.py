"""An LSTM or a GRU that forgets at episode starts, as a fused CPU kernel: `run` equals `ppo_lstm.Core.forward`.

The gates come from two projections, u_t = W_ih x_t + b_ih and v_t = W_hh h_{t-1} + b_hh:

    LSTM  i, f, o = σ(u + v)   g = tanh(u + v)   c ← f c + i g   h ← o tanh(c)
    GRU   r, z    = σ(u + v)   n = tanh(u + r v)                 h ← (1 - z) n + z h

Shapes: B batch, T time, D inputs, H hidden units, G gate units (4H or 3H, in PyTorch's order), S states (h, c or h).

Only v has to wait for the previous step. So u and the weights' gradients are each one large matrix product in
PyTorch, and the kernels hold just the recurrence. The backward pass recomputes the gates from u and v.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from . import checks, linear_onednn
from .numba_common import ONE, Array, call, check_inputs, inline, kernel, sigmoid, tanh

ONEDNN = linear_onednn.pays_here() and linear_onednn.works()

# ------------------------------------------- One step of one sequence -------------------------------------------


@inline
def lstm_gates(u: Array, v: Array, j: int, H: int) -> tuple[float32, ...]:
    i, f, g, o = j, H + j, 2 * H + j, 3 * H + j
    return sigmoid(u[i] + v[i]), sigmoid(u[f] + v[f]), tanh(u[g] + v[g]), sigmoid(u[o] + v[o])


@kernel
def lstm_step(u: Array, v: Array, h: Array, c: Array) -> None:
    H = len(h)
    for j in range(H):
        i, f, g, o = lstm_gates(u, v, j, H)
        c[j] = f * c[j] + i * g
        h[j] = o * tanh(c[j])


@kernel
def lstm_step_back(u: Array, v: Array, c: Array, du: Array, dh: Array, dc: Array) -> None:
    """Given the c before the step, fill du (which is dv too) and take dh and dc back, leaving out the path via v."""
    H = len(dh)
    for j in range(H):
        i, f, g, o = lstm_gates(u, v, j, H)
        squashed = tanh(f * c[j] + i * g)
        dcell = dc[j] + dh[j] * o * (ONE - squashed * squashed)
        du[j] = dcell * g * i * (ONE - i)
        du[H + j] = dcell * c[j] * f * (ONE - f)
        du[2 * H + j] = dcell * i * (ONE - g * g)
        du[3 * H + j] = dh[j] * squashed * o * (ONE - o)
        dh[j], dc[j] = 0, dcell * f


@inline
def gru_gates(u: Array, v: Array, j: int, H: int) -> tuple[float32, ...]:
    r = sigmoid(u[j] + v[j])
    return r, sigmoid(u[H + j] + v[H + j]), tanh(u[2 * H + j] + r * v[2 * H + j])


@kernel
def gru_step(u: Array, v: Array, h: Array) -> None:
    H = len(h)
    for j in range(H):
        _, z, n = gru_gates(u, v, j, H)
        h[j] = (ONE - z) * n + z * h[j]


@kernel
def gru_step_back(u: Array, v: Array, h: Array, du: Array, dv: Array, dh: Array) -> None:
    """Given the h before the step, fill du and dv and take dh back, leaving out the path via v."""
    H = len(dh)
    for j in range(H):
        r, z, n = gru_gates(u, v, j, H)
        dcandidate = dh[j] * (ONE - z) * (ONE - n * n)
        du[j] = dv[j] = dcandidate * v[2 * H + j] * r * (ONE - r)
        du[H + j] = dv[H + j] = dh[j] * (h[j] - n) * z * (ONE - z)
        du[2 * H + j], dv[2 * H + j] = dcandidate, dcandidate * r
        dh[j] *= z


# ------------------------------------------------- The recurrence -------------------------------------------------


@kernel
def add_product(out: Array, x: Array, W: Array) -> None:
    """out += x W. Four rows of W at a time serve the whole batch while they are in the nearest cache."""
    rows, columns = W.shape
    for k in range(0, rows - 3, 4):
        for b in range(len(x)):
            x0, x1, x2, x3 = x[b, k], x[b, k + 1], x[b, k + 2], x[b, k + 3]
            for j in range(columns):
                out[b, j] += x0 * W[k, j] + x1 * W[k + 1, j] + x2 * W[k + 2, j] + x3 * W[k + 3, j]
    for k in range(rows - rows % 4, rows):
        for b in range(len(x)):
            for j in range(columns):
                out[b, j] += x[b, k] * W[k, j]


@kernel
def copy(source: Array, target: Array) -> None:
    """target[:] = source, which Numba would compile and run far more slowly."""
    for j in range(len(target)):
        target[j] = source[j]


@kernel
def rnn_forward(u: Array, W: Array, bias: Array, state: Array, starts: Array) -> tuple[Array, ...]:
    """u [T, B, G]; W = W_hhᵀ; state [S, B, H] -> y [B, T, H], the last state, v, the state before each step."""
    T, (S, batch, H), state = len(u), state.shape, state.copy()
    y, v, before = np.empty((batch, T, H), u.dtype), np.empty_like(u), np.empty((S, T, batch, H), u.dtype)
    for t in range(T):
        for b in range(batch):
            for s in range(S):
                if starts[b, t]:
                    state[s, b] = 0
                copy(state[s, b], before[s, t, b])
            copy(bias, v[t, b])
        add_product(v[t], state[0], W)
        for b in range(batch):
            if S == 2:
                lstm_step(u[t, b], v[t, b], state[0, b], state[1, b])
            else:
                gru_step(u[t, b], v[t, b], state[0, b])
            copy(state[0, b], y[b, t])
    return y, state, v, before


@kernel
def rnn_backward(
    u: Array, W: Array, starts: Array, v: Array, before: Array, dy: Array, dstate: Array
) -> tuple[Array, ...]:
    """Gradients of u, v and the first state, given those of y and the last state. Here W = W_hh."""
    (S, T, batch, H), dstate = before.shape, dstate.copy()
    du = np.empty_like(u)
    dv = du if S == 2 else np.empty_like(v)
    for t in range(T - 1, -1, -1):
        for b in range(batch):
            for j in range(H):
                dstate[0, b, j] += dy[b, t, j]
            if S == 2:
                lstm_step_back(u[t, b], v[t, b], before[1, t, b], du[t, b], dstate[0, b], dstate[1, b])
            else:
                gru_step_back(u[t, b], v[t, b], before[0, t, b], du[t, b], dv[t, b], dstate[0, b])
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
        y, state, v, before = call(rnn_forward, u, weight.T, bias, state, starts)
        ctx.save_for_backward(u, weight, starts, v, before)
        return y, state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dstate: Tensor) -> tuple[Tensor | None, ...]:
        *_, before = saved = ctx.saved_tensors
        du, dv, dstate = call(rnn_backward, *saved, dy, dstate)
        dv, h = dv.flatten(0, 1), before[0].flatten(0, 1)  # [T B, G] and [T B, H]
        return du, linear(dv.T, h.T), dv.sum(0), dstate, None


def run(rnn: nn.RNNBase, x: Tensor, state: dict[str, Tensor], starts: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """x [B, T, D]; state h, and c for an LSTM, [B, H]; starts [B, T] -> y [B, T, H], the last state."""
    plain = rnn.num_layers == 1 and rnn.batch_first and rnn.bias and not (rnn.bidirectional or rnn.proj_size)
    if not (plain and isinstance(rnn, nn.LSTM | nn.GRU)):
        raise ValueError(f"the Numba kernel takes a plain one-layer, batch-first LSTM or GRU, not {rnn}")
    names, gates = ("hc", 4) if isinstance(rnn, nn.LSTM) else ("h", 3)
    w_input, w_hidden, b_input, b_hidden = rnn.all_weights[0]
    (batch, T, _), H, first = x.shape, rnn.hidden_size, torch.stack([state[name] for name in names])
    shapes = (batch, T, rnn.input_size), (gates * H, H), (gates * H,), (len(names), batch, H), (batch, T)
    check_inputs("x, W_hh, b_hh, the stacked state and starts", (x, w_hidden, b_hidden, first, starts), shapes)
    u = linear(x.transpose(0, 1).contiguous(), w_input, b_input)  # [T, B, G]: time first, so that a step is one block
    y, last = Recurrence.apply(u, w_hidden, b_hidden, first, starts)
    return y, dict(zip(names, last))


def pick(rnn: nn.RNNBase, plain: Any) -> Any:
    """`run`, if for this layer it agrees with `plain`, the script's function of (x, state, starts); otherwise None."""
    names = "hc" if isinstance(rnn, nn.LSTM) else "h"

    def results(function: Any) -> list[Tensor]:
        shapes = [(3, 12, rnn.input_size), *[(3, rnn.hidden_size)] * len(names)]
        x, *state = (tensor.requires_grad_() for tensor in checks.noise(shapes, seed=0))
        y, last = function(x, dict(zip(names, state)), checks.example_starts(12))
        return checks.with_gradients([y, *last.values()], [x, *state, *rnn.parameters()])

    if not next(rnn.parameters()).is_cpu:  # built on the meta device, only to be counted
        return None
    return checks.checked(type(rnn).__name__, partial(run, rnn), plain, results) and run
