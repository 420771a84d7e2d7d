"""Tells whether a part of a lesson is still the one that fast/ imitates. Whoever edits that part runs their own code.

A check on a few numbers cannot tell: an edit may take effect only later in the run, or only log something.
"""

import inspect
import re
import zlib
from functools import cache
from types import CodeType, FunctionType
from typing import Any

# For each part, the digests of its forms in the scripts. Comments do not count. When you change such a part, make the
# same change in fast/, and then copy the new digests from the message of tests/fast/test_lessons.py.
DIGESTS: dict[str, set[int]] = {
    "Agent": {447356433, 2867125567},
    "Encoder": {3483102294},
    "make_head": {1377921542},
    "collect_rollout": {696212521, 910705957},
    "Categorical": {2714816983},
    "Gaussian": {2003013985},
    "ppo_loss": {1961617075},
    "update": {1074646986, 2596366250},
    "descend": {2268871465},
    "train": {1304255139, 1573886819},
    "RunningStats": {1281512621},
    "Core.forward": {911336415, 1112359512, 1942113087},
    "Core.run_layer": {3446457415},
    "Core.step": {645659713},
    "Mamba.forward": {2087056693},
    "Mamba2.forward": {2445605464},
    "causal_conv": {2188247487},
    "head_scan": {2013621620},
    "selective_scan": {1997900399},
    "chunked_scan": {2154365078},
    "Layer": {3307823782},
    "Attention.forward": {3956221418},
    "Gate.forward": {3433039633},
    "banded_attention": {1698428206},
}
NETWORK = ("Agent", "Encoder", "make_head")
ACTING = (*NETWORK, "collect_rollout")
LEARNING = (*NETWORK, "Categorical", "Gaussian", "ppo_loss", "update", "descend", "train")
KERNELS = ("selective_scan", "chunked_scan", "causal_conv", "banded_attention")  # the functions that have an equal
# The modules here that act in a core's place, and the parts that each imitates.
PLAYERS = {
    "rnn_numba": ("Core.forward", "Core.run_layer", "Core.step"),
    "mamba_numba": ("Core.forward", "Mamba.forward", "Mamba2.forward", "causal_conv", "head_scan"),
    "trxl_numba": ("Core.forward", "Layer", "Attention.forward", "Gate.forward", "banded_attention"),
}


def names_of(module: Any) -> dict[str, Any]:
    """The globals of the script that defines this network."""
    return getattr(module.forward, "__globals__", {})


@cache
def digest_code(code: CodeType) -> int:
    try:
        source = inspect.getsource(code)
    except OSError:  # it was typed at a prompt
        return 0
    lines = re.sub(r"  #.*", "", source).splitlines()  # the text, since Python's versions print one tree differently
    return zlib.crc32("\n".join(filter(None, map(str.rstrip, lines))).encode())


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


def is_stock_kernel(function: Any) -> bool:
    return any(digest(function) in DIGESTS[name] for name in KERNELS)


def has_hooks(agent: Any) -> bool:
    """An equal would not call them."""
    on_modules = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    on_weights = (x._backward_hooks or x._post_accumulate_grad_hooks for x in agent.parameters())
    return any(on_weights) or any(getattr(module, name) for module in agent.modules() for name in on_modules)


def player_of(core: Any) -> str | None:
    """The module whose Player acts for this core. The core's own kernels must have passed their checks."""
    if getattr(core, "backend", None) != "numba" or type(core) is not names_of(core).get("Core"):
        return None
    return next((module for module, parts in PLAYERS.items() if are_unedited(names_of(core), parts)), None)
