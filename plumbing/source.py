"""Stores a script with its run, and tells an edited script from a stock one."""

from __future__ import annotations

import hashlib
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

from .consent import resume_command
from .errors import UsageError
from .files import write_atomically
from .settings import SCRIPT, SOURCE, STOCK_DIGEST


@cache
def source_digest(text: str) -> str:
    """A fingerprint of a script's code, without its comments, its blank lines and its STOCK_DIGEST."""
    lines = re.sub(r"^STOCK_DIGEST = .*|(^|  )#.*", "", text, flags=re.MULTILINE).splitlines()
    return hashlib.sha256("\n".join(filter(None, map(str.rstrip, lines))).encode()).hexdigest()[:16]


def describe_source() -> dict[str, Any]:
    return {"digest": source_digest(SOURCE), "edited": source_digest(SOURCE) != STOCK_DIGEST}


def check_source(checkpoint: dict[str, Any], folder: Path) -> bool:
    """Refuse to go on with an edited script's run in stock code. Returns whether this is an edit that is new to it."""
    ours = describe_source()
    theirs = checkpoint.get("source", {})
    differs = ours["digest"] != theirs.get("digest")
    if differs and theirs.get("edited") and not ours["edited"]:
        stored = folder / f"{Path(checkpoint['script']).name}.py"
        command = resume_command([sys.executable, "-P", str(stored)], folder, checkpoint["args"])
        raise UsageError(f"an edited script made the run in {folder}: if you trust the copy there, run {command}")
    return differs and ours["edited"]


def store_source(folder: Path) -> None:
    """A version that the run used before this one stays too, under its digest."""
    path = folder / SCRIPT.name
    if path.exists():
        before = source_digest(path.read_text("utf-8", "replace"))
        if before != source_digest(SOURCE):
            path.replace(path.with_suffix(f".{before}.py"))
    write_atomically(path, SOURCE.encode())
