"""Imports run one way. Those inside a function or under TYPE_CHECKING count too."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ALGORITHMS = {path.stem for path in ROOT.glob("*.py")}
# What each part may import, beside itself. A part's list includes those of the parts that it names.
BELOW = {
    "algorithms": [],
    "cores": [],
    "encoders": [],
    "envs": [],
    "plumbing": ["algorithms"],
    "stored": ["plumbing", "cores", "envs"],
    "fast": ["plumbing", "cores", "envs"],
    "assistant": ["stored", "fast"],
    "tools.report": ["assistant"],
    "tools.play": ["tools.report"],
    "tools.deploy": ["tools.play"],
    "tools.sweep": ["tools.play"],
    "tools.advise": ["tools.sweep"],
    "tools.notebook": ["stored"],
    "tools.speed": ["assistant"],
    "tools.sync": ["assistant"],
    "tools.conformance": ["stored"],
    "scripts": ["tools.advise", "tools.deploy", "tools.notebook", "tools.speed", "tools.sync"],
}


def module_at(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def names_imported_by(path):
    package = ".".join(["rightnet", *path.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


@cache
def imports():
    """For each module, those of rightnet's that it imports."""
    folders = {part.partition(".")[0] for part in BELOW}
    paths = [*ROOT.glob("*.py"), *(path for folder in folders for path in (ROOT / folder).rglob("*.py"))]
    modules = {module_at(path): path for path in paths if path != ROOT / "tools" / "__init__.py"}
    found = {}
    for module, path in modules.items():
        names = list(names_imported_by(path))
        bare = [name for name in names if name.partition(".")[0] in folders | ALGORITHMS]
        assert not bare, f"{module} must import these as rightnet.*"
        ours = [name.removeprefix("rightnet.") for name in names if name.startswith("rightnet.")]
        found[module] = {name if name in modules else name.rpartition(".")[0] for name in ours} - {module}
    return found


def part_of(module):
    if module in ALGORITHMS:
        return "algorithms"
    return ".".join(module.split(".")[: 2 if module.startswith("tools.") else 1])


def reach_of(part):
    return {part}.union(*map(reach_of, BELOW[part]))


def test_no_part_imports_one_above_it():
    edges = [(module, target) for module, targets in imports().items() for target in targets]
    assert ("assistant.seam", "fast.equals") in edges and ("plumbing.run", "plumbing.envs") in edges
    assert [(module, target) for module, target in edges if part_of(target) not in reach_of(part_of(module))] == []


def test_a_script_and_a_core_import_nothing_of_rightnet():
    alone = [module for module in imports() if part_of(module) in ("algorithms", "cores")]
    assert [module for module in alone if imports()[module]] == []


def test_there_is_no_cycle():
    """But through plumbing/lesson.py. It stands in for a script, whose two halves call each other."""
    TopologicalSorter(imports() | {"plumbing.lesson": set()}).prepare()  # its error names the cycle
