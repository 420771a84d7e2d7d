"""A run folder may be a stranger's. So a setting of it that would run other code must be repeated by the user."""

from __future__ import annotations

import shlex
import sys
from itertools import chain
from pathlib import Path
from typing import Any

from .errors import require


def module_named(settings: dict[str, Any], name: str) -> str:
    return str(settings.get(name) or "").removeprefix("rightnet.envs:").rpartition(":")[0]


def flags_to_repeat(settings: dict[str, Any]) -> dict[str, list[str]]:
    """Of a run's settings, those that import a module or take results from a cluster, as flags."""
    names = [name for name in ("gym_id", "core", "encoder") if module_named(settings, name)]
    if settings.get("ray_address") not in (None, "auto"):
        names.append("ray_address")
    return {name: [f"--{name.replace('_', '-')}", str(settings[name])] for name in names}


def resume_command(program: list[str], folder: Path, settings: dict[str, Any]) -> str:
    return shlex.join([*program, "--resume", str(folder), *chain(*flags_to_repeat(settings).values())])


def check_consent(folder: Path, settings: dict[str, Any], given: dict[str, Any]) -> None:
    """`given` are the settings that the command line alone would make."""
    lacking = []
    for name, flag in flags_to_repeat(settings).items():
        module = "" if name == "ray_address" else module_named(settings, name)
        if module in sys.modules:  # the program has imported it itself
            continue
        if given[name] != settings[name]:
            lacking += flag
        is_inside = bool(module) and Path.cwd().is_relative_to(folder.resolve())
        require(not is_inside, f"importing {module!r} from inside the run folder could run its files: work in another")
    flags = "".join(filter(str.isprintable, shlex.join(lacking)))
    require(not lacking, f"the run in {folder} names code that resuming would run: if you trust it, add {flags}")
