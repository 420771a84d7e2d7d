"""Replaces files without losing the old ones to a failure, though another program may be reading them."""

from __future__ import annotations

import errno
import os
import sys
import time
from contextlib import ExitStack, suppress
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


def write_together(files: dict[Path, bytes]) -> None:
    """No file is replaced until all are written, so a full disk leaves the old ones as they were."""
    drafts = {path: path.with_name(f".{os.getpid()}-{number}.tmp") for number, path in enumerate(files)}
    with ExitStack() as tidying:
        for path, draft in drafts.items():
            if path.is_dir():
                raise IsADirectoryError(errno.EISDIR, f"{path.name} is a folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            tidying.callback(draft.unlink, missing_ok=True)
            draft.write_bytes(files[path])
        for path, draft in drafts.items():
            replace_when_free(draft, path)
