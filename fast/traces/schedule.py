"""Turns a trace's nodes into fewer and cheaper steps that have the same effect."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

import torch

from .graph import Buffer, Call, Map, Node, Operand, Product, View, buffers_of

MOST_MAPS = 64  # in a fusion
NEAREST = 8  # steps in which a map looks for a fusion to join
TERMS = 128  # of a product's sums at a time, so that their part of b stays in the nearest cache
LINE = 64  # bytes of a cache line


class Fusion:
    """Maps over as many elements, which one nest of loops computes. `writes` are the results that are stored."""

    def __init__(self) -> None:
        self.maps: list[Map] = []
        self.cuts: set[int] = set()
        self.writes: list[View] = []

    def add(self, node: Map) -> None:
        self.maps.append(node)
        self.cuts |= cuts_of(node)

    def fits(self, node: Map) -> bool:
        """Whether one set of axes suits the node too."""
        cuts = cuts_of(node)
        nest = all(outer % inner == 0 for inner, outer in pairwise(sorted(self.cuts | cuts)))
        return nest and max(cuts) == max(self.cuts) and len(self.maps) < MOST_MAPS

    @property
    def reads(self) -> list[View]:
        """From memory."""
        loaded: list[View] = []
        made: set[View] = set()
        for node in self.maps:
            loaded += [view for view in node.reads if view not in made]
            made.add(node.out)
        return loaded

    def views(self) -> list[View]:
        return list(dict.fromkeys(self.writes + self.reads))


Step = Fusion | Product | Call


def cuts_of(node: Map) -> set[int]:
    return node.out.cuts().union(*(view.cuts() for view in node.reads))


def needed(nodes: list[Node], wanted: set[Buffer]) -> list[Node]:
    """Those that a wanted or a kept buffer depends on. Python's are all needed, as they may draw random numbers."""
    live = set(wanted)
    found = []
    for node in reversed(nodes):
        if isinstance(node, Call) or node.out.buffer in live or node.out.buffer.kept is not None:
            live |= buffers_of(node.reads + node.writes)
            found.append(node)
    return found[::-1]


def simplified(nodes: list[Node], wanted: set[Buffer], earlier: Sequence[Node] = ()) -> list[Node]:
    """The needed ones, which take a number in place of a buffer that holds only that. `earlier` nodes may fill it."""
    every = [*earlier, *nodes]
    writers = Counter(view.buffer for node in every for view in node.writes)
    fills = [node for node in every if isinstance(node, Map) and node.operation == "copy" and not node.reads]
    numbers = {
        (node.out.buffer, node.dtype): torch.tensor(node.operands[0], dtype=node.dtype).item()
        for node in fills
        if writers[node.out.buffer] == 1 and node.out.buffer.kept is None and node.out.buffer not in wanted
    }

    def folded(x: Operand) -> Operand:
        return numbers.get((x.buffer, x.dtype), x) if isinstance(x, View) else x

    nodes = [x._replace(operands=tuple(map(folded, x.operands))) if isinstance(x, Map) else x for x in nodes]
    return needed(nodes, wanted)


def last_writes(nodes: list[Node]) -> dict[Buffer, int]:
    return {view.buffer: n for n, node in enumerate(nodes) for view in node.writes}


def lift(nodes: list[Node], varying: set[Buffer]) -> tuple[list[Node], list[Node]]:
    """The nodes that follow from the weights alone, such as their transposes, and the others."""
    varying = varying | {view.buffer for node in nodes for view in node.writes if view.buffer.kept is not None}
    last_write = last_writes(nodes)
    size = -1
    while size < len(varying):  # a buffer may be written again after it was read
        size = len(varying)
        for n, node in enumerate(nodes):
            if isinstance(node, Call) or varying & buffers_of(node.reads + node.writes):
                varying |= buffers_of(node.writes)
                varying |= {buffer for buffer in buffers_of(node.reads) if last_write.get(buffer, 0) > n}
    lifted: list[Node] = []
    others: list[Node] = []
    for node in nodes:
        is_fixed = not isinstance(node, Call) and node.out.buffer not in varying
        (lifted if is_fixed else others).append(node)
    return lifted, others


def add_products_in_place(nodes: list[Node], totals: set[Buffer]) -> list[Node]:
    """Where a product is only added to one of these totals, which nothing else uses, let it begin from that."""
    uses = Counter(view.buffer for node in nodes for view in node.reads + node.writes)
    products = {node.out.merged(): node for node in nodes if isinstance(node, Product) and not node.start}
    replaced: dict[int, Product | None] = {}
    for node in nodes:
        if isinstance(node, Map) and node.out.buffer in totals and node.reads[-1] in products:
            term = node.reads[-1]
            if uses[term.buffer] == 2 and term._replace(buffer=node.out.buffer) == node.out:
                total = products[term].out._replace(buffer=node.out.buffer)
                replaced[id(products[term])] = products[term]._replace(out=total, start=total)
                replaced[id(node)] = None
    return [new for node in nodes if (new := replaced.get(id(node), node))]


