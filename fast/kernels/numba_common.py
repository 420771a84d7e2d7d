"""What the Numba kernels share: how they are compiled and called, and an `exp` that vectorises.

That takes a number, or a vector of simd.py. It makes no library call, and keeps to float32.
"""

import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32
from numpy.typing import NDArray
from torch import Tensor

from rightnet.fast.traces.recorder import outside_torch

from .disk_cache import kept_on_disk
from .simd import if_less, split_power

Array = NDArray[Any]

ONE = float32(1)
LOG2_E = float32(math.log2(math.e))
EXP2_TAYLOR = tuple(float32(math.log(2) ** i / math.factorial(i)) for i in reversed(range(8)))
HELPERS = ("numba_common", "simd", "products")
SOURCES = [*Path(__file__).parents[1].glob("*/*_numba.py"), *(Path(__file__).with_stem(name) for name in HELPERS)]
CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in sorted(SOURCES)))


def kernel(function: Callable[..., Any], exact: bool = False) -> Callable[..., Any]:
    """Compile on first use, and keep the machine code on disk. An `exact` kernel rounds just as Python would."""
    # Cached code imports the module that compiled it, so `fast` and `rightnet.fast` each need their own entry.
    # Numba notices an edit to the kernel's own file only; the checksum makes one to those that it calls count.
    function.__qualname__ = f"{function.__module__}.{function.__name__}_{CHECKSUM}"
    # Allow fused multiply-adds and sums in SIMD order. The rest of fastmath would assume that NaN never occurs.
    fastmath: Any = False if exact else {"contract", "reassoc"}
    return kept_on_disk(numba.njit(function, fastmath=fastmath))


# For small functions. NumPy's error model drops the test for division by zero, which would prevent SIMD.
inline = numba.njit(fastmath={"contract"}, error_model="numpy", forceinline=True)


@inline
def exp(z: Any) -> Any:
    """e^z = 2^k 2^r for a whole k and |r| ≤ 1/2: 2^k is a float's exponent field, and 2^r a short Taylor series."""
    power = z * LOG2_E
    power = if_less(power, -127, -127, power)  # in this form, NaN stays NaN
    two_to_k, r = split_power(if_less(128, power, 128, power))
    series = EXP2_TAYLOR[0] * r + EXP2_TAYLOR[1]
    for coefficient in EXP2_TAYLOR[2:]:
        series = series * r + coefficient
    return two_to_k * series


@kernel
def empty(shape: Any) -> Array:
    """A float32 array that begins at a cache line, so that no vector straddles two."""
    size = 1
    for length in shape:
        size *= length
    memory = np.empty(size + 15, float32)
    first = -np.intp(memory.ctypes.data) // 4 % 16
    return memory[first : first + size].reshape(shape)


@kernel
def zeros(shape: Any) -> Array:
    result = empty(shape)
    result.ravel()[:] = 0
    return result


def call(function: Callable[..., tuple[Array, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Apply a function of arrays to tensors. Contiguous tensors are shared, not copied."""

    def on_arrays(*given: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.from_numpy, function(*[tensor.numpy(force=True) for tensor in given])))

    return outside_torch(on_arrays, [tensor.contiguous() for tensor in tensors])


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
