"""One acting step of TrXL or GTrXL as a fused CPU kernel: `Player.step` equals `ppo_trxl.Core.forward` at T = 1.

At small widths that call is a hundred tiny operations, and its time is their overhead. Training takes another path,
so the drift meter compares the two at every update. A layer's weights are packed once a rollout.

Shapes: B batch, D features, F inner features, H heads, d = D / H, W the window, S slots for steps.
"""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor
from torch.nn import functional as F

from rightnet.fast.kernels.numba_common import ONE, Array, empty, exp, kernel, sigmoid, tanh, zeros
from rightnet.fast.kernels.products import array, dense
from rightnet.fast.kernels.simd import LANES, full, highest, if_less, load, load_scores, store, total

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
    size = x.shape[1] * outputs
    end = size + biased * outputs
    return dense(x, weights[:size].reshape(-1, outputs), weights[size:end]), weights[end:]


@kernel
def relu(x: Array) -> Array:
    for b in range(len(x)):
        for j in range(0, x.shape[1], LANES):
            store(x, (b, j), if_less(load(x, (b, j)), 0, 0, load(x, (b, j))))
    return x


@kernel
def layer_norm(x: Array, weights: Array) -> Array:
    y, D = empty(x.shape), x.shape[1]
    for b in range(len(x)):
        mean = variance = float32(0)
        for j in range(D):
            mean += x[b, j]
        mean /= float32(D)
        for j in range(D):
            variance += (x[b, j] - mean) * (x[b, j] - mean)
        scale = ONE / np.sqrt(variance / float32(D) + EPSILON)
        for j in range(0, D, LANES):
            store(y, (b, j), (load(x, (b, j)) - mean) * scale * load(weights, (j,)) + load(weights, (D + j,)))
    return y


