"""Finds all that a function's Python can read, from the lines that ran and the names in them.

A trace runs no Python. It equals the function only while those values stay as they are, and only if Python does no
more than compute on tensors. A counter or a list that the function changes shows as a change of what it reads. A
`print`, a clock or a generator of NumPy's shows by where it comes from.
"""

import dis
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from functools import partial
from itertools import pairwise
from operator import attrgetter, getitem, is_
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from rightnet.fast import stock
from rightnet.fast.changes import hook_tables
from rightnet.fast.stand_ins import StandIn
from rightnet.fast.trust import Declined

MOST_VALUES = 20_000
ATOMS = (type(None), int, float, str, bytes, Enum, range, slice, type(...), np.generic, torch.dtype, torch.device)
PURE = ("torch", "einops", "numpy", "math", "operator", "itertools", "functools", "contextlib", "collections", "copy")
PURE_TOO = ("builtins", "typing", "dataclasses", "abc", "rightnet.fast")
# Within those, what has an effect, hands values to Python, or reaches what no name shows.
IMPURE = {
    *("print", "open", "input", "breakpoint", "eval", "exec", "globals", "__import__", "random", "default_rng"),
    *("numpy", "tolist", "data_ptr", "save", "savez", "savetxt", "load", "manual_seed", "set_rng_state"),
}
TO_PYTHON = ("__array__", "__repr__", "__dlpack__")  # methods of a tensor
EFFECT = "which a trace would not repeat"


def home_of(value: Any) -> str:
    """The module that it is, or that it or its class comes from."""
    if isinstance(value, ModuleType):
        return value.__name__
    return str((value if isinstance(value, (type, FunctionType, BuiltinFunctionType)) else type(value)).__module__)


def is_pure(home: str) -> bool:
    is_within = any(f"{home.lstrip('_')}.".startswith(f"{library}.") for library in PURE + PURE_TOO)
    return is_within and not home.startswith(("numpy.random", "torch.utils.tensorboard"))


def is_pythons(home: str) -> bool:
    return home.partition(".")[0] in sys.stdlib_module_names or home.startswith("namedtuple_")


class Lines:
    """Python's trace function, which notes the lines that run outside the libraries."""

    active: ClassVar["Lines | None"] = None

    def __init__(self) -> None:
        self.codes: dict[int, tuple[CodeType, dict[str, Any], set[int]]] = {}  # each with its globals and its lines
        self.names = {"training", "forward", "__call__"}  # of the attributes that torch's layers read
        self.shows_tensors = False

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if id(code) not in self.codes:
            home = str(frame.f_globals.get("__name__"))
            if is_pure(home) or is_pythons(home) or code.co_name == "__del__":
                self.names.update(code.co_names if code.co_name == "forward" else ())
                self.shows_tensors |= home == "torch._tensor" and code.co_name in TO_PYTHON
                return None
            self.codes[id(code)] = code, frame.f_globals, set()
        self.codes[id(code)][2].add(frame.f_lineno)
        return self

    @contextmanager
    def noting(self) -> Iterator[None]:
        outer, outer_trace = Lines.active, sys.gettrace()
        Lines.active = self
        sys.settrace(self)
        try:
            yield
        finally:
            Lines.active = outer
            if sys.gettrace() is self:  # or a breakpoint() has put the debugger's there
                sys.settrace(outer_trace)

    def include(self, other: "Lines") -> None:
        for key, (code, names, lines) in other.codes.items():
            self.codes.setdefault(key, (code, names, set()))[2].update(lines)
        self.names |= other.names

    def instructions(self) -> Iterator[tuple[str, dict[str, Any], dis.Instruction]]:
        """Those that name something, each with its function's name and globals."""
        for code, names, lines in self.codes.values():
            for before, instruction in pairwise(dis.get_instructions(code)):
                if instruction.opname == "STORE_ATTR" and before.opname == "SWAP":  # `+=` keeps a tensor the same
                    continue
                has_run = instruction.positions and instruction.positions.lineno in lines
                is_local = "FAST" in instruction.opname or "DEREF" in instruction.opname
                if has_run and isinstance(instruction.argval, str) and not is_local:
                    yield stock.owner_of(code), names, instruction