def in_blocks(node: Node) -> list[Node]:
    """A product with long sums, as a first block of their terms and a group for each further one."""
    if not isinstance(node, Product) or node.out.shape[0] > 1 or node.a.shape[2] < 2 * TERMS or node.a.shape[1] < 8:
        return [node]
    out, a, b, _ = node
    (_, rows, terms), columns = a.shape, b.shape[2]
    groups, first = divmod(terms - 1, TERMS)
    first += 1
    head = node._replace(a=a._replace(shape=(1, rows, first)), b=b._replace(shape=(1, first, columns)))
    a = a._replace(offset=a.offset + first * a.strides[2], strides=(TERMS * a.strides[2], *a.strides[1:]))
    b = b._replace(offset=b.offset + first * b.strides[1], strides=(TERMS * b.strides[1], *b.strides[1:]))
    out = out._replace(shape=(groups, rows, columns), strides=(0, *out.strides[1:]))
    return [
        head,
        Product(out, a._replace(shape=(groups, rows, TERMS)), b._replace(shape=(groups, TERMS, columns)), out),
    ]


def fuse(nodes: list[Node]) -> list[Step]:
    """A map joins the earliest fusion that fits it, of those that nothing it waits for comes after."""
    steps: list[Step] = []
    reads = defaultdict[Buffer, list[tuple[int, View]]](list)  # each with the number of its step
    writes = defaultdict[Buffer, list[tuple[int, View]]](list)

    def earliest_for(node: Map) -> int:
        """Within a fusion, two maps may share an element only if they reach it at the same time, and only then."""
        pairs = [(node.out, *use) for use in reads[node.out.buffer]]
        pairs += [(view, *use) for view in (node.out, *node.reads) for use in writes[view.buffer]]
        firsts = [n + (ours != theirs or 0 in ours.strides) for ours, n, theirs in pairs if ours.overlaps(theirs)]
        return max(firsts, default=max(len(steps) - NEAREST, 0))

    for node in (part for whole in nodes for part in in_blocks(whole)):
        number = len(steps)
        if isinstance(node, Map):
            first = earliest_for(node)
            fusions = ((n, step) for n, step in enumerate(steps[first:], first) if isinstance(step, Fusion))
            number, fusion = next(((n, step) for n, step in fusions if step.fits(node)), (number, Fusion()))
            fusion.add(node)
        if number == len(steps):
            steps.append(fusion if isinstance(node, Map) else node)
        for uses, views in ((reads, node.reads), (writes, node.writes)):
            for view in views:
                uses[view.buffer].append((number, view))
    return steps


def choose_stores(steps: list[Step], wanted: set[Buffer]) -> None:
    """A fusion stores only what is read after it."""
    live = set(wanted)
    for step in reversed(steps):
        if isinstance(step, Fusion):
            results = dict.fromkeys(node.out for node in step.maps)
            step.writes = [view for view in results if view.buffer in live or view.buffer.kept is not None]
        live |= buffers_of(step.reads + step.writes if isinstance(step, Call) else step.reads)


def allocate(steps: list[Step], placed: set[Buffer], lasting: set[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Offsets in one block of memory for the buffers that have no place, and its size.

    A buffer takes the place that was freed last, which is still in the cache.
    """
    uses = [dict.fromkeys(view.buffer for view in step.writes + step.reads) for step in steps]
    last_use = {buffer: n for n, used in enumerate(uses) for buffer in used}
    free = defaultdict[int, list[int]](list)  # by size
    offsets: dict[Buffer, int] = {}
    end = 0
    for n, used in enumerate(uses):
        own = [buffer for buffer in used if buffer not in placed]
        for buffer in (buffer for buffer in own if buffer not in offsets):
            if free[buffer.size] and buffer not in lasting:
                offsets[buffer] = free[buffer.size].pop()
            else:
                offsets[buffer] = end
                end += padded(buffer.size)
        for buffer in own:
            if last_use[buffer] == n and buffer not in lasting:
                free[buffer.size].append(offsets[buffer])
    return offsets, end


def padded(size: int) -> int:
    """An odd number of lines, so that buffers do not compete for the same sets of the cache."""
    return LINE * (-(-size // LINE) | 1)
