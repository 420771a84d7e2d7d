"""Tells whether a part of a lesson is still the one that fast/ imitates. Whoever edits that part runs their own code.

A check on a few numbers cannot tell: an edit may take effect only later in the run, or only log something.
"""

import inspect
import re
import zlib
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from . import stock_code

# For each part, the digests of its forms in the scripts. Comments do not count. When you change such a part, make the
# same change in fast/, and then copy the new digests from the message of tests/fast/test_lessons.py.
DIGESTS: dict[str, set[int]] = {
    "Agent": {2188794543, 3097172869, 3650106290},
    "Encoder": {2408806924},
    "make_head": {1377921542},
    "collect_rollout": {696212521, 910705957},
    "Categorical": {2714816983},
    "Gaussian": {2003013985},
    "ppo_loss": {1961617075},
    "update": {1074646986, 2596366250},
    "descend": {2268871465},
    "train": {1673865258, 3129418835, 3711531377},
    "Envs": {2077584544},
    "Observer": {863432128},
    "split_observations": {2749280246},
    "leaves": {3101677999},
    "standardise": {3064463044},
    "check_finite": {1540728692},
    "to_device": {3663572494},
    "RunningStats": {1558622988},
    "Core.forward": {1112359512, 1639492131, 1942113087},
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
    "ConvNet": {2478513244},
    "mask_illegal": {3139039196},
    "anneal": {3419972284},
    "minibatches": {1731914233},
    "each_step": {1507974432},
    "stack_steps": {2219806261},
    "send_like": {180338971},
    "Core": {1277695509, 1335509202, 1715502983, 2530847330},
    "Example": {2358817843},
    "run_steps": {446970509},
    "run_sequence": {2792205164},
    "reset": {818759758},
    "Mamba": {476176834},
    "Mamba2": {1189081298},
    "into_chunks": {920294595},
    "Attention": {1216052184},
    "Gate": {2543255273},
    "sinusoid": {2840332911},
    "MinGRU": {1078907706},
    "LRU": {1987446172},
    "GatedDeltaNet": {3962139399},
    "Mamba3": {532876062},
    "Critics": {2132055177},
    "Actor": {876772480},
    "squash": {808917920},
    "sample": {2058741411},
    "soft_targets": {335832434},
    "critic_loss": {3830659419},
    "actor_loss": {1293467251},
    "improve": {3277298472},
    "learn": {4120202922},
}
NETWORK = ("Agent", "Encoder", "make_head")
ACTING = (*NETWORK, "collect_rollout")
LEARNING = (*NETWORK, "Categorical", "Gaussian", "ppo_loss", "update", "descend", "train")
SOFT_NETWORK = ("Critics", "Actor", "Agent", "squash", "sample")
SOFT_LEARNING = (*SOFT_NETWORK, "soft_targets", "critic_loss", "actor_loss", "improve", "learn", "train")
STEP = ("Envs", "Observer", "split_observations", "leaves", "standardise", "check_finite", "RunningStats", "to_device")
KERNELS = ("selective_scan", "chunked_scan", "causal_conv", "banded_attention")  # the functions that have an equal
# The modules here that act in a core's place, and the parts that each imitates.
PLAYERS = {
    "rnn_numba": ("Core.forward", "Core.run_layer", "Core.step"),
    "mamba_numba": ("Core.forward", "Mamba.forward", "Mamba2.forward", "causal_conv", "head_scan"),
    "trxl_numba": ("Core.forward", "Layer", "Attention.forward", "Gate.forward", "banded_attention"),
}
# A CUDA graph runs the lesson's own code, but only once. What an edit does outside the device would then be lost, and
# a number that it changes later would stay as it was. So these must be unedited too, in the scripts that have them.
CAPTURED = (
    *("ConvNet", "mask_illegal", "anneal", "minibatches", "each_step", "stack_steps", "send_like", "Core", *KERNELS),
    *("Mamba", "Mamba2", "head_scan", "into_chunks", "Layer", "Attention", "Gate", "sinusoid"),
    *("Example", "run_steps", "run_sequence", "reset"),
)
ONLY_ONCE = "and a graph would run its Python only once"
NEWER_CORES = ("MinGRU", "LRU", "GatedDeltaNet", "Mamba3")  # each has one digest for its whole file in cores/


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
    if getattr(core, "skip", None) is not None:  # no player has one
        return None
    return next((module for module, parts in PLAYERS.items() if are_unedited(names_of(core), parts)), None)


def digest_with_helpers(kind: type) -> int:
    """Of a core, and of the functions in its file."""
    functions = [part for part in names_of(kind).values() if isinstance(part, FunctionType)]
    functions = [part for part in functions if part.__module__ != "typing"]  # NamedTuple's text varies with Python
    return sum(map(digest, [kind, *functions])) % 2**32


def why_not_captured(agent: Any) -> str | None:
    """None if a graph of this PPO agent would hold only rightnet's own code, and cores whose authors allow it."""
    names = names_of(agent)
    parts = [*ACTING, *LEARNING, *(name for name in CAPTURED if name in names)]
    if edited := [name for name in parts if not are_unedited(names, (name,))]:
        return f"the script's {edited[0]} is edited, {ONLY_ONCE}"
    others = [names["RoundedConvNet"], names["Muon"]]
    if name := stock_code.first_edit(others, names):
        return f"the script's {name} is edited, {ONLY_ONCE}"
    if (stranger := find_stranger(agent, [*others, *(names[name] for name in parts)])) is None:
        return None
    reason = f"{type(stranger).__name__} is edited or your own, {ONLY_ONCE}"
    is_core = hasattr(stranger, "initial_state") and "run_sequence" in names
    return f"{reason}. If it only computes on tensors, give its class `capturable = True`" if is_core else reason


def find_stranger(module: Any, stock: list[Any]) -> Any:
    """The first module within this one whose code is neither torch's nor rightnet's, and that allows no graph."""
    kind = type(module)
    if getattr(module, "capturable", False):
        return None
    is_newer_core = kind.__name__ in NEWER_CORES and digest_with_helpers(kind) in DIGESTS[kind.__name__]
    is_patched = any(callable(getattr(kind, name, None)) for name in vars(module))
    if is_patched or not (kind in stock or is_newer_core or kind.__module__.startswith("torch.nn.")):
        return module
    return next((found for child in module.children() if (found := find_stranger(child, stock)) is not None), None)
