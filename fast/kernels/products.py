"""Small matrix products, for use within a kernel."""

import numpy as np

from .numba_common import Array, empty, kernel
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
