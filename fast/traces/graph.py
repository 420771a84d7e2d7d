"""What a trace consists of. A view of a tensor costs nothing: it is only another way to index a buffer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(eq=False)
class Buffer:
    size: int  # in bytes
    kept: Tensor | None = None  # if it outlasts a call, as a weight does, a tensor that has its memory


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    offset: int  # this and the strides count elements
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def merged(self) -> "View":
        """With the fewest axes. Two views that visit the same elements in the same order then are equal."""
        shape: list[int] = []
        strides: list[int] = []
        for size, stride in zip(self.shape, self.strides):
            if shape and strides[-1] == size * stride:
                shape[-1] *= size
                strides[-1] = stride
            elif size != 1:
                shape.append(size)
                strides.append(stride)
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def cuts(self) -> set[int]:
        """After how many elements each axis begins again."""
        return {math.prod(self.shape[axis:]) for axis in range(len(self.shape) + 1)}

    def stride_after(self, elements: int) -> int:
        """The stride of an axis that advances after this many elements. It may be part of a longer one."""
        for size, stride in zip(self.shape[::-1], self.strides[::-1]):
            if elements < size:
                return stride * elements
            elements //= size
        return 0

    def span(self, period: int) -> tuple[int, int]:
        """Its first and last offsets, if whole periods are left out."""
        first = self.offset % period
        return first, first + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides) if stride % period)

    def overlaps(self, other: "View") -> bool:
        """False only if that is certain, as for two blocks of a matrix's columns."""
        if self.dtype != other.dtype or any(stride < 0 for stride in self.strides + other.strides):
            return True
        for period in filter(None, (self.buffer.size, *self.strides)):
            earlier, later = sorted([self.span(period), other.span(period)])
            if earlier[1] < later[0] and later[1] < period:
                return False
        return True


Operand = View | float


class Map(NamedTuple):
    """out = operation(*operands), for each element. In a reduction, `out` repeats and is the first operand too."""

    operation: str
    dtype: torch.dtype  # in which it computes
    out: View
    operands: tuple[Operand, ...]

    @property
    def reads(self) -> list[View]:
        return [x for x in self.operands if isinstance(x, View)]

    @property
    def writes(self) -> list[View]:
        return [self.out]

    @property
    def reduces(self) -> bool:
        return 0 in self.out.strides


def make_map(operation: str, dtype: torch.dtype, out: View, operands: list[Operand], lead: View) -> Map:
    """The views have one shape. Their axes are put in the order in which `lead` lies in memory."""
    order = sorted(range(len(lead.shape)), key=lambda axis: -(lead.strides[axis] or math.inf))

    def arranged(x: Any) -> Any:
        if not isinstance(x, View):
            return x
        shape = tuple(x.shape[axis] for axis in order)
        strides = tuple(x.strides[axis] for axis in order)
        return x._replace(shape=shape, strides=strides).merged()

    return Map(operation, dtype, arranged(out), tuple(map(arranged, operands)))


class Product(NamedTuple):
    """out [G, M, N] = start + a [G, M, K] b [G, K, N], for one G after another. Rows of `out` and `b` are dense."""

    out: View
    a: View
    b: View
    start: View | None

    @property
    def reads(self) -> list[View]:
        return [self.a, self.b, self.start] if self.start else [self.a, self.b]

    @property
    def writes(self) -> list[View]:
        return [self.out]


class Call(NamedTuple):
    """Work that is left to Python: `function` gets a tensor for each of the views."""

    function: Callable[..., object]
    reads: list[View]
    writes: list[View]


Node = Map | Product | Call


def buffers_of(views: list[View]) -> set[Buffer]:
    return {view.buffer for view in views}
