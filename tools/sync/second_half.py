"""Writes a script's second half: the definitions from plumbing/ that its lesson uses, with their imports."""

from __future__ import annotations

import ast
import symtable
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

MARKER = "# The algorithm ends here"
HEADING = f"{MARKER}. The rest is plumbing, which rightnet's scripts/sync.py copies from plumbing/.\n"
# The sections of a second half, each named with the file that leads it. What that imports comes first in its section.
SECTIONS = {"settings": "Settings", "envs": "Environments", "run": "The run folder", "command_line": "The rest"}
ALWAYS = ("main", "CommonArgs", "Count", "Fraction", "Signed")  # the last three are for flags that a user adds
ENDING = 'if __name__ == "__main__":\n    main()\n'


class Definition(NamedTuple):
    """A top-level statement, with the comments on the lines just above it."""

    names: set[str]
    text: str
    is_constant: bool


class Import(NamedTuple):
    """`from module import name`, or `import name` if there is no module. The name may include an `as`."""

    module: str
    name: str

    @property
    def bound(self) -> str:
        return self.name.split()[-1].partition(".")[0]


class Module:
    """A file of plumbing/, or a script's lesson."""

    def __init__(self, path: Path, source: str) -> None:
        self.path, self.source, self.tree = path, source, ast.parse(source, path)
        self.section = ""
        self.definitions: list[Definition] = []
        self.scripts: tuple[str, ...] | None = None
        lines = source.splitlines(keepends=True)
        for node in self.tree.body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "SCRIPTS":
                self.scripts = ast.literal_eval(node.value)
            elif isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign, ast.AugAssign)):
                first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
                while first and lines[first - 1].startswith("#"):
                    first -= 1
                text = "".join(lines[first : node.end_lineno])
                is_constant = not isinstance(node, (ast.FunctionDef, ast.ClassDef))
                self.definitions.append(Definition(bound_names(text), text, is_constant))
        self.names = {name for definition in self.definitions for name in definition.names}

    def imports(self, ours: Iterable[str]) -> Iterator[Import]:
        """What it imports from outside the project. `ours` are the names of the scripts."""
        skipped = {"__future__", *(f"rightnet.{name}" for name in ours)}
        for node in self.tree.body:
            if isinstance(node, ast.Import):
                yield from (Import("", ast.unparse(alias)) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level and node.module not in skipped:
                yield from (Import(str(node.module), ast.unparse(alias)) for alias in node.names)

    def neighbours(self) -> Iterator[Path]:
        """The files of plumbing/ that it imports."""
        for node in self.tree.body:
            if isinstance(node, ast.ImportFrom) and node.level:
                yield self.path.parents[node.level - 1].joinpath(*str(node.module).split(".")).with_suffix(".py")


def bound_names(code: str) -> set[str]:
    return {symbol.get_name() for symbol in symtable.symtable(code, "", "exec").get_symbols() if symbol.is_assigned()}


def global_names(code: str) -> set[str]:
    """The top-level names that the code reads, in annotations too."""
    tables, names = [symtable.symtable(code, "", "exec")], set()
    for table in tables:
        tables += table.get_children()
        names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_referenced() and symbol.is_global()}
    return names


def read_plumbing(folder: Path) -> list[Module]:
    """Its modules in their sections, each after those that it imports."""
    paths = sorted(path for path in folder.rglob("[!._]*.py") if path != folder / "lesson.py")
    modules = {path: Module(path, path.read_text("utf-8")) for path in paths}
    order = []

    def visit(path: Path, section: str) -> None:
        if module := modules.pop(path, None):
            for neighbour in module.neighbours():
                visit(neighbour, section)
            module.section = section
            order.append(module)

    for name, section in SECTIONS.items():
        visit(folder / f"{name}.py", section)
    for path in paths:  # the rest, such as the checks of an algorithm's flags, joins the last section
        visit(path, SECTIONS["command_line"])
    return order


