"""What the Numba kernels share: how they are compiled and called, and activation functions that vectorise.

LLVM turns an innermost loop over adjacent, independent channels into SIMD instructions for the CPU at hand. That
needs an `exp` without a library call, and float32 constants throughout.
"""

import math
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32, int32
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

ONE, TWO = float32(1), float32(2)
LOG2_E = float32(math.log2(math.e))
EXP2_TAYLOR = tuple(float32(math.log(2) ** i / math.factorial(i)) for i in reversed(range(8)))
CHECKSUM = zlib.crc32(Path(__file__).read_bytes())


def kernel(function: Callable[..., Any], exact: bool = False) -> Callable[..., Any]:
    """Compile on first use, and keep the machine code on disk. An `exact` kernel rounds just as Python would."""
    # Cached code imports the module that compiled it, so `fast` and `rightnet.fast` each need their own entry.
    # Numba notices an edit to the kernel's own file only; the checksum makes one to this file count too.
    function.__qualname__ = f"{function.__module__}.{function.__name__}_{CHECKSUM}"
    # Allow fused multiply-adds and sums in SIMD order. The rest of fastmath would assume that NaN never occurs.
    fastmath: Any = False if exact else {"contract", "reassoc"}
    with suppress(RuntimeError):  # there is no folder that it may write to
        return numba.njit(function, cache=True, fastmath=fastmath)
    return numba.njit(function, fastmath=fastmath)


# For functions of one number. NumPy's error model drops the test for division by zero, which would prevent SIMD.
inline = numba.njit(fastmath={"contract"}, error_model="numpy", forceinline=True)


@inline
def exp(z: float32) -> float32:
    """e^z = 2^k 2^r for a whole k and |r| ≤ 1/2: 2^k is a float's exponent field, and 2^r a short Taylor series."""
    power = z * LOG2_E
    clamped = power if power > float32(-127) else float32(-127)  # the field reads 2^-127 as 0 ...
    clamped = clamped if clamped < float32(128) else float32(128)  # ... and 2^128 as infinity
    k = np.rint(clamped)
    r = clamped - k
    series = EXP2_TAYLOR[0]
    for coefficient in EXP2_TAYLOR[1:]:
        series = series * r + coefficient
    two_to_k = int32((int32(k) + 127) << 23).view(float32)
    return z if np.isnan(z) else two_to_k * series


@inline
def sigmoid(z: float32) -> float32:
    return ONE / (ONE + exp(-z))


@inline
def tanh(z: float32) -> float32:
    """2 σ(2z) - 1. Near 0 that difference cancels, so a Padé approximant takes over."""
    square = z * z
    near_zero = z * (float32(105) + float32(10) * square) / (float32(105) + (float32(45) + square) * square)
    elsewhere = TWO * sigmoid(TWO * z) - ONE
    return near_zero if square < float32(0.25) else elsewhere


def call(function: Callable[..., tuple[Array, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Apply a function of arrays to tensors. Contiguous tensors are shared, not copied."""
    return tuple(map(torch.from_numpy, function(*[tensor.contiguous().numpy(force=True) for tensor in tensors])))


def check_inputs(names: str, inputs: tuple[Tensor, ...], expected: tuple[tuple[int, ...], ...]) -> None:
    """The kernels check no bounds, so a wrong shape must stop here. The last input is `starts`."""
    *floats, starts = inputs
    shapes = tuple([tensor.shape for tensor in inputs])
    if shapes != expected:
        raise ValueError(f"{names} must have shapes {expected}, not {tuple(map(tuple, shapes))}")
    if not all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in floats):
        raise TypeError("the Numba kernels take float32 tensors on the CPU")
    if not starts.is_cpu or starts.dtype != torch.bool:
        raise TypeError("starts must be a bool tensor on the CPU")
