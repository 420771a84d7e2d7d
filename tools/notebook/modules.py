"""Writes what a notebook's cells define as a module, since the runs of a sweep are other processes.

A class or a function is written as its source, and whatever else it uses as its present value. So the module is plain
to read, its digest outlasts the kernel, and an edit of a cell is an edit of the task or the core.
"""

from __future__ import annotations

import ast
import dis
import inspect
import io
import pickle
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rightnet.stored.files import write_together
from rightnet.stored.settings import slug
from rightnet.stored.task_digest import fingerprint
from rightnet.stored.usage import UsageError, require

PACKAGE = "from_cells"  # a folder in the working directory
HEADER = "# rightnet wrote this from a notebook's cells, and will write it again: edit the cells.\n"
DEFINITIONS = (ast.ClassDef, ast.FunctionDef)
REGISTERED = ("max_episode_steps", "reward_threshold", "nondeterministic", "additional_wrappers")
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
SAME_DRAWS = (
    "holds a random generator, so every seed would get the same draws: in a task, draw from self.np_random, after "
    "super().reset(seed=seed)"
)
UNPICKLE = """def _unpickle(data):
    import io, pickle
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name):
            return globals()[name]
    return Unpickler(io.BytesIO(data)).load()"""


def statements_so_far() -> list[ast.stmt]:
    """Those of every cell that has run, in order; outside a notebook, those of the program."""
    main = vars(sys.modules["__main__"])
    program = [Path(main["__file__"]).read_text("utf-8-sig")] if "__file__" in main else []
    cells = main.get("_ih", program)  # IPython's inputs
    statements = []
    for cell in cells:
        with suppress(SyntaxError):  # then it defined nothing
            statements += ast.parse(cell).body
    return statements


def is_definition(thing: Any) -> bool:
    return inspect.isclass(thing) or inspect.isfunction(thing)


def is_from_cells(thing: Any) -> bool:
    return is_definition(thing) and thing.__module__ == "__main__"


def sets_part_of(statement: ast.stmt, name: str) -> bool:
    """As `Maze.size = 9` does."""
    targets = statement.targets if isinstance(statement, ast.Assign) else [getattr(statement, "target", None)]
    is_assignment = isinstance(statement, (ast.Assign, ast.AugAssign, ast.AnnAssign))
    return is_assignment and any(target and ast.unparse(target).startswith(f"{name}.") for target in targets)


def global_names(code: Any) -> list[str]:
    """That compiled code reads, at any depth."""
    own = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_NAME", "LOAD_GLOBAL")]
    return own + [name for inner in code.co_consts if inspect.iscode(inner) for name in global_names(inner)]


