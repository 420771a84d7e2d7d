"""A matrix product that skips the zeros of its left factor. After a ReLU, about half of the entries are zeros."""

import numpy as np

from .numba_common import Array, kernel, zeros
from .simd import LANES, load, load_whole, lowest_bit, store

PANEL = 8 * LANES  # the columns of the result whose sums stay in registers
TERMS = 64  # of each sum at a time: one for each bit of a mask. Their part of w stays in the nearest cache.
ROWS = 256  # of the result at a time, which stay in the second cache


@kernel
def mark_nonzeros(x: Array, top: int, first: int, masks: Array) -> None:
    """Bit k of masks[i] tells whether x[top + i, first + k] is not 0. The loops follow x's order in memory."""
    rows, terms = np.uintp(len(masks)), np.uintp(min(TERMS, x.shape[1] - first))
    down, along = np.uintp(top), np.uintp(first)  # unsigned: no test for an index below 0
    if x.flags.c_contiguous:
        for i in range(rows):
            mask = np.uint64(0)
            for k in range(terms):
                mask |= np.uint64(x[down + i, along + k] != 0) << k
            masks[i] = mask
    else:
        masks[:] = 0
        for k in range(terms):
            for i in range(rows):
                masks[i] |= np.uint64(x[down + i, along + k] != 0) << k


@kernel
def fill_panel(panel: Array, w: Array, first: int, left: int) -> None:
    """Copy TERMS rows and PANEL columns of w, or as many as it has, one row after another."""
    for k in range(min(TERMS, len(w) - first)):
        for j in range(0, PANEL, LANES):
            store(panel, (k * PANEL + j,), load(w, (first + k, left + j)))


@kernel
def add_panel(out: Array, x: Array, top: int, first: int, left: int, panel: Array, masks: Array) -> None:
    """To PANEL columns of each row of `out`, add the panel's marked rows, each times its entry of x."""
    for row, mask in enumerate(masks):
        if not mask:
            continue
        i = np.uintp(top + row)
        a, b = load(out, (i, left)), load(out, (i, left + LANES))
        c, d = load(out, (i, left + 2 * LANES)), load(out, (i, left + 3 * LANES))
        e, f = load(out, (i, left + 4 * LANES)), load(out, (i, left + 5 * LANES))
        g, h = load(out, (i, left + 6 * LANES)), load(out, (i, left + 7 * LANES))
        while mask:
            k = lowest_bit(mask)
            mask &= mask - np.uint64(1)
            at, y = np.intp(k) * PANEL, x[i, np.uintp(first) + k]
            a, b = a + y * load_whole(panel, (at,)), b + y * load_whole(panel, (at + LANES,))
            c, d = c + y * load_whole(panel, (at + 2 * LANES,)), d + y * load_whole(panel, (at + 3 * LANES,))
            e, f = e + y * load_whole(panel, (at + 4 * LANES,)), f + y * load_whole(panel, (at + 5 * LANES,))
            g, h = g + y * load_whole(panel, (at + 6 * LANES,)), h + y * load_whole(panel, (at + 7 * LANES,))
        for column, sums in ((0, a), (1, b), (2, c), (3, d), (4, e), (5, f), (6, g), (7, h)):
            store(out, (i, left + column * LANES), sums)


@kernel
def add_sparse_product(out: Array, x: Array, w: Array) -> None:
    """out [M, N] += x [M, K] w [K, N]. The rows of `out` and of w must be contiguous; x may be any view."""
    (M, N), K = out.shape, len(w)
    if x.shape != (M, K) or w.shape[1] != N:
        raise ValueError("the factors do not suit each other")
    panel = zeros((TERMS * PANEL,))
    for top in range(0, M, ROWS):
        masks = np.empty(min(ROWS, M - top), np.uint64)
        for first in range(0, K, TERMS):
            mark_nonzeros(x, top, first, masks)
            for left in range(0, N, PANEL):
                fill_panel(panel, w, first, left)
                add_panel(out, x, top, first, left, panel, masks)
