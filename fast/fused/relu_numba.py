"""The forward and backward passes of MLPs with ReLUs, on products that skip what the ReLUs have made 0.

Shapes: G networks side by side, B inputs, and for a layer K features in and N out.
"""

import numpy as np

from rightnet.fast.kernels.numba_common import Array, empty, kernel, zeros
from rightnet.fast.kernels.products import add_product
from rightnet.fast.kernels.simd import LANES, if_less, load, store
from rightnet.fast.kernels.sparse_products import PANEL, add_sparse_product

Layers = tuple[Array, ...]
Network = tuple[Layers, Layers]  # the weights [G, K, N] and the biases [G, 1, N]
STRIP = 8  # rows that are transposed together: rows of 256 floats compete for the same places in the cache


@kernel
def multiply_into(out: Array, x: Array, w: Array) -> None:
    """out += x w. A narrow result would leave most of a sparse product's panel idle."""
    if out.shape[1] > PANEL // 2:
        add_sparse_product(out, x, w)
    else:
        add_product(out, x, w)


@kernel
def layer(x: Array, weight: Array, bias: Array, has_relu: bool) -> Array:
    """x [G or 1, B, K], weight [G, K, N] and bias [G, 1, N] → [G, B, N]"""
    y = empty((len(weight), x.shape[1], weight.shape[2]))
    for g in range(len(y)):
        for i in range(y.shape[1]):
            for j in range(0, y.shape[2], LANES):
                store(y, (g, i, j), load(bias, (g, 0, j)))
        multiply_into(y[g], x[g % len(x)], weight[g])
        for i in range(y.shape[1] if has_relu else 0):
            for j in range(0, y.shape[2], LANES):
                z = load(y, (g, i, j))
                store(y, (g, i, j), if_less(z, 0, 0, z))  # in this form, NaN stays NaN
    return y


@kernel
def weight_gradients(x: Array, dy: Array) -> tuple[Array, Array]:
    (G, B, N), K = dy.shape, x.shape[2]
    dweight, dbias = zeros((G, K, N)), zeros((G, 1, N))
    for g in range(G):
        multiply_into(dweight[g], x[g % len(x)].T, dy[g])
        for i in range(B):
            for j in range(0, N, LANES):
                store(dbias, (g, 0, j), load(dbias, (g, 0, j)) + load(dy, (g, i, j)))
    return dweight, dbias


@kernel
def input_gradient(x: Array, transposed_weight: Array, dy: Array, follows_relu: bool) -> Array:
    """The gradient of x, or if a ReLU made x, of what went into that."""
    dx = zeros(x.shape)
    for g in range(len(dy)):
        multiply_into(dx[g % len(x)], dy[g], transposed_weight[g])
    for g in range(len(x) if follows_relu else 0):
        for i in range(x.shape[1]):
            for j in range(0, x.shape[2], LANES):
                store(dx, (g, i, j), if_less(0, load(x, (g, i, j)), load(dx, (g, i, j)), 0))
    return dx


@kernel
def forward(x: Array, network: Network) -> list[Array]:
    """x [1, B, K] and then each layer's outputs [G, B, N]."""
    (weights, biases), activations = network, [x]
    for n in range(len(weights)):
        activations.append(layer(activations[n], weights[n], biases[n], n < len(weights) - 1))
    return activations


@kernel
def backward(activations: list[Array], transposed_weights: Layers, dy: Array, for_x: bool) -> list[Array]:
    """The gradient of x alone if `for_x`, and otherwise those of each layer's weight and bias in turn."""
    gradients = []
    for n in range(len(transposed_weights) - 1, -1, -1):
        if not for_x:
            dweight, dbias = weight_gradients(activations[n], dy)
            gradients.append(dbias)
            gradients.append(dweight)
        if n or for_x:
            dy = input_gradient(activations[n], transposed_weights[n], dy, n > 0)
    return [dy] if for_x else gradients[::-1]


@kernel
def transposed(x: Array) -> Array:
    """[G, K, N] → [G, N, K]"""
    G, K, N = x.shape
    result = empty((G, N, K))
    for g in range(np.uintp(G)):
        for first in range(0, K, STRIP):
            for j in range(np.uintp(N)):
                for i in range(np.uintp(first), np.uintp(min(first + STRIP, K))):
                    result[g, j, i] = x[g, i, j]
    return result
