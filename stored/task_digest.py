"""A fingerprint of the user's own code in a task. docs/runs.md gives the rules.

Imports are followed in the text and not through sys.modules, so it does not matter what else a process has loaded.
"""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import io
import sys
import sysconfig
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from .catalogue import ROOT, find_scripts
from .protocols import Script, ScriptArgs
from .sources import TaskSource

OUR_FOLDERS = ("assistant", "cores", "envs", "fast", "plumbing", "scripts", "stored", "tools")
LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


class Module(NamedTuple):
    name: str
    file: Path | None  # a package without __init__.py has none
    folders: tuple[Path, ...] = ()  # where a package has its modules

    @property
    def label(self) -> str:
        """Its file as the user knows it, wherever the project lies."""
        return self.name.replace(".", "/") + ("/__init__.py" if self.folders else ".py")


class Code(NamedTuple):
    digest: str
    imports: tuple[str, ...] = ()  # a relative one keeps its dots
    tasks: tuple[str, ...] = ()  # the ids that it gives to gym.make


def task_digest(script: Script, args: ScriptArgs) -> TaskSource | None:
    """None if no file of the task is the user's own."""
    files = {label: read_code(path).digest for label, path in sorted(task_files(script, args).items())}
    return TaskSource(fingerprint(repr(list(files.items()))), files) if files else None


def task_files(script: Script, args: ScriptArgs) -> dict[str, Path]:
    """The user's own files that the task is made of, by their labels."""
    script.find_task(args.gym_id)  # which registers it
    return users_files(modules_of_task(args.gym_id))


def users_files(modules: Iterable[str]) -> dict[str, Path]:
    """Those of these modules, and of all that they import, by their labels."""
    waiting, seen, files = list(modules), set(), {}
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        for module in modules_along(name):
            if module.file and module.label not in files and is_users(module.file):
                files[module.label] = module.file
                waiting += needed_by(module, read_code(module.file))
    return files


def fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def modules_of_task(gym_id: str) -> Iterator[str]:
    module, _, name = gym_id.rpartition(":")
    yield module
    spec: EnvSpec | None = gym.registry.get(name) or gym.registry.get(name.removeprefix("vector/"))
    if not spec:
        return
    own = spec.entry_point if spec.entry_point and spec.id == name else spec.vector_entry_point
    for creator in [own, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]:
        function = getattr(creator, "func", creator)  # of a functools.partial
        yield creator.partition(":")[0] if isinstance(creator, str) else getattr(function, "__module__", None) or ""


def needed_by(module: Module, code: Code) -> Iterator[str]:
    package = module.name if module.folders else module.name.rpartition(".")[0]
    for name in code.imports:
        with suppress(ImportError):
            yield importlib.util.resolve_name(name, package)
    for gym_id in code.tasks:
        yield from modules_of_task(gym_id)


def modules_along(name: str) -> Iterator[Module]:
    """For a.b.c: a, a.b and a.b.c, as far as they are modules. None of them is imported."""
    first, *rest = name.split(".")
    module = top_module(first) if first else None
    while module:
        yield module
        module = submodule(module, rest.pop(0)) if rest else None


def top_module(name: str) -> Module | None:
    if loaded := sys.modules.get(name):
        file, folders = vars(loaded).get("__file__"), vars(loaded).get("__path__")
    elif spec := importlib.util.find_spec(name):
        file, folders = spec.origin, spec.submodule_search_locations
    else:
        return None
    return Module(name, Path(file) if file else None, tuple(map(Path, folders or ())))


def submodule(package: Module, child: str) -> Module | None:
    """Names are compared letter for letter, or `from . import Maze` would find maze.py on some systems only."""
    name = f"{package.name}.{child}"
    places = [folder / child for folder in package.folders if any(path.stem == child for path in folder.glob("*"))]
    for place in places:
        if (place / "__init__.py").is_file():
            return Module(name, place / "__init__.py", (place,))
        if (file := place.parent / f"{child}.py").is_file():
            return Module(name, file)
    folders = tuple(place for place in places if place.is_dir())
    return Module(name, None, folders) if folders else None


def is_users(file: Path) -> bool:
    """Whether it is Python source that belongs neither to Python, nor to an installed library, nor to rightnet."""
    path = file.resolve()
    if file.suffix != ".py" or LIBRARY_FOLDERS & {*file.parts, *path.parts} or not path.is_file():
        return False
    others = [Path(sysconfig.get_path("stdlib")).resolve(), *(ROOT / name for name in OUR_FOLDERS)]
    if path.parent == ROOT:  # where a user of a checkout may well keep a task
        return path.name != "__init__.py" and path not in find_scripts().values()
    return not any(map(path.is_relative_to, others))


def read_code(path: Path) -> Code:
    try:
        return parse_code(path.read_bytes())
    except OSError:
        return Code("unreadable")


@lru_cache(maxsize=1024)
def parse_code(source: bytes) -> Code:
    try:
        text = importlib.util.decode_source(source)
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
        lines = lines_of_code(text)
    except (SyntaxError, ValueError, RecursionError, tokenize.TokenError):  # the task may never come to import it
        return Code(fingerprint(repr(source)))
    for block in [node for node in tree.body if is_main_block(node)]:
        tree.body.remove(block)
        lines = {n: line for n, line in lines.items() if not block.lineno <= n <= (block.end_lineno or 0)}
    nodes = list(ast.walk(tree))
    imports = [name for node in nodes for name in imported_by(node)]
    imports += texts_given_to({"import_module", "__import__"}, nodes)
    return Code(fingerprint("\n".join(lines.values())), tuple(imports), tuple(texts_given_to({"make"}, nodes)))


def lines_of_code(text: str) -> dict[int, str]:
    """By number, without comments and blank lines. Strings stay whole, since a maze may be drawn in one with #."""
    lines = dict(enumerate(text.split("\n"), 1))
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        number, column = token.start
        if token.type in (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.ENDMARKER) and number in lines:
            lines[number] = lines[number][:column].rstrip()
            if not lines[number]:
                del lines[number]
    return lines


def is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


def imported_by(node: ast.AST) -> list[str]:
    """`from a import b` gives a.b, as b may be a module."""
    if isinstance(node, ast.ImportFrom):
        start = "." * node.level + (f"{node.module}." if node.module else "")
        return [start + alias.name for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def texts_given_to(functions: set[str], nodes: list[ast.AST]) -> Iterator[str]:
    """The first arguments of calls to these functions, where they are written out."""
    for node in nodes:
        match node:
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[ast.Constant(str(text)), *_]):
                if name in functions:
                    yield text
