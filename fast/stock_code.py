"""Tells whether a script's functions, as they were imported, are rightnet's own.

They are compared with those in rightnet's scripts. A script that has been edited in place vouches for none.
"""

import re
from collections.abc import Iterator
from functools import cache, partial
from inspect import unwrap
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def first_edit(roots: list[Any], names: dict[str, Any]) -> str | None:
    """The name of an edited function among these, these classes' methods, and the script's functions that they call.

    `names` are the script's globals.
    """
    stock = stock_code(names["source_digest"])
    functions = {name for name, *_ in stock}
    due = [named for root in roots for named in functions_of(root)]
    seen: set[str] = set()
    while due:
        name, function = due.pop()
        code = getattr(plain(function), "__code__", None)
        if code is None or essence(code) not in stock:
            return name
        for called in {name for inner in nested(code) for name in inner.co_names} - seen:
            seen.add(called)
            part = names.get(called)
            is_ours = called in functions or getattr(part, "__globals__", None) is names
            if is_ours and callable(part) and not isinstance(part, type):
                due.append((called, part))
    return None


def functions_of(root: Any) -> list[tuple[str, Any]]:
    if not isinstance(root, type):
        return [(getattr(plain(root), "__qualname__", repr(root)), root)]
    methods = {name: part for name, part in vars(root).items() if callable(part) and "annotate" not in name}
    return [(f"{root.__name__}.{name}", part) for name, part in methods.items()]


def plain(part: Any) -> Any:
    """The function within a partial, a method or one of torch's decorators."""
    if isinstance(part, (partial, MethodType)):
        return plain(part.func if isinstance(part, partial) else part.__func__)
    by_torch = isinstance(part, FunctionType) and part.__globals__["__name__"].startswith("torch.")
    return unwrap(part, stop=lambda inner: not inner.__globals__["__name__"].startswith("torch.")) if by_torch else part


@cache
def stock_code(source_digest: Any) -> set[tuple[Any, ...]]:
    found: set[tuple[Any, ...]] = set()
    for path in ROOT.glob("*.py"):
        source = path.read_text("utf-8-sig")
        if re.search(f'^STOCK_DIGEST = "{source_digest(source)}"', source, re.MULTILINE):
            found |= essences_in(source)
    return found


@cache
def essences_in(source: str) -> set[tuple[Any, ...]]:
    return set(map(essence, nested(compile(source, "", "exec", dont_inherit=True))))


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def essence(code: CodeType) -> tuple[Any, ...]:
    """What the code does, wherever in its file it stands."""
    constants = tuple(essence(x) if isinstance(x, CodeType) else x for x in code.co_consts)
    return code.co_qualname, code.co_code, code.co_names, constants