class Module:
    """Gathers the text that binds some names as the notebook has them, with all that they need."""

    def __init__(self) -> None:
        self.statements = statements_so_far()
        self.namespace = vars(sys.modules["__main__"])
        self.seen: set[str] = set()
        self.parts: list[str] = []

    def add_source(self, name: str) -> None:
        places = [n for n, x in enumerate(self.statements) if isinstance(x, DEFINITIONS) and x.name == name]
        require(places, f"no cell defines {name} at its top level: give it a `class` or a `def` of its own there")
        later = [x for x in self.statements[places[-1] :] if sets_part_of(x, name)]
        text = "\n".join(map(ast.unparse, [self.statements[places[-1]], *later]))
        for needed in global_names(compile(text, name, "exec", dont_inherit=True)):
            self.add_name(needed)
        self.parts.append(text)

    def add_name(self, name: str) -> None:
        if name in self.seen or name not in self.namespace or name.startswith("__"):
            return
        self.seen.add(name)
        value = self.namespace[name]
        if isinstance(value, ModuleType):
            self.add_import(name, value.__name__)
        elif is_from_cells(value) and value.__name__ == name:
            self.add_source(name)
        else:
            self.parts.append(f"{name} = {self.expression(value, name)}")

    def add_import(self, name: str, module: str) -> None:
        """With the submodules that the cells imported, as in `import scipy.stats`."""
        imports = [alias for x in self.statements if isinstance(x, ast.Import) for alias in x.names]
        inner = {alias.name for alias in imports if not alias.asname and alias.name.startswith(f"{name}.")}
        self.parts += [f"import {module}" + f" as {name}" * (name != module), *(f"import {x}" for x in sorted(inner))]

    def expression(self, value: Any, name: str) -> str:
        """Python that gives this value. `name` is what a message calls it."""
        if is_from_cells(value):
            require(value.__name__.isidentifier(), f"{name} is a lambda: give it a `def` of its own in a cell")
            self.add_name(value.__name__)
            return str(value.__name__)
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            if repr(ast.literal_eval(text := repr(value))) == text and type(value).__module__ == "builtins":
                return text
        return self.pickled(value, name)

    def pickled(self, value: Any, name: str) -> str:
        module, data = self, io.BytesIO()

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> str | None:
                require(not isinstance(part, GENERATORS), f"{name} {SAME_DRAWS}")
                return module.expression(part, name) if is_from_cells(part) else None

        try:
            Pickler(data, protocol=5).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{name} cannot be copied to another process ({error}): make it inside the class"
            ) from None
        if UNPICKLE not in self.parts:
            self.parts.insert(0, UNPICKLE)
        return f"_unpickle({data.getvalue()!r})"

    def write(self, name: str) -> str:
        """Returns the name by which it is imported."""
        stem = slug(name).replace("-", "_")
        path, text = Path(PACKAGE, f"{stem}.py"), HEADER + "\n\n".join(self.parts) + "\n"
        before = path.read_text("utf-8") if path.exists() else HEADER
        require(before.startswith(HEADER), f"{path} is not rightnet's, and would be replaced: move it")
        files = {path: text.encode()}
        if before not in (HEADER, text):  # which earlier runs may have been trained on
            files[Path(PACKAGE, "earlier", f"{stem}.{fingerprint(before)[:8]}.py")] = before.encode()
        write_together(files)
        for cached in path.parent.glob(f"__pycache__/{stem}.*.pyc"):  # which may miss an edit within the same second
            cached.unlink()
        return f"{PACKAGE}.{stem}"


def name_of(thing: Any) -> str:
    """A class or a function as the tools take it: module:name."""
    require(is_definition(thing), f"{thing!r} is no class and no function: wrap it in a `def`")
    if not is_from_cells(thing):
        return f"{thing.__module__}:{thing.__name__}"
    module = Module()
    name = module.expression(thing, thing.__name__)
    return f"{module.write(name)}:{name}"


def id_of(task: str | Callable[..., gym.Env]) -> str:
    """An id that another process can make. The task is an id, which a cell may have registered, or a class."""
    fix = 'give its id or its class, and its arguments as flags={"env_kwargs": {...}}'
    require(isinstance(task, str) or is_definition(task), f"the task is a {type(task).__name__}: {fix}")
    spec = gym.registry.get(task) if isinstance(task, str) else EnvSpec(f"{task.__name__}-v0", task)
    if spec is None or (isinstance(task, str) and not was_registered_here(spec)):
        return str(task)
    module = Module()
    creator = spec.entry_point
    if isinstance(creator, str) and creator.startswith("__main__:"):
        creator = module.namespace[creator.partition(":")[2]]
    arguments = {"id": spec.id, "entry_point": creator} | {name: getattr(spec, name) for name in REGISTERED}
    if creator is None:
        arguments["vector_entry_point"] = spec.vector_entry_point
    words = [f"{name}={module.expression(value, f'the {name} of {spec.id}')}" for name, value in arguments.items()]
    keywords = [f"{name!r}: {module.expression(value, name)}" for name, value in spec.kwargs.items()]
    module.parts += ["import gymnasium", f"gymnasium.register({', '.join(words)}, kwargs={{{', '.join(keywords)}}})"]
    return f"{module.write(spec.id)}:{spec.id}"


def was_registered_here(spec: EnvSpec) -> bool:
    """By a cell, which shows in its entry point, or in a call of `register` with its id."""
    creator = getattr(spec.entry_point, "func", spec.entry_point)  # of a functools.partial
    if is_from_cells(creator) or str(creator).startswith("__main__:"):
        return True
    calls = [node for x in statements_so_far() for node in ast.walk(x) if isinstance(node, ast.Call)]
    return any(ast.unparse(call.func).endswith("register") and repr(spec.id) in ast.unparse(call) for call in calls)
