"""Builds the core that --core names."""

from __future__ import annotations

import importlib
import json
import re
from typing import Any

from rightnet.ppo_core import Args, Example

from .errors import UsageError, require
from .registry import search_here_first
from .seam import Alone, assistant

SCRIPTS = ("ppo_core",)

NAMED_CORES = {"mingru": "MinGRU", "lru": "LRU", "deltanet": "GatedDeltaNet", "mamba3": "Mamba3"}  # in cores/NAME.py


def find_core(name: str) -> Any:
    if name == "example":
        return Example
    if name in NAMED_CORES:
        fix = f"run from a checkout, or copy cores/{name}.py here and give --core {name}:{NAMED_CORES[name]}"
        require(type(assistant()) is not Alone, f"--core {name} needs rightnet's cores/: {fix}")
        return getattr(importlib.import_module(f"rightnet.cores.{name}"), NAMED_CORES[name])
    choices = f"give my_module:MyCore, without a folder or .py, or one of example, {', '.join(NAMED_CORES)}"
    others = "LSTM, GRU, the transformers, Mamba and Mamba-2 have scripts of their own"
    require(bool(re.fullmatch(r"\w[\w.-]*(?<!\.py):\w+", name)), f"--core {name} is unknown: {choices}. {others}")
    module, _, kind = name.partition(":")
    search_here_first(module)
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        fix = "run from the folder that holds it, and install what it needs"
        raise UsageError(f"--core {name} cannot be loaded ({error}): {fix}") from None
    require(hasattr(found, kind), f"--core {name}: {found.__file__} has no {kind}: mend that name, or your file's")
    return getattr(found, kind)


def build_core(args: Args, width: int) -> Any:
    kind = find_core(args.core)
    try:
        return kind(width, **json.loads(args.core_kwargs))
    except (TypeError, ValueError, AssertionError, ArithmeticError, RuntimeError) as error:
        call = f"--core {args.core} cannot be built with width {width} and --core-kwargs {args.core_kwargs}"
        fix = """it must take the width first, and then the entries of a JSON object such as '{"heads": 2}'"""
        raise UsageError(f"{call} ({type(error).__name__}: {error}): {fix}") from None
