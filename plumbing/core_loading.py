"""Builds the core that --core names."""

from __future__ import annotations

import importlib
import json
from typing import Any

from rightnet.ppo_core import Args, own_cores

from .errors import UsageError, require
from .registry import users_class
from .seam import Alone, assistant

SCRIPTS = ("ppo_core", "sac_core")

NAMED_CORES = {"mingru": "MinGRU", "lru": "LRU", "deltanet": "GatedDeltaNet", "mamba3": "Mamba3"}  # in cores/NAME.py
SCRIPT_CORES = ("lstm", "gru", "trxl", "gtrxl", "mamba", "mamba2")  # in the other PPO scripts


def find_core(args: Any) -> Any:
    name = args.core
    if name in own_cores(args):
        return own_cores(args)[name]
    if name in NAMED_CORES:
        fix = f"run from a checkout, or copy cores/{name}.py here and give --core {name}:{NAMED_CORES[name]}"
        require(type(assistant()) is not Alone, f"--core {name} needs rightnet's cores/: {fix}")
        return getattr(importlib.import_module(f"rightnet.cores.{name}"), NAMED_CORES[name])
    if name in SCRIPT_CORES:
        return assistant().script_core(args)
    known = ", ".join(dict.fromkeys([*own_cores(args), *SCRIPT_CORES, *NAMED_CORES]))
    return users_class("--core", name, f"give my_module:MyCore, without a folder or .py, or one of {known}")


def build_core(args: Args, width: int) -> Any:
    kind = find_core(args)
    try:
        return kind(width, **json.loads(args.core_kwargs))
    except (TypeError, ValueError, AssertionError, ArithmeticError, RuntimeError) as error:
        call = f"--core {args.core} cannot be built with width {width} and --core-kwargs {args.core_kwargs}"
        fix = """it must take the width first, and then the entries of a JSON object such as '{"heads": 2}'"""
        raise UsageError(f"{call} ({type(error).__name__}: {error}): {fix}") from None