class Reads:
    """What those lines can reach from their globals and from `roots`, which are the function and its inputs.

    `slots` are the attributes in which they leave a tensor. A trace takes and returns those, like any other tensor.
    """

    def __init__(self, lines: Lines, roots: list[Any]) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.slots: list[tuple[dict[str, Any], str]] = []
        self.tables: list[Any] = []  # each holds a value under the key in the next list
        self.keys: list[Any] = []
        self.cells: list[Any] = []
        self.sized: list[Any] = []
        self.visited: dict[int, Any] = {}

        if lines.shows_tensors:
            raise Declined(f"it hands a tensor to NumPy or makes text of it, {EFFECT}")
        instructions = list(lines.instructions())
        self.names = lines.names | {x.argval for _, _, x in instructions}
        self.stored = {x.argval for _, _, x in instructions if x.opname == "STORE_ATTR"}
        self.reads_any = bool(self.names & {"getattr", "vars", "__dict__", "replace", "asdict"})
        for function, names, instruction in instructions:
            self.follow(function, names, instruction)
        for root in roots:
            self.visit(root, "it uses an input")
        self.hooks = hook_tables(self.modules, [])
        self.weights = [x for x in self.tensors if x.requires_grad or isinstance(x, nn.Parameter)]
        self.values, self.state = self.look()
        if self.has_hooks():
            raise Declined("it would not call the hooks on the network")

    def follow(self, function: str, names: dict[str, Any], instruction: dis.Instruction) -> None:
        name, use = instruction.argval, f"{function} uses {instruction.argval}"
        is_global = "GLOBAL" in instruction.opname
        if is_global and name in names:
            self.note(names, name, use)
        elif name in IMPURE and instruction.opname != "LOAD_CONST":
            raise Declined(f"{use}, {EFFECT}")
        elif instruction.opname == "IMPORT_NAME":
            self.visit(sys.modules.get(name), use)

    def note(self, table: Any, key: Any, use: str) -> None:
        self.tables.append(table)
        self.keys.append(key)
        if len(self.keys) > MOST_VALUES:
            raise Declined(f"{use}, which holds too much to watch")
        self.visit(table[key], use)

    def note_attributes(self, table: Any, every: bool = False) -> None:
        self.sized.append(table)  # one more may hide a method
        for name, value in table.items():
            if name in self.stored and type(value) is Tensor:
                self.slots.append((table, name))
            elif every or name in self.names or (self.reads_any and not name.startswith("_")):
                self.note(table, name, f"it uses {name}")

    def visit(self, value: Any, use: str) -> None:
        if isinstance(value, ATOMS) or id(value) in self.visited:
            return
        self.visited[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, (dict, list, deque)):
            self.sized.append(value)
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                self.note(value, key, use)
        elif isinstance(value, (tuple, set, frozenset)):
            self.sized.append(value)
            for part in value:
                self.visit(part, use)
        elif isinstance(value, StandIn):
            self.visit_stand_in(value, use)
        elif isinstance(value, torch.optim.Optimizer):
            self.visit_optimizer(value)
        elif isinstance(value, nn.Module):
            self.modules.append(value)
            for table in (value._modules, value._parameters, value._buffers):
                self.note_attributes(table, every=True)
            self.note_attributes(vars(value))
            self.visit(type(value), use)
        elif callable(value) and (parts := parts_of(value)) is not None:
            self.cells += [cell for cell in parts if hasattr(cell, "cell_contents")]
            self.visit(tuple(getattr(part, "cell_contents", part) for part in parts), use)
        else:
            self.visit_object(value, use)

    def visit_stand_in(self, stand_in: StandIn, use: str) -> None:
        """It is asked only while it is traced, so what it watches for is watched here."""
        self.tables.append(vars(stand_in.trust))
        self.keys.append("holds")
        for table, name in stand_in.trust.watch.bindings:
            if name in table:
                self.tables.append(table)
                self.keys.append(name)
        self.visit(stand_in.plain, use)

    def visit_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Its rates are inputs of the trace."""
        self.optimizers.append(optimizer)
        self.sized += [vars(optimizer), optimizer.param_groups, *hook_tables([], [optimizer])]
        self.note(vars(optimizer), "state", "it uses the optimiser")
        for n, group in enumerate(optimizer.param_groups):
            self.visited[id(group)] = group
            self.note(optimizer.param_groups, n, "it uses the optimiser")
            for key in group.keys() & {"params", *optimizer.defaults, *self.names} - {"lr"}:
                self.note(group, key, f"it uses the optimiser's {key}")

    def visit_object(self, value: Any, use: str) -> None:
        home = home_of(value)
        is_data = isinstance(value, (np.ndarray, bytearray, Iterator))  # which may change unseen
        if is_pure(home) and not is_data:
            return
        is_readable = hasattr(value, "__dict__") and not isinstance(value, BuiltinFunctionType)
        is_namespace = type(value).__name__.endswith("Namespace")
        if (
            is_data
            or not is_readable
            or (is_pythons(home) and not is_namespace)
            or home.startswith(("numpy", "torch."))
        ):
            raise Declined(f"{use}, {EFFECT}")
        self.note_attributes(vars(value))
        if not is_namespace and not isinstance(value, ModuleType):
            self.visit(value.__bases__ if isinstance(value, type) else type(value), use)

    def look(self) -> tuple[list[Any], list[Any]]:
        """The values, which must stay the same objects, and some numbers. No loop here is Python's."""
        values = [*map(getitem, self.tables, self.keys), *map(attrgetter("cell_contents"), self.cells)]
        learns = map(attrgetter("requires_grad"), self.weights)
        return values, [*map(len, self.sized), *map(Tensor.data_ptr, self.tensors), *learns]

    def has_hooks(self) -> bool:
        on_gradients = map(attrgetter("_backward_hooks"), self.weights)
        after_gradients = map(attrgetter("_post_accumulate_grad_hooks"), self.weights)
        return any(self.hooks) or any(on_gradients) or any(after_gradients) or torch.is_anomaly_enabled()

    def change(self) -> str | None:
        """The name of what is no longer as it was, if anything."""
        try:
            values, state = self.look()
        except (LookupError, ValueError):
            return "an attribute"
        if not all(map(is_, values, self.values)):
            for key, old, new in zip([*self.keys, *[None] * len(self.cells)], self.values, values):
                if old is not new and not (isinstance(old, ATOMS) and type(old) is type(new) and old == new):
                    return key if isinstance(key, str) else "a value"
            self.values = values
        return "a list, a dict or a weight" if state != self.state or self.has_hooks() else None


def parts_of(function: Any) -> list[Any] | None:
    """What a function holds, beside its code. None if it is no function, or if its home decides."""
    if isinstance(function, partial):
        return [function.func, function.args, function.keywords]
    if isinstance(function, MethodType):
        return [function.__self__, function.__func__]
    if isinstance(function, BuiltinFunctionType) and not isinstance(function.__self__, (ModuleType, type(None))):
        return [function.__self__]
    if not isinstance(function, FunctionType) or is_pure(home_of(function)) or is_pythons(home_of(function)):
        return None
    return [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__, vars(function)]
