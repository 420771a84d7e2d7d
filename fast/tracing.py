"""Notes which of the user's functions a piece of work calls, and how often.

What a faster path bypasses is whatever the plain code calls more often than it does. So no list of that is kept.
"""

import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from . import stock

# Also where these are not under site-packages, as in an editable install.
LIBRARIES = {"torch", "numpy", "numba", "triton", "mamba_ssm", "einops", "gymnasium", "ale_py", "rightnet"}
LESSONS = ("rightnet.cores.", "rightnet.plumbing.")
STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass
class Called:
    """A function that is no library's, or the `forward` of a library's layer."""

    code: CodeType
    names: dict[str, Any]  # its globals
    layer: type | None  # of the library
    is_capturable: bool  # whether it ran within a module that says so of itself
    count: int = 0

    @property
    def name(self) -> str:
        return stock.owner_of(self.code)

    def is_stock(self) -> bool:
        return stock.is_stock_code(self.code, self.names)


class Calls:
    """Python's trace function, for as long as `traced` lasts."""

    def __init__(self) -> None:
        self.by_code: dict[int, Called | None] = {}
        self.codes: list[CodeType] = []  # held, so that no id is used again

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        key = id(frame.f_code)
        if key not in self.by_code:
            self.codes.append(frame.f_code)
            self.by_code[key] = describe(frame)
        if called := self.by_code[key]:
            called.count += 1

    def __iter__(self) -> Iterator[Called]:
        return filter(None, self.by_code.values())

    def count(self, code: CodeType) -> int:
        called = self.by_code.get(id(code))
        return called.count if called else 0


@contextmanager
def traced(wanted: bool = True) -> Iterator[Calls]:
    """A trace that is already under way sees nothing of this block."""
    calls = Calls()
    ours = calls if wanted else None
    outer = sys.gettrace()
    sys.settrace(ours)
    try:
        yield calls
    finally:
        if sys.gettrace() is ours:  # or a breakpoint() has put the debugger's there
            sys.settrace(outer)


def is_debugging() -> bool:
    by_monitor = hasattr(sys, "monitoring") and sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID)
    return bool(by_monitor) or not isinstance(sys.gettrace(), Calls | None)


def describe(frame: FrameType) -> Called | None:
    code, layer = frame.f_code, None
    if is_librarys(code, frame.f_globals):
        owner = frame.f_locals.get("self") if code.co_name == "forward" else None
        if not is_layer(owner):
            return None
        layer = type(owner)
    return Called(code, frame.f_globals, layer, is_within_capturable(frame))


def is_layer(owner: object) -> bool:
    """The simulators trace too, and work without torch."""
    return "torch" in sys.modules and isinstance(owner, sys.modules["torch"].nn.Module)


def is_librarys(code: CodeType, names: dict[str, Any]) -> bool:
    module, file = str(names.get("__name__")), code.co_filename
    if code.co_name == "__del__":  # the garbage collector called it
        return True
    if file.startswith("<"):  # generated, unless it was typed at a prompt
        return module != "__main__" or code.co_qualname.startswith("__create_fn__")
    if "STOCK_DIGEST" in names or module.startswith(LESSONS):
        return False
    return module.partition(".")[0] in LIBRARIES or "-packages" in file or file.startswith(STANDARD_LIBRARY)


def is_within_capturable(frame: FrameType | None) -> bool:
    while frame:
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if is_layer(owner) and getattr(owner, "capturable", False):
            return True
        frame = frame.f_back
    return False
