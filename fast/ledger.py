"""Which faster paths the run under way is taking, and the one line that it says of each that it declines."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from tqdm import tqdm

KERNELS = ("numba", "triton", "mamba-ssm")
OTHERS = ("compile", "onednn", "deconv", "fused", "graphs")


class Offer(Protocol):
    holds: bool


class Always:
    holds = True


offers: defaultdict[str, list[Offer]] = defaultdict(list)  # by label
said: set[str] = set()
clocks: list[Callable[[float], None]] = []  # each is told the seconds that were no training


def begin_run() -> None:
    offers.clear()
    said.clear()
    clocks.clear()


@contextmanager
def off_the_clock() -> Iterator[None]:
    """For what is no training. Loading a kernel, for example, would make a short run look several times as slow."""
    stopped, began = clocks.copy(), time.perf_counter()
    clocks.clear()  # so that a block within this one is not counted again
    try:
        yield
    finally:
        clocks.extend(stopped)
        for clock in stopped:
            clock(time.perf_counter() - began)


def decline(name: str, cause: str) -> None:
    line = f"note: running without {name}, which is slower: {cause}"
    if line not in said:  # each layer has a kernel of its own
        said.add(line)
        with suppress(OSError):
            tqdm.write(line, sys.stderr)


def describe(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def backend() -> str:
    """The paths' labels, as config.json records them."""
    live = {label for label, made in offers.items() if any(offer.holds for offer in made)}
    kernel = next((label for label in KERNELS if label in live), "torch")
    return "+".join([kernel, *(label for label in OTHERS if label in live)])


def tags() -> dict[str, float]:
    graphs = offers.get("graphs")
    return {"metrics/cuda_graphs": float(all(graph.holds for graph in graphs))} if graphs else {}
