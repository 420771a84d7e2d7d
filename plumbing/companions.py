"""What a script takes from rightnet's envs/, fast/ and scripts/ folders, where they are present."""

from __future__ import annotations

import importlib
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

from torch import nn

from .errors import UsageError, require
from .lesson import Args
from .settings import SCRIPT


def import_companion(name: str) -> ModuleType | None:
    """A module from rightnet's envs/, fast/ or scripts/, beside this file or installed; None if there is none."""
    here = SCRIPT.resolve().parent
    if "rightnet" not in sys.modules and (here / "scripts" / "sync.py").exists() and (here / "fast").exists():
        sys.modules["rightnet"] = ModuleType("rightnet")  # under this name, no package of the user's can collide
        sys.modules["rightnet"].__path__ = [str(here)]
    with suppress(ImportError):
        return importlib.import_module(f"rightnet.{name}")
    return None


def diagnose(check: str, *facts: Any) -> Any:
    """What this function of scripts/diagnoses/ makes of the facts. A lone copy does without, and gets None."""
    diagnoses = import_companion("assistant.hooks")
    return diagnoses and getattr(diagnoses, check)(UsageError, *facts)


def speed_up(network: nn.Module, args: Any, backend: str) -> str:
    """Apply what fast/ offers for any network. Returns `backend`, the core's, joined by the names of those."""
    fast = import_companion("fast.networks")
    for flag in [] if fast else ["compile", "env-workers", "capture-video"]:
        require(not vars(args).get(flag.replace("-", "_")), f"--{flag} needs rightnet's other folders: use a checkout")
    return "+".join([backend, *(fast.speed_up(network, args.compile, args) if fast else [])])


def as_cuda_graph(function: Any, args: Any, networks: list[nn.Module], optimizer: Any = None) -> Any:
    """`function`, or on a GPU a graph of it. It may run only these networks, and change only what `optimizer` does."""
    fast = import_companion("fast.gpu.lesson_graphs") if args.cuda_graphs else None
    return fast.pick(function, args, networks, optimizer) if fast else function


def make_recorder(args: Args) -> Any:
    return diagnose("make_recorder", args)
