"""Matrix products and dense layers for small networks, where a call into PyTorch costs more than its arithmetic."""

import numpy as np
from torch import Tensor, nn

from .numba_common import ONE, Array, empty, kernel, tanh, zeros
from .simd import LANES, load, store

TERMS = 128  # of each sum at a time, so that their part of w stays in the nearest cache


@kernel
def add_product(out: Array, x: Array, w: Array) -> None:
    """out [M, N] += x [M, K] w [K, N]. The rows of `out` and of `w` must be contiguous; x may be any view.

    A tile of `out`, four rows of two vectors, stays in registers while its sums are added up.
    """
    (M, N), K = out.shape, len(w)
    for first in range(0, K, TERMS):
        for left in range(0, N, 2 * LANES):
            right = left + LANES
            for a in range(0, M, 4):
                b, c, d = min(a + 1, M - 1), min(a + 2, M - 1), min(a + 3, M - 1)  # the last row may come again
                a0, a1 = load(out, (a, left)), load(out, (a, right))
                b0, b1 = load(out, (b, left)), load(out, (b, right))
                c0, c1 = load(out, (c, left)), load(out, (c, right))
                d0, d1 = load(out, (d, left)), load(out, (d, right))
                for k in range(np.uintp(first), np.uintp(min(first + TERMS, K))):  # unsigned: no test for k < 0
                    w0, w1 = load(w, (k, left)), load(w, (k, right))
                    a0, a1 = a0 + x[a, k] * w0, a1 + x[a, k] * w1
                    b0, b1 = b0 + x[b, k] * w0, b1 + x[b, k] * w1
                    c0, c1 = c0 + x[c, k] * w0, c1 + x[c, k] * w1
                    d0, d1 = d0 + x[d, k] * w0, d1 + x[d, k] * w1
                for row, sums0, sums1 in ((a, a0, a1), (b, b0, b1), (c, c0, c1), (d, d0, d1)):
                    store(out, (row, left), sums0)
                    store(out, (row, right), sums1)


@kernel
def transposed(x: Array) -> Array:
    result = empty((x.shape[1], x.shape[0]))
    for j in range(x.shape[1]):
        for i in range(x.shape[0]):
            result[j, i] = x[i, j]
    return result


@kernel
def dense(x: Array, weight: Array, bias: Array) -> Array:
    """x [M, K] weight [K, N] + bias [N]. An empty bias is none."""
    if x.shape[1] != len(weight):
        raise ValueError("the inputs do not suit the layer")
    y = empty((len(x), weight.shape[1]))
    for i in range(len(y)):
        for j in range(0, y.shape[1], LANES):
            store(y, (i, j), load(bias, (j,)))
    add_product(y, x, weight)
    return y


@kernel
def dense_tanh(x: Array, weight: Array, bias: Array) -> Array:
    y = dense(x, weight, bias)
    for i in range(len(y)):
        for j in range(0, y.shape[1], LANES):
            store(y, (i, j), tanh(load(y, (i, j))))
    return y


@kernel
def tanh_backward(y: Array, dy: Array) -> Array:
    dx = empty(y.shape)
    for i in range(len(y)):
        for j in range(0, y.shape[1], LANES):
            squashed = load(y, (i, j))
            store(dx, (i, j), load(dy, (i, j)) * (ONE - squashed * squashed))
    return dx


@kernel
def layer_gradients(x: Array, dy: Array) -> tuple[Array, Array]:
    """Those of an nn.Linear's weight [N, K] and bias [N], given its inputs and the gradient of its outputs."""
    dweight, dbias = zeros((dy.shape[1], x.shape[1])), zeros((dy.shape[1],))
    add_product(dweight, dy.T, x)
    for i in range(len(dy)):
        for j in range(0, len(dbias), LANES):
            store(dbias, (j,), load(dbias, (j,)) + load(dy, (i, j)))
    return dweight, dbias


def array(tensor: Tensor) -> Array:
    """The tensor's own memory, if that is contiguous."""
    return tensor.detach().contiguous().numpy()


def weights_of(layer: nn.Linear) -> tuple[Array, Array]:
    """The layer's present weights, as `dense` takes them."""
    return transposed(array(layer.weight)), np.zeros(0, np.float32) if layer.bias is None else array(layer.bias)
