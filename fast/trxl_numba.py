"""One acting step of TrXL or GTrXL as a fused CPU kernel: `step` equals `ppo_trxl.Core.forward` at T = 1.

At small widths that call is a hundred tiny operations, and its time is their overhead. Training stays in PyTorch, so
the drift meter compares the two at every update. A layer's weights are packed once a rollout, into its cache.

Shapes: B batch, D features, F inner features, H heads, d = D / H, W the window.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from . import checks
from .numba_common import ONE, Array, call, exp, kernel, sigmoid, tanh

MOST_WEIGHTS = 2**19  # in a layer; beyond this PyTorch's matrix products win
EPSILON = float32(1e-5)  # LayerNorm's


def pack(layer: Any) -> Tensor:
    """The layer's weights in one vector, with the matrices transposed. `layer_step` reads them in this order."""
    attention, (widen, _, narrow) = layer.attention, layer.feed_forward
    parts = [layer.norm1.weight, layer.norm1.bias, layer.norm2.weight, layer.norm2.bias]
    parts += [getattr(attention, name, torch.zeros_like(layer.norm1.bias)).flatten() for name in "uv"]
    parts += [torch.cat([attention.query.weight, attention.key_value.weight]), attention.out.weight]
    parts += [widen.weight, widen.bias, narrow.weight, narrow.bias]
    for gate in (layer.gate1, layer.gate2) if layer.gating else ():
        parts += [gate.from_y.weight, gate.from_x.weight, gate.from_reset_x.weight, gate.bias]
    return torch.cat([part.t().flatten() for part in parts])


@kernel
def linear(x: Array, weights: Array, outputs: int, biased: bool) -> tuple[Array, Array]:
    """x times the matrix that `weights` begins with, plus any bias after it; and the weights that follow."""
    inputs, y = len(x), np.zeros(outputs, float32)
    for i in range(0, inputs - 3, 4):  # four rows at a time, to store y less often
        w0, w1 = weights[i * outputs :], weights[(i + 1) * outputs :]
        w2, w3 = weights[(i + 2) * outputs :], weights[(i + 3) * outputs :]
        x0, x1, x2, x3 = x[i], x[i + 1], x[i + 2], x[i + 3]
        for j in range(outputs):
            y[j] += x0 * w0[j] + x1 * w1[j] + x2 * w2[j] + x3 * w3[j]
    for i in range(inputs - inputs % 4, inputs + biased):
        add(y, x[i] if i < inputs else ONE, weights[i * outputs :])
    return y, weights[(inputs + biased) * outputs :]


@kernel
def add(y: Array, factor: float32, x: Array) -> Array:
    for j in range(len(y)):
        y[j] += factor * x[j]
    return y


@kernel
def relu(x: Array) -> Array:
    for j in range(len(x)):
        x[j] = 0 if x[j] < 0 else x[j]
    return x


@kernel
def layer_norm(x: Array, weights: Array) -> Array:
    D, y, mean, variance = len(x), np.empty(len(x), float32), float32(0), float32(0)
    for j in range(D):
        mean += x[j]
    mean /= float32(D)
    for j in range(D):
        variance += (x[j] - mean) * (x[j] - mean)
    scale = ONE / np.sqrt(variance / float32(D) + EPSILON)
    for j in range(D):
        y[j] = (x[j] - mean) * scale * weights[j] + weights[D + j]
    return y


