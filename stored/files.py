"""Replaces a file that another program may be reading."""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from pathlib import Path

from .protocols import Refusal

PATIENCE, PAUSE = 30.0, 0.05  # seconds


def replace_when_free(new: Path, path: Path) -> Path:
    """Windows refuses for as long as `evaluate`, a sweep or a virus scanner has either file open."""
    deadline = time.monotonic() + PATIENCE
    while sys.platform == "win32" and time.monotonic() < deadline:
        with suppress(PermissionError):
            return new.replace(path)
        time.sleep(PAUSE)
    return new.replace(path)


def replace_file(refusal: Refusal, new: Path, path: Path) -> Path:
    try:
        return replace_when_free(new, path)
    except PermissionError:
        if sys.platform != "win32":
            raise
        raise refusal(f"{path} cannot be replaced: close the program that has it open. It is unharmed") from None
