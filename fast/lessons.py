"""Tells whether a part of a lesson is still the one that fast/ imitates. Whoever edits that part runs their own code.

A check on a few numbers cannot tell: an edit may take effect only later in the run, or only log something.
"""

import ast
import inspect
import textwrap
import zlib
from functools import cache
from types import CodeType, FunctionType
from typing import Any

# For each part, the digests of its forms in the scripts. Comments do not count. When you change such a part, make the
# same change in fast/, and then copy the new digests from the message of tests/fast/test_lessons.py.
DIGESTS: dict[str, set[int]] = {
    "Agent": {1580916916, 1785967125},
    "Encoder": {532046488},
    "make_head": {1377921542},
    "collect_rollout": {518233348, 696212521},
    "Categorical": {3351087959},
    "Gaussian": {1618578929},
    "ppo_loss": {3815509112},
    "update": {394173180, 3451007644},
    "descend": {4164395223},
    "RunningStats": {1934524819},
    "Core.forward": {1303217126, 3641363872, 4075026254},
    "Core.run_layer": {523229452},
    "Core.step": {4151132846},
    "Mamba.forward": {276569923},
    "Mamba2.forward": {1266974859},
    "Layer": {3265431231},
    "Attention.forward": {3005148553},
    "Gate.forward": {1094265313},
}
NETWORK = ("Agent", "Encoder", "make_head")
ACTING = (*NETWORK, "collect_rollout")
LEARNING = (*NETWORK, "Categorical", "Gaussian", "ppo_loss", "update", "descend")
# The modules here that act in a core's place, and the parts that each imitates.
PLAYERS = {
    "rnn_numba": ("Core.forward", "Core.run_layer", "Core.step"),
    "mamba_numba": ("Core.forward", "Mamba.forward", "Mamba2.forward"),
    "trxl_numba": ("Core.forward", "Layer", "Attention.forward", "Gate.forward"),
}


def names_of(module: Any) -> dict[str, Any]:
    """The globals of the script that defines this network."""
    return getattr(module.forward, "__globals__", {})


@cache
def digest_code(code: CodeType) -> int:
    try:
        return zlib.crc32(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code)))).encode())
    except (OSError, SyntaxError):  # it was typed at a prompt, or is a lambda within a longer statement
        return 0


def digest(part: Any) -> int:
    """Of a function, or of a class's methods, as they are now: a patch counts as an edit."""
    if isinstance(part, type):
        return sum(digest(method) for method in vars(part).values() if callable(method)) % 2**32
    if not isinstance(part, FunctionType):
        return 1
    decorated_by_torch = part.__globals__.get("__name__", "").startswith("torch.") and hasattr(part, "__wrapped__")
    return digest(vars(part)["__wrapped__"]) if decorated_by_torch else digest_code(part.__code__)


def find(names: dict[str, Any], name: str) -> Any:
    """A script's function or class, or by `Class.method` a method."""
    owner, _, method = name.partition(".")
    return getattr(names.get(owner), method, None) if method else names.get(owner)


def are_unedited(names: dict[str, Any], parts: tuple[str, ...]) -> bool:
    return all(digest(find(names, name)) in DIGESTS.get(name, ()) for name in parts)


def is_unedited(kind: type) -> bool:
    return are_unedited({kind.__name__: kind}, (kind.__name__,))


def player_of(core: Any) -> str | None:
    """The module whose Player acts for this core. The core's own kernels must have passed their checks."""
    if getattr(core, "backend", None) != "numba" or type(core) is not names_of(core).get("Core"):
        return None
    return next((module for module, parts in PLAYERS.items() if are_unedited(names_of(core), parts)), None)
