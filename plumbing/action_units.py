"""What the agent's [-1, 1] means for each entry of a Box action."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

IS_SQUASHED = False  # whether this script's policy cannot leave [-1, 1]
NO_BOUND = 1e30  # many tasks write the largest float where they mean none
WIDE = 50  # bounds further apart than twice this may only stand in for "none"


class Ranges:
    """The bounds of the entries of some Boxes, as flat arrays."""

    def __init__(self, boxes: list[spaces.Box]) -> None:
        low = np.concatenate([[], *(box.low.ravel() for box in boxes)])
        high = np.concatenate([[], *(box.high.ravel() for box in boxes)])
        self.low = low.clip(-NO_BOUND, NO_BOUND)
        self.high = high.clip(-NO_BOUND, NO_BOUND)
        self.radius = (self.high - self.low) / 2
        self.is_open = np.concatenate([np.zeros(0, bool), *(lacks_a_bound(box).ravel() for box in boxes)])
        self.least = np.clip(0, self.low, self.high)  # the value that is nearest to zero
        self.is_wide = (self.radius > WIDE) & (abs(self.least) <= 1) & ~self.is_open


def lacks_a_bound(box: spaces.Box) -> np.ndarray:
    """For each entry. A Box of integers holds inf as its type's largest number, which some tasks write themselves."""
    is_open = ~(box.bounded_below & box.bounded_above)
    extent = np.maximum(-box.low.astype(float), box.high.astype(float))
    if box.dtype.kind == "f":
        return is_open | (extent >= NO_BOUND)
    return is_open | np.isin(extent, (2**31 - 1, 2**31, 2**32 - 1)) | (extent >= 2.0**63)


def action_units(ranges: Ranges, reach: Any = None, is_squashed: bool = False) -> tuple[Any, Any, Any]:
    """For each entry, the middle and half the width of what [-1, 1] stands for, and then any bends in the map to that.

    `reach` limits the half widths, and by default only the open entries', to 1. A part of a range lies as near to zero
    as it can. A squashed policy could never leave that part, so its map is a sinh that goes ten times as far.
    """
    if reach is None:
        reach = np.where(ranges.is_open, 1, np.inf)
    is_endless = np.maximum(-ranges.low, ranges.high) == NO_BOUND
    radius = np.minimum(ranges.radius, np.where(is_endless & np.isinf(reach), 1, reach))
    is_part = radius < ranges.radius
    middle = (ranges.high + ranges.low) / 2
    if not (is_squashed and is_part.any()):
        return np.where(is_part, np.clip(0, ranges.low + radius, ranges.high - radius), middle), radius, None
    ends = (np.array([ranges.low, ranges.high]) - ranges.least) / np.where(is_part, radius, np.inf)
    first, last = np.arcsinh(ends.clip(-10, 10))
    return np.where(is_part, ranges.least, middle), radius, ((last + first) / 2, (last - first) / 2)


def in_task_units(numbers: np.ndarray, units: tuple[Any, ...]) -> np.ndarray:
    middle, radius, bends = units
    if bends:
        shift, slope = bends  # 0 for an entry that is straight
        numbers = np.where(slope, np.sinh(shift + slope * numbers), numbers)
    return middle + radius * numbers
