"""Tensors within tuples, lists and dicts. torch's pytree does the same, but takes longer than a small network does."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor


def take_apart(tree: Any, tensors: list[Tensor], key: list[Any]) -> None:
    """Add a branch's tensors to the first list, and all else about it to the second."""
    key += (*tree, dict) if isinstance(tree, dict) else (len(tree), type(tree))
    for x in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(x, (dict, tuple, list)):
            take_apart(x, tensors, key)
        elif isinstance(x, Tensor):
            tensors.append(x)
            key += x.shape, x.stride(), x.dtype, x.requires_grad
        else:
            key.append(x if isinstance(x, (int, float, str)) else id(x))


def layout_of(tree: Any) -> tuple[tuple[Any, ...], list[Tensor]]:
    """A key for a dict, which is equal for trees that differ only in their tensors' values; and those tensors."""
    tensors: list[Tensor] = []
    key: list[Any] = []
    take_apart(tree, tensors, key)
    return tuple(key), tensors


def tensors_in(tree: Any) -> list[Tensor]:
    return layout_of([tree])[1]


def leaves_of(tree: Any) -> list[Any]:
    """All that is neither a tensor nor a branch."""
    if isinstance(tree, (dict, tuple, list)):
        return [leaf for x in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves_of(x)]
    return [] if isinstance(tree, Tensor) else [tree]


def filler(tree: Any) -> Callable[[Iterator[Any]], Any]:
    """A function that makes a tree like this one from other tensors. It holds none of this one's."""
    if isinstance(tree, Tensor):
        return next
    if not isinstance(tree, (dict, tuple, list)):
        return lambda _: tree
    kind = getattr(type(tree), "_make", type(tree))  # the first is a named tuple's
    parts = [*map(filler, tree.values() if isinstance(tree, dict) else tree)]
    if not isinstance(tree, dict):
        return lambda tensors: kind([part(tensors) for part in parts])
    named = list(zip(tree, parts))
    return lambda tensors: {name: part(tensors) for name, part in named}


def refill(tree: Any, tensors: Iterable[Any]) -> Any:
    return filler(tree)(iter(tensors))
