"""Finds all that a function's Python can read, from the lines that ran and the names in them.

A trace runs no Python. It equals the function only while those values stay as they are, and only if Python does no
more than compute on tensors. A counter or a list that the function changes shows as a change of what it reads. A
`print`, a clock or a generator of NumPy's shows by where it comes from.
"""

import dis
import sys
from collections import deque
from collections.abc import Iterator
from enum import Enum
from functools import partial
from itertools import zip_longest
from operator import attrgetter, getitem, is_
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from rightnet.fast.changes import hook_tables
from rightnet.fast.stand_ins import StandIn
from rightnet.fast.trust import Declined

from .lines import Lines, is_pure, is_pythons

MOST_VALUES = 20_000
ATOMS = (type(None), int, float, str, bytes, Enum, range, slice, type(...), np.generic, torch.dtype, torch.device)
# Within the pure libraries, what has an effect, hands values to Python, or reaches what no name shows.
IMPURE = {
    *("print", "open", "input", "breakpoint", "eval", "exec", "globals", "__import__", "random", "default_rng"),
    *("numpy", "tolist", "data_ptr", "save", "savez", "savetxt", "load", "manual_seed", "set_rng_state"),
}
CELL = (None, "a variable of an enclosing function")  # in place of a table and a key
INNER_TRUST = "a faster path within it"
EFFECT = "which a trace would not repeat"


