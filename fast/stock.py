"""Tells whether a function, as it was imported, is one that fast/ was written to equal.

stock.txt holds a digest of each such function. `python scripts/sync.py --vouch` writes it.
"""

import ast
import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from inspect import unwrap
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

RECORD = Path(__file__).with_name("stock.txt")


def is_stock(function: Any) -> bool:
    by_torch = isinstance(function, FunctionType) and function.__globals__["__name__"].startswith("torch.")
    if by_torch:  # one of its decorators, such as no_grad
        function = unwrap(function, stop=lambda inner: not inner.__globals__["__name__"].startswith("torch."))
    return isinstance(function, FunctionType) and is_stock_code(function.__code__, function.__globals__)


def is_stock_code(code: CodeType, names: dict[str, Any]) -> bool:
    """`names` are the globals that it runs with. A script keeps there the text that it was imported from."""
    with suppress(OSError, SyntaxError, ValueError):
        is_scripts = "SOURCE" in names and str(names.get("SCRIPT")) == code.co_filename
        source = names["SOURCE"] if is_scripts else Path(code.co_filename).read_text("utf-8-sig")
        digests, codes = read_source(source)
        return code in codes and digests.get(owner_of(code)) in recorded()
    return False


def owner_of(code: CodeType) -> str:
    """The top-level function or the method that this code is, or is a part of."""
    return code.co_qualname.partition(".<locals>")[0]


@cache
def read_source(source: str) -> tuple[dict[str, str], set[CodeType]]:
    """The digests of a file's functions by their names, and all the code that it compiles to."""
    tree = ast.parse(source)
    lines = source.split("\n")
    digests = {name: digest(name, node, lines) for name, node in functions_in(tree)}
    return digests, set(nested(compile(tree, "", "exec", dont_inherit=True)))


def functions_in(parent: ast.Module | ast.ClassDef, prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    for node in parent.body:
        if isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from functions_in(node, f"{prefix}{node.name}.")


def digest(name: str, node: ast.FunctionDef, lines: list[str]) -> str:
    """Of the text, since Python's versions print one tree differently. Comments and blank lines do not count."""
    first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
    code = (re.sub(r"(^|  )#.*", "", line).rstrip() for line in lines[first - 1 : node.end_lineno])
    text = "\n".join(filter(None, code))
    return f"{name} {hashlib.sha256(text.encode()).hexdigest()[:12]}"


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@cache
def recorded() -> set[str]:
    return set(RECORD.read_text("utf-8").splitlines())


def record_of(paths: list[Path]) -> str:
    """What stock.txt must hold for these files to count as stock."""
    digests = {line for path in paths for line in read_source(path.read_text("utf-8"))[0].values()}
    return "".join(f"{line}\n" for line in sorted(digests))
