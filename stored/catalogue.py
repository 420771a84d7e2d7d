"""Finds and imports the training scripts: rightnet's, and a user's edited copies."""

import importlib
import re
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import cast

from .architectures import is_script
from .protocols import Script
from .usage import UsageError

ROOT = Path(__file__).resolve().parent.parent


def find_scripts() -> dict[str, Path]:
    """The root's files that have a `main`, by name. None is imported, as that takes seconds."""
    paths = sorted(ROOT.glob("[!._]*.py"))
    return {path.stem: path for path in paths if re.search(rb"^def main\(", path.read_bytes(), re.MULTILINE)}


@cache
def load_script(name: str) -> Script:
    """One of ours by its name, or the user's by a path that ends in .py."""
    if not is_script(name):
        return cast(Script, importlib.import_module(f"rightnet.{find_scripts()[name].stem}"))
    sys.path.append(str(Path(name).resolve().parent))  # what lies beside it is found, as when it runs by itself
    try:
        return import_users_script(Path(name), "--archs")
    except UsageError:
        raise
    except Exception as error:  # a user's code raises all kinds
        raise UsageError(f"--archs {name} cannot be loaded ({error!r}): run it by itself, and mend it") from None


def import_users_script(path: Path, option: str = "--script") -> Script:
    """Run this very file. An import would prefer a __pycache__ beside it, which nobody has read."""
    if not path.is_file() or path.suffix != ".py":
        raise UsageError(f"{option} {path} is no Python file: give the path of the script")
    module = ModuleType(f"rightnet_copy_{path.stem}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module  # dataclasses look their module up
    exec(compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    if missing := [name for name in ("Agent", "Envs", "UsageError", "load_checkpoint") if name not in vars(module)]:
        raise UsageError(f"{option} {path} has no {missing[0]}: give a copy of one of rightnet's training scripts")
    return cast(Script, module)
