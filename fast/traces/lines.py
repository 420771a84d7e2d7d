"""Notes which lines of Python a call runs, outside the libraries that are trusted only to compute."""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, ClassVar

from rightnet.fast import stock

PURE = (
    *("torch", "einops", "numpy", "rightnet.fast"),
    *("builtins", "math", "operator", "itertools", "functools", "contextlib", "collections", "copy"),
    *("typing", "dataclasses", "abc"),
)
TO_PYTHON = ("__array__", "__repr__", "__dlpack__")  # methods of a tensor


def is_pure(home: str) -> bool:
    is_within = any(f"{home.lstrip('_')}.".startswith(f"{library}.") for library in PURE)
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

    def is_within(self, other: "Lines") -> bool:
        return all(key in other.codes and lines <= other.codes[key][2] for key, (_, _, lines) in self.codes.items())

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
