"""Moves batches between NumPy, torch and any library that speaks DLPack, such as JAX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor


def map_parts(function: Callable[..., Any], space: Any, *batches: Any) -> Any:
    """Call `function(part, ...)` for each innermost space, with what each batch has for it."""
    if isinstance(space, spaces.Dict):
        return {key: map_parts(function, part, *(x[key] for x in batches)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map_parts(function, part, *(x[n] for x in batches)) for n, part in enumerate(space))
    return function(space, *batches)


def is_foreign(x: Any) -> bool:
    return hasattr(x, "__dlpack__") and not isinstance(x, (np.ndarray, Tensor))


def as_array(x: Any) -> np.ndarray:
    """It may share its memory with x."""
    return x.numpy(force=True) if isinstance(x, Tensor) else np.asarray(x)


def as_tensor(x: Any, device: torch.device) -> Tensor:
    """Without a copy, if x is on that device."""
    return (torch.from_dlpack(x) if is_foreign(x) else torch.as_tensor(x)).detach().to(device)


def device_of(x: Any) -> torch.device:
    return torch.from_dlpack(x).device if is_foreign(x) else x.device if isinstance(x, Tensor) else torch.device("cpu")


def sender_like(example: Any) -> Callable[[Any], Any]:
    """A function that turns an array or a tensor into one of the example's library, on its device."""
    device = device_of(example)
    if is_foreign(example):
        library = example.__array_namespace__()
        return lambda x: library.from_dlpack(as_tensor(x, device).contiguous()) if isinstance(x, Tensor) else x
    return (lambda x: as_tensor(x, device)) if isinstance(example, Tensor) else as_array


def choose_rows(rows: Any, chosen: Any, other: Any) -> Any:
    """A new array or tensor, with these rows from `chosen`."""
    where: Any = torch.where if isinstance(rows, Tensor) else np.where
    return where(rows.reshape(-1, *[1] * (other.ndim - 1)), chosen, other)