def home_of(value: Any) -> str:
    """The module that it is, or that it or its class comes from."""
    if isinstance(value, ModuleType):
        return value.__name__
    return str((value if isinstance(value, (type, FunctionType, BuiltinFunctionType)) else type(value)).__module__)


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
        self.arrays: list[np.ndarray] = []
        self.visited: dict[int, Any] = {}
        self.labels: dict[int, str] = {}  # of those, for a message: the last name on the way there

        if lines.shows_tensors:
            raise Declined(f"it hands a tensor to NumPy or makes text of it, {EFFECT}")
        instructions = list(lines.instructions())
        self.names = lines.names | {x.argval for _, _, x in instructions}
        self.stored = {x.argval for _, _, x in instructions if x.opname == "STORE_ATTR"}
        self.reads_any = bool(self.names & {"getattr", "vars", "__dict__", "replace", "asdict"})
        for function, names, instruction in instructions:
            self.user = function
            self.follow(names, instruction)
        self.user = "it"
        for root in roots:
            self.visit(root, "an input")
        self.hooks = hook_tables(self.modules, [])
        self.weights = [x for x in self.tensors if x.requires_grad or isinstance(x, nn.Parameter)]
        self.values, self.state = self.look()
        if self.has_hooks():
            raise Declined("it would not call the network's hooks, such as yours or those of nn.utils.weight_norm")

    def refuse(self, label: str) -> NoReturn:
        raise Declined(f"{self.user} uses {label}, which a trace can neither watch nor repeat")

    def follow(self, names: dict[str, Any], instruction: dis.Instruction) -> None:
        name = instruction.argval
        if "GLOBAL" in instruction.opname and name in names:
            self.note(names, name, name)
        elif name in IMPURE and instruction.opname != "LOAD_CONST":
            self.refuse(name)
        elif instruction.opname == "IMPORT_NAME":
            self.visit(sys.modules.get(name), name)

    def watch(self, table: Any, key: Any) -> None:
        self.tables.append(table)
        self.keys.append(key)

    def note(self, table: Any, key: Any, label: str) -> None:
        self.watch(table, key)
        if len(self.keys) > MOST_VALUES:
            self.refuse(label)
        self.visit(table[key], label)

    def note_attributes(self, table: Any, every: bool = False) -> None:
        self.sized.append(table)  # one more may hide a method
        for name, value in table.items():
            if name in self.stored and type(value) is Tensor:
                self.slots.append((table, name))
            elif every or name in self.names or (self.reads_any and not name.startswith("_")):
                self.note(table, name, name)

    def visit(self, value: Any, label: str) -> None:
        if isinstance(value, ATOMS) or id(value) in self.visited:
            return
        self.visited[id(value)] = value
        self.labels[id(value)] = label
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, np.ndarray) and value.size <= MOST_VALUES and value.dtype != object:
            self.arrays.append(value)
        elif isinstance(value, (dict, list, deque)):
            self.sized.append(value)
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                self.note(value, key, label)
        elif isinstance(value, (tuple, set, frozenset)):
            self.sized.append(value)
            for part in value:
                self.visit(part, label)
        elif isinstance(value, StandIn):
            self.visit_stand_in(value, label)
        elif isinstance(value, torch.optim.Optimizer):
            self.visit_optimizer(value)
        elif isinstance(value, nn.Module):
            self.modules.append(value)
            for table in (value._modules, value._parameters, value._buffers):
                self.note_attributes(table, every=True)
            self.note_attributes(vars(value))
            self.visit(type(value), label)
        elif callable(value) and (parts := parts_of(value)) is not None:
            self.cells += [cell for cell in parts if hasattr(cell, "cell_contents")]
            self.visit(tuple(getattr(part, "cell_contents", part) for part in parts), label)
        else:
            self.visit_object(value, label)

    def visit_stand_in(self, stand_in: StandIn, label: str) -> None:
        """It is asked only while it is traced, so what it watches for is watched here."""
        self.watch(vars(stand_in.trust), "holds")
        self.labels[id(vars(stand_in.trust))] = INNER_TRUST
        for table, name in stand_in.trust.watch.bindings:
            if name in table:
                self.watch(table, name)
        self.visit(stand_in.plain, label)

    def visit_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Its rates are inputs of the trace."""
        self.optimizers.append(optimizer)
        self.sized += [vars(optimizer), optimizer.param_groups, *hook_tables([], [optimizer])]
        self.note(vars(optimizer), "state", "the optimiser's state")
        for n, group in enumerate(optimizer.param_groups):
            self.watch(optimizer.param_groups, n)
            for key in group.keys() & {"params", *optimizer.defaults, *self.names} - {"lr"}:
                self.note(group, key, f"the optimiser's {key}")

    def visit_object(self, value: Any, label: str) -> None:
        home = home_of(value)
        is_code = isinstance(value, (type, ModuleType, FunctionType, BuiltinFunctionType))
        is_readable = hasattr(value, "__dict__") and not isinstance(value, BuiltinFunctionType)
        if isinstance(value, (np.ndarray, bytearray, Iterator)):  # which may change unseen
            self.refuse(label)
        elif is_pure(home):
            if is_readable and not is_code and not callable(value):  # such as a scheduler, whose lines are not noted
                self.note_attributes(vars(value), every=True)
        elif type(value).__name__.endswith("Namespace"):
            self.note_attributes(vars(value))
        elif not is_readable or is_pythons(home) or home.startswith(("numpy", "torch.")):
            self.refuse(label)
        else:
            self.note_attributes(vars(value))
            if not isinstance(value, ModuleType):
                self.visit(value.__bases__ if isinstance(value, type) else type(value), label)

    def look(self) -> tuple[list[Any], list[Any]]:
        """The values, which must stay the same objects, and what must stay equal. No loop here is Python's."""
        values = [*map(getitem, self.tables, self.keys), *map(attrgetter("cell_contents"), self.cells)]
        state = [*map(len, self.sized), *map(Tensor.data_ptr, self.tensors), *map(np.ndarray.tobytes, self.arrays)]
        return values, [*state, *map(attrgetter("requires_grad"), self.weights)]

    def has_hooks(self) -> bool:
        on_gradients = map(attrgetter("_backward_hooks"), self.weights)
        after_gradients = map(attrgetter("_post_accumulate_grad_hooks"), self.weights)
        return any(self.hooks) or any(on_gradients) or any(after_gradients) or torch.is_anomaly_enabled()

    def change(self) -> str | None:
        """The name of what is no longer as it was, if anything."""
        try:
            values, state = self.look()
        except (LookupError, ValueError):
            return "the set of its attributes or entries"
        if not all(map(is_, values, self.values)):
            for (table, key), old, new in zip_longest(zip(self.tables, self.keys), self.values, values, fillvalue=CELL):
                if old is not new and not (isinstance(old, ATOMS) and type(old) is type(new) and old == new):
                    return self.labels.get(id(table)) or str(key)
            self.values = values
        if state != self.state:
            owners = [*self.sized, *self.tensors, *self.arrays, *self.weights]
            owner = next(x for x, old, new in zip(owners, self.state, state) if old != new)
            return self.labels.get(id(owner), "the set of its attributes")
        return "a hook" if self.has_hooks() else None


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