@kernel
def gate(x: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    D, result = len(x), np.empty(len(x), float32)
    from_y, weights = linear(y, weights, 3 * D, False)
    from_x, weights = linear(x, weights, 2 * D, False)
    for j in range(D):
        result[j] = sigmoid(from_y[j] + from_x[j]) * x[j]
    from_reset_x, weights = linear(result, weights, D, False)
    z_y, z_x, h_y = from_y[D:], from_x[D:], from_y[2 * D :]
    for j in range(D):
        result[j] = x[j] + sigmoid(z_y[j] + z_x[j] - weights[j]) * (tanh(h_y[j] + from_reset_x[j]) - x[j])
    return result, weights[D:]


@kernel
def attend(query: Array, u: Array, v: Array, keys: Array, new_key: Array, R: Array, first: int) -> Array:
    """One head's attention [W + 1] over the cached keys [W, d], from slot `first` on, and over the step's own."""
    (W, d), scores = keys.shape, np.full(len(R), -np.inf, float32)
    top, total = float32(-np.inf), float32(0)
    for slot in range(first, W + 1):
        key, position, score = keys[slot] if slot < W else new_key, R[slot], float32(0)
        for j in range(d):
            score += (query[j] + u[j]) * key[j] + (query[j] + v[j]) * position[j]
        scores[slot] = score / np.sqrt(float32(d))
        top = max(top, scores[slot])
    for slot in range(W + 1):
        scores[slot] = exp(scores[slot] - top)
        total += scores[slot]
    for slot in range(W + 1):
        scores[slot] /= total
    return scores


@kernel
def append(past: Array, new: Array, result: Array) -> None:
    """result [W, ·] ← all but the oldest row of `past`, and then `new`."""
    kept, target = past[1:].ravel(), result.ravel()
    for j in range(len(kept)):
        target[j] = kept[j]
    for j in range(result.shape[1]):
        result[-1, j] = new[j]


@kernel
def layer_step(
    inner: int, gating: bool, xs: Array, ages: Array, memory: Array, k: Array, v: Array, R: Array, packed: Array
) -> tuple[Array, Array, Array, Array]:
    """xs [B, D] → the outputs, the next memory [B, W, D], and the next keys and values [B, H, W, d]."""
    B, H, W, d = k.shape
    D, outputs = H * d, np.zeros_like(xs)
    next_memory, next_k, next_v = np.empty_like(memory), np.empty_like(k), np.empty_like(v)
    norm1, norm2, bias_u, bias_v = packed, packed[2 * D :], packed[4 * D :], packed[5 * D :]
    for b in range(B):
        x, heads, first = xs[b], np.zeros(D, float32), max(0, W - ages[b])
        append(memory[b], x, next_memory[b])
        qkv, weights = linear(layer_norm(x, norm1) if gating else x, packed[6 * D :], 3 * D, False)
        for h, at in enumerate(range(0, D, d)):
            new_key, new_value = qkv[D + at :], qkv[2 * D + at :]
            shares = attend(qkv[at:], bias_u[at:], bias_v[at:], k[b, h], new_key, R[h], first)
            head, _ = linear(shares[first:W], v[b, h, first:].ravel(), d, False)
            add(heads[at : at + d], ONE, add(head, shares[W], new_value))
            append(k[b, h], new_key, next_k[b, h])
            append(v[b, h], new_value, next_v[b, h])
        y, feed_forward = linear(heads, weights, D, False)
        gates = feed_forward[2 * D * inner + inner + D :]
        x, gates = gate(x, relu(y), gates) if gating else (layer_norm(add(y, ONE, x), norm1), gates)
        y, weights = linear(layer_norm(x, norm2) if gating else x, feed_forward, inner, True)
        y, _ = linear(relu(y), weights, D, True)
        add(outputs[b], ONE, gate(x, relu(y), gates)[0] if gating else layer_norm(add(y, ONE, x), norm2))
    return outputs, next_memory, next_k, next_v


def step(core: Any, x: Tensor, state: dict[str, Tensor], starts: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """For x [B, 1, D], and a state that holds the layers' caches."""
    x, age = x[:, 0], state["age"] * ~starts[:, 0]
    state = state | {"age": age + 1}
    for n, layer in enumerate(core.layers):
        names = (f"memory{n}", f"cache{n}.k", f"cache{n}.v", f"cache{n}.positions", f"cache{n}.packed")
        if names[-1] not in state:
            _, heads, window, size = state[f"cache{n}.k"].shape
            R = state.get(f"cache{n}.R", x.new_zeros(heads, window + 1, size))
            state |= zip(names[-2:], (R.contiguous(), pack(layer)))
        if state[names[0]].shape[::2] != x.shape or len(state[names[1]]) != len(x):  # the kernel checks no bounds
            raise ValueError(f"the state does not suit inputs of shape {tuple(x.shape)}")
        this_layer = partial(layer_step, layer.feed_forward[0].out_features, layer.gating)
        x, *results = call(this_layer, x, age, *(state[name] for name in names))
        state |= zip(names, results)
    return x[:, None], state


def pick(core: Any) -> Any:
    """`step`, if it suits this core and agrees with its forward, which must not use a kernel yet; otherwise None."""
    weights = list(core.layers[0].parameters())
    if core.absolute or not weights[0].is_cpu or sum(map(Tensor.numel, weights)) > MOST_WEIGHTS:
        return None

    @torch.no_grad()
    def results(function: Any) -> list[Tensor]:
        (x,), starts, outputs = checks.noise([(3, 12, core.output_dim)], seed=0), checks.example_starts(12), []
        _, state = core(x[:, :8], core.initial_state(3), starts[:, :8])
        for t in range(8, 12):
            y, state = function(x[:, t : t + 1], state, starts[:, t : t + 1])
            outputs += [y, *(value for name, value in sorted(state.items()) if name.startswith("memory"))]
        return outputs

    return checks.checked("transformer", partial(step, core), core, results) and step
