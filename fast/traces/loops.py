"""Writes the loops of a fusion or of a matrix product. The function's pointers, %p0 and so on, are the views'."""

import math
from collections.abc import Iterator
from itertools import pairwise, product

from llvmlite import binding

from .arithmetic import OPERATIONS
from .graph import Map, Operand, Product, View
from .schedule import Fusion
from .vectors import KINDS, Code, Variable, Vector

FEATURES = binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in FEATURES else 8
TILE = 16 if LANES == 16 else 12  # vectors of sums that the registers hold beside their terms
Pointers = dict[View, str]


def blocks(length: int, size: int) -> Iterator[tuple[int, int, int]]:
    """The whole blocks and then the rest, each as: where they begin, how many there are, and their size."""
    if length >= size:
        yield 0, length // size, size
    if length % size:
        yield length - length % size, 1, length % size


def lanes_for(length: int) -> int:
    return min(LANES, 1 << (length - 1).bit_length())


class FusedLoops:
    """One nest of loops for all of a fusion's maps. What one writes and the next reads stays in a register."""

    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        cuts = sorted(fusion.cuts, reverse=True)
        self.axes = [(outer // inner, inner) for outer, inner in pairwise(cuts)] or [(1, 1)]  # each: size, inner size
        self.code = Code(lanes_for(self.axes[-1][0]))
        self.totals: dict[View, Variable] = {}  # of the reductions over the innermost loops
        self.nest(0, {view: f"%p{n}" for n, view in enumerate(fusion.views())})

    def step_of(self, view: View, level: int) -> int:
        return view.stride_after(self.axes[level][1]) * view.dtype.itemsize

    def moved(self, pointers: Pointers, level: int, index: int | str, times: int = 1) -> Pointers:
        return {x: self.code.moved(name, index, times * self.step_of(x, level)) for x, name in pointers.items()}

    def nest(self, level: int, pointers: Pointers) -> None:
        inner = range(level, len(self.axes))
        reductions = [node for node in self.fusion.maps if node.reduces and node.out not in self.totals]
        begun = [node for node in reductions if not any(self.step_of(node.out, n) for n in inner)]
        for node in begun:
            self.totals[node.out] = Variable(self.code.constant(KINDS[node.dtype], neutral(node)))
        size = self.axes[level][0]
        if len(inner) > 1:
            with self.code.loop(size) as index:
                self.nest(level + 1, self.moved(pointers, level, index))
        else:
            for first, count, live in blocks(size, self.code.lanes):
                origins = self.moved(pointers, level, first)
                with self.code.loop(count) as index:
                    self.compute(self.moved(origins, level, index, live), live)
        for node in begun:
            self.finish(node, pointers[node.out])

    def compute(self, pointers: Pointers, live: int) -> None:
        code = self.code
        values: dict[View, Vector] = {}

        def value_of(x: Operand, kind: str) -> Vector:
            if not isinstance(x, View):
                return code.constant(kind, x)
            if x not in values:
                values[x] = code.load(KINDS[x.dtype], pointers[x], self.step_of(x, -1), live)
            return values[x].to(kind)

        for node in self.fusion.maps:
            operation = OPERATIONS[node.operation]
            kinds = [KINDS[node.dtype]] * len(node.operands)
            if node.operation == "where":
                kinds[0] = "i1"
            if total := self.totals.get(node.out):
                term = value_of(node.operands[1], kinds[1])
                places = ", ".join(f"i1 {int(lane < live)}" for lane in range(code.lanes))
                term = term if live == code.lanes else Vector(code, "i1", f"<{places}>").choose(term, neutral(node))
                total.set(operation(total.get(), term))
            else:
                values[node.out] = operation(*map(value_of, node.operands, kinds)).to(KINDS[node.out.dtype])
        for view in self.fusion.writes:
            if view not in self.totals:
                code.store(values[view], pointers[view], self.step_of(view, -1), live)

    def finish(self, node: Map, pointer: str) -> None:
        """Combine the halves of the total again and again, and then with what is in memory."""
        code = self.code
        combine = OPERATIONS[node.operation]
        total = self.totals[node.out].get()
        for half in (1 << n for n in range(code.lanes.bit_length() - 1)):
            swapped = code.shuffled(total.kind, code.lanes, total.name, [lane ^ half for lane in range(code.lanes)])
            total = combine(total, Vector(code, total.kind, swapped))
        code.store(combine(code.load(total.kind, pointer, 0, 1), total), pointer, 0, 1)


def neutral(node: Map) -> float:
    """What a reduction begins with."""
    lowest, highest = {"float": (-math.inf, math.inf), "i64": (-(2**63), 2**63 - 1), "i1": (0, 1)}[KINDS[node.dtype]]
    return {"add": 0, "maximum": lowest, "minimum": highest}[node.operation]


class ProductLoops:
    """A tile of the result, a few rows of a few vectors, stays in registers while its sums are added up."""

    def __init__(self, node: Product) -> None:
        groups, rows, columns = node.out.shape
        self.code = code = Code(lanes_for(columns))
        self.terms = node.a.shape[2]
        vectors = min(math.ceil(columns / code.lanes), TILE // min(max(rows, 2), 4))
        height = min(TILE // vectors, 8)
        # The bytes that each of out, a, b and start moves by, for a group, a row, a column and a term.
        out, a, b, *start = ([4 * stride for stride in view.strides] for view in [node.out, *node.reads])
        self.steps = [(*out, 0), (a[0], a[1], 0, a[2]), (b[0], 0, b[2], b[1]), *((*x, 0) for x in start)]
        with code.loop(groups) as group:
            pointers = self.moved([f"%p{n}" for n in range(len(self.steps))], 0, group)
            for (left, across, width), (top, down, tall) in product(
                blocks(columns, vectors * code.lanes), blocks(rows, height)
            ):
                corner = self.moved(self.moved(pointers, 2, left), 1, top)
                with code.loop(across) as column, code.loop(down) as row:
                    self.tile(self.moved(self.moved(corner, 2, column, width), 1, row, tall), tall, width)

    def moved(self, pointers: list[str], axis: int, index: int | str, times: int = 1) -> list[str]:
        return [self.code.moved(name, index, times * steps[axis]) for name, steps in zip(pointers, self.steps)]

    def place(self, pointers: list[str], n: int, row: int, column: int) -> tuple[str, int]:
        """The address of an entry of matrix n, and the bytes to the next in its row."""
        _, down, across, _ = self.steps[n]
        return self.code.moved(pointers[n], 1, row * down + column * across), across

    def tile(self, pointers: list[str], height: int, width: int) -> None:
        code = self.code
        lives = {column: min(code.lanes, width - column) for column in range(0, width, code.lanes)}
        sums = {}
        for row, (column, live) in product(range(height), lives.items()):
            has_start = len(pointers) > 3
            start = code.load("float", *self.place(pointers, 3, row, column), live) if has_start else None
            sums[row, column] = Variable(start or code.constant("float", 0))
        with code.loop(self.terms) as term:
            now = self.moved(pointers, 3, term)
            b = {column: code.load("float", *self.place(now, 2, 0, column), live) for column, live in lives.items()}
            for row in range(height):
                a = code.load("float", *self.place(now, 1, row, 0), 1)
                for column in lives:
                    sums[row, column].set(sums[row, column].get() + a * b[column])
        for (row, column), total in sums.items():
            code.store(total.get(), *self.place(pointers, 0, row, column), lives[column])