@kernel
def gate(x: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    D, result = x.shape[1], empty(x.shape)
    from_y, weights = linear(y, weights, 3 * D, False)
    from_x, weights = linear(x, weights, 2 * D, False)
    for b in range(len(x)):
        for j in range(0, D, LANES):
            store(result, (b, j), sigmoid(load(from_y, (b, j)) + load(from_x, (b, j))) * load(x, (b, j)))
    from_reset_x, weights = linear(result, weights, D, False)
    for b in range(len(x)):
        for j in range(0, D, LANES):
            z = sigmoid(load(from_y, (b, D + j)) + load(from_x, (b, D + j)) - load(weights, (j,)))
            h = tanh(load(from_y, (b, 2 * D + j)) + load(from_reset_x, (b, j)))
            store(result, (b, j), load(x, (b, j)) + z * (h - load(x, (b, j))))
    return result, weights[D:]


@kernel
def attend(qkv: Array, biases: Array, ages: Array, k: Array, v: Array, R: Array, slot: int) -> Array:
    """Write the step's keys and values into this slot of [B, H, S, d], and attend to it and the W before it."""
    (B, H, _, d), W = k.shape, R.shape[1] - 1
    D, y, scores, scale = H * d, zeros((B, H, d)), empty((W + 1,)), ONE / np.sqrt(float32(d))
    for b in range(B):
        for h in range(H):
            at, first, top, mass = h * d, max(0, W - ages[b]), full(-np.inf), full(0)
            for j in range(0, d, LANES):
                store(k, (b, h, slot, j), load(qkv, (b, D + at + j)))
                store(v, (b, h, slot, j), load(qkv, (b, 2 * D + at + j)))
            for w in range(first, W + 1):
                score = full(0)
                for j in range(0, d, LANES):
                    query = load(qkv, (b, at + j))
                    score += (query + load(biases, (at + j,))) * load(k, (b, h, slot - W + w, j))
                    score += (query + load(biases, (D + at + j,))) * load(R, (h, w, j))
                scores[w] = scale * total(score)
            for w in range(first, W + 1, LANES):
                top = if_less(top, load_scores(scores, (w,)), load_scores(scores, (w,)), top)
            peak = highest(top)
            for w in range(first, W + 1, LANES):
                share = exp(load_scores(scores, (w,)) - peak)
                mass += share
                store(scores, (w,), share)
            for j in range(0, d, LANES):
                read = full(0)
                for w in range(first, W + 1):
                    read += scores[w] * load(v, (b, h, slot - W + w, j))
                store(y, (b, h, j), read / total(mass))
    return y.reshape(B, D)


@kernel
def layer_step(
    x: Array, ages: Array, slot: int, inner: int, gating: bool, k: Array, v: Array, R: Array, packed: Array
) -> Array:
    """x [B, D] → the layer's outputs."""
    D = x.shape[1]
    norm1, norm2 = packed, packed[2 * D :]
    qkv, weights = linear(layer_norm(x, norm1) if gating else x, packed[6 * D :], 3 * D, False)
    y, feed_forward = linear(attend(qkv, packed[4 * D :], ages, k, v, R, slot), weights, D, False)
    gates = feed_forward[2 * D * inner + inner + D :]
    x, gates = gate(x, relu(y), gates) if gating else (layer_norm(x + y, norm1), gates)
    y, weights = linear(layer_norm(x, norm2) if gating else x, feed_forward, inner, True)
    y, _ = linear(relu(y), weights, D, True)
    return gate(x, relu(y), gates)[0] if gating else layer_norm(x + y, norm2)


def cache_of(layer: Any, n: int, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """What layer n's cache has in the state, with all that the kernel needs added."""
    cache = {name.removeprefix(f"cache{n}."): x for name, x in state.items() if name.startswith(f"cache{n}.")}
    memory = state[f"memory{n}"]
    cache = cache or layer.attention.project(layer.norm1(memory) if layer.gating else memory)
    if "packed" not in cache:
        _, heads, window, size = cache["k"].shape
        cache |= {"positions": cache.get("R", memory.new_zeros(heads, window + 1, size)), "packed": pack(layer)}
    return cache | {"positions": cache["positions"].contiguous()}


class Player:
    """Acts for one rollout, as ppo_acting.py asks. Its state is the episodes' ages and the next slot.

    The memory has a slot for each step to come, so that nothing is moved. A step that is only a look ahead writes
    its slot too, and the real one writes it again.
    """

    def __init__(self, core: Any, state: dict[str, Tensor], steps: int) -> None:
        self.window, self.first = core.window, (array(state["age"]), core.window)
        self.caches = [cache_of(layer, n, state) for n, layer in enumerate(core.layers)]
        self.memories, self.layers = [], []
        for n, (layer, cache) in enumerate(zip(core.layers, self.caches)):
            pasts = state[f"memory{n}"], cache["k"], cache["v"]
            memory, k, v = (array(F.pad(past, (0, 0, 0, steps + 1))) for past in pasts)
            sizes = layer.feed_forward[0].out_features, layer.gating
            self.layers.append((*sizes, k, v, array(cache["positions"]), array(cache["packed"])))
            self.memories.append(memory)

    def step(self, x: Array, state: tuple[Array, int], starts: Array) -> tuple[Array, tuple[Array, int]]:
        ages, slot = state[0] * ~starts, state[1]
        for memory, layer in zip(self.memories, self.layers):
            if memory.shape[::2] != x.shape or len(layer[2]) != len(x):  # the kernel checks no bounds
                raise ValueError(f"the state does not suit inputs of shape {x.shape}")
            memory[:, slot] = x
            x = layer_step(x, ages, slot, *layer)
        return x, (ages + 1, slot + 1)

    def export(self, state: tuple[Array, int]) -> dict[str, Tensor]:
        exported, window = {"age": torch.from_numpy(state[0])}, slice(state[1] - self.window, state[1])
        for n, (memory, cache, (_, _, k, v, *_)) in enumerate(zip(self.memories, self.caches, self.layers)):
            cache = cache | {"k": torch.from_numpy(k[:, :, window]), "v": torch.from_numpy(v[:, :, window])}
            exported[f"memory{n}"] = torch.from_numpy(memory[:, window])
            exported |= {f"cache{n}.{name}": x for name, x in cache.items()}
        return exported


def suits(core: Any) -> bool:
    weights = sum(weight.numel() for weight in core.layers[0].parameters())
    has_usual_norms = all(layer.norm1.eps == layer.norm2.eps == 1e-5 for layer in core.layers)
    return not core.absolute and weights <= MOST_WEIGHTS and has_usual_norms
