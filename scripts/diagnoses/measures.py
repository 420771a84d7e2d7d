"""The task's own measures: the numbers in the last `info` of an episode."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping

import numpy as np

LARGEST = float(np.finfo(np.float32).max)  # TensorBoard stores float32


def measures_of(info: object) -> dict[str, float]:
    """The finite numbers and booleans in an info, by key. Those in a nested dict are named `outer/inner`."""
    return dict(named_numbers(info, depth=3))


def named_numbers(info: object, depth: int) -> list[tuple[str, float]]:
    if not isinstance(info, Mapping) or not depth:
        return []
    found = []
    for key, value in info.items():
        if (name := name_of(key)) is None:
            continue
        if (number := as_number(value)) is not None:
            found.append((name, number))
        else:
            found += [(f"{name}/{inner}", x) for inner, x in named_numbers(value, depth - 1)]
    return found


def name_of(key: object) -> str | None:
    """A key as part of a tag. Private keys, and masks, have none."""
    if not isinstance(key, (str, numbers.Integral)):
        return None
    name = re.sub(r"[^\w./-]+", "_", str(key).strip())[:80]
    return name if name and not str(key).startswith("_") and name != "action_mask" else None


def as_number(value: object) -> float | None:
    """One finite real number, which may be a boolean, or be alone in an array or a tensor."""
    if hasattr(value, "item") and all(side == 1 for side in getattr(value, "shape", (0,))):
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) and abs(value) <= LARGEST else None  # type: ignore[operator]
