"""Finds and imports rightnet's training scripts."""

import importlib
import re
from functools import cache
from pathlib import Path
from typing import cast

from .protocols import Script

ROOT = Path(__file__).resolve().parent.parent


def find_scripts() -> dict[str, Path]:
    """The root's files that have a `main`, by name. None is imported, as that takes seconds."""
    paths = sorted(ROOT.glob("[!._]*.py"))
    return {path.stem: path for path in paths if re.search(rb"^def main\(", path.read_bytes(), re.MULTILINE)}


@cache
def load_script(name: str) -> Script:
    return cast(Script, importlib.import_module(f"rightnet.{find_scripts()[name].stem}"))
