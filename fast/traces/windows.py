"""A state that slides, such as a transformer's keys: each step appends to it, and drops its oldest part.

As written, that copies the whole window at every step. A trace keeps it in a buffer with room ahead instead, and copies
it only when that is used up, or when a step begins from any other state than the latest. So no result is ever changed.
"""

from torch import Tensor

LEAST_BYTES = 2**16  # a smaller one is copied in no time


def resized(x: Tensor, axis: int, size: int) -> Tensor:
    return x.as_strided((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.stride())


class Window:
    """An input, as one recording finds it used."""

    def __init__(self, x: Tensor, has_room: bool = False, axis: int | None = None) -> None:
        self.x = x
        self.has_room = has_room
        self.axis = axis
        self.added = 0  # by a step

    def can_take(self, old: Tensor, new: Tensor, axis: int) -> bool:
        """`old` lies in the input's buffer. It must be the input's end along this axis."""
        x = self.x
        if self.added or x.nbytes < LEAST_BYTES or old.ndim != x.ndim or self.axis not in (None, axis):
            return False
        dropped = x.shape[axis] - old.shape[axis]
        end = x.narrow(axis, dropped, old.shape[axis]) if dropped >= 0 else x
        is_end = (old.shape, old.stride(), old.storage_offset()) == (end.shape, end.stride(), end.storage_offset())
        return is_end and new.dtype == x.dtype and 0 < 8 * new.shape[axis] <= x.shape[axis]

    def take(self, axis: int, added: int) -> None:
        self.axis = axis
        self.added = added


class Room:
    """Where a window lies from one call of a trace to the next."""

    def __init__(self, axis: int, added: int) -> None:
        self.axis = axis
        self.added = added
        self.latest: Tensor | None = None
        self.left = 0  # places ahead of that

    def place(self, x: Tensor) -> Tensor:
        """x, with room for a step after it."""
        if x is not self.latest or self.left < self.added:
            self.left = length = x.shape[self.axis]
            shape = [*x.shape]
            shape[self.axis] = 2 * length
            x = x.new_empty(shape).narrow(self.axis, 0, length).copy_(x)
        self.left -= self.added
        return x

    def advance(self, x: Tensor) -> Tensor:
        self.latest = x.as_strided(x.shape, x.stride(), x.storage_offset() + self.added * x.stride(self.axis))
        return self.latest