def joined_settings(lesson: Module) -> list[Definition]:
    """For each of the lesson's classes XSettings, the class XArgs, which adds the settings of every script to it."""
    joined, base = [], "CommonArgs"
    for node in lesson.tree.body:
        if isinstance(node, ast.ClassDef) and node.name.endswith("Settings"):
            name = node.name.removesuffix("Settings") + "Args"
            text = f"@dataclass\nclass {name}({node.name}, {base}):\n    __doc__ = {node.name}.__doc__\n"
            joined.append(Definition({name}, text, False))
            base = name
    return joined


def index_names(lesson: Module, plumbing: list[Module]) -> dict[str, Module]:
    """Which module gives this script each name. One that is only for some scripts wins over one that is for all."""
    found: dict[str, Module] = {}
    for module in sorted(plumbing, key=lambda module: module.scripts is not None):
        if module.scripts is None or lesson.path.stem in module.scripts:
            for name in sorted(module.names):
                rival = lesson if name in lesson.names else found.get(name)
                if rival and (rival is lesson or (rival.scripts is None) == (module.scripts is None)):
                    sys.exit(f"error: {rival.path} and {module.path} both define {name}: rename one")
                found[name] = module
    return found


def used_definitions(lesson: Module, plumbing: list[Module]) -> dict[Module, list[Definition]]:
    """What the lesson and `main` use, directly or through one another, in the order of the plumbing."""
    homes, used = index_names(lesson, plumbing), set[str]()
    wanted = set(ALWAYS) | global_names("".join(definition.text for definition in lesson.definitions))
    while due := wanted & homes.keys() - used:
        used |= due
        wanted |= global_names("".join(d.text for name in due for d in homes[name].definitions if name in d.names))
    chosen = {
        module: [d for d in module.definitions if any(homes[name] is module for name in d.names & used)]
        for module in plumbing
    }
    return {module: definitions for module, definitions in chosen.items() if definitions}


def needed_imports(module: Module, definitions: list[Definition], ours: Iterable[str]) -> set[Import]:
    code = "".join(definition.text for definition in definitions)
    names = global_names(code)
    return {each for each in module.imports(ours) if each.bound in names and each.name.split()[-1] in code}


def import_block(imports: set[Import]) -> str:
    """In the order that ruff wants: the standard library first, and in each part `import` before `from`."""
    parts = []
    for standard in (True, False):
        part = [
            x for x in imports if ((x.module or x.name).split()[0].split(".")[0] in sys.stdlib_module_names) == standard
        ]
        lines = [f"import {name}\n" for name in sorted(x.name for x in part if not x.module)]
        for module in sorted({x.module for x in part} - {""}, key=str.lower):
            names = sorted(
                (x.name for x in part if x.module == module), key=lambda n: (not n.isupper(), n[0].islower(), n.lower())
            )
            lines.append(f"from {module} import {', '.join(names)}\n")
        parts.append("".join(lines))
    return "\n".join(filter(None, parts))


def second_half(lesson: Module, plumbing: list[Module], root: Path) -> str:
    """All that stands below the lesson, from the marker on. Its STOCK_DIGEST is still blank."""
    ours = [path.stem for path in root.glob("*.py")]
    used = used_definitions(lesson, plumbing)
    imports = {each for module in used for each in needed_imports(module, used[module], ours)}
    imports -= set(lesson.imports(ours))
    read = global_names("".join(definition.text for definition in lesson.definitions))
    if borrowed := read & {each.bound for each in imports} - {each.bound for each in lesson.imports(ours)}:
        sys.exit(f"error: the lesson of {lesson.path.name} uses {', '.join(sorted(borrowed))}: import it at the top")
    text, after_constant, section = HEADING + "\n" + import_block(imports), False, ""
    for module, definitions in used.items():
        for definition in definitions + (joined_settings(lesson) if "CommonArgs" in module.names else []):
            text += "" if after_constant and definition.is_constant else "\n\n"
            if module.section != section:
                section = module.section
                text += f"# {f' {section} '.center(98, '-')}\n"
            text += definition.text
            after_constant = definition.is_constant
    return f"{text}\n\n{ENDING}"
