"""Locks a run folder, and writes and reads its files. docs/runs.md has their format."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import filelock
import torch

from .errors import UsageError, require
from .lesson import Args
from .seam import assistant
from .settings import FORMAT_VERSION


def claim_folder(folder: Path, args: Args) -> Any:
    """Lock the folder for this process. The system drops the lock when the process ends, however it ends."""
    try:
        if folder.exists() and not args.resume:
            files = {path.name for path in folder.iterdir()} - {".lock", "checkpoint.pt.tmp"}
            require(not files, f"--run-dir {folder} is not empty: choose a new folder, or --resume it")
        folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise UsageError(f"another process is training in {folder}: stop it, or choose another folder") from None
    except OSError as error:
        raise UsageError(f"--run-dir {folder} cannot be written ({error.strerror}): choose another folder") from None


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """Whatever happens meanwhile, `path` holds either its old contents or all of the new."""
    temporary = path.with_name(path.name + ".tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        assistant().replace_file(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, data: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(data, indent=2).encode())


def load_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / "checkpoint.pt"
    require(path.is_file(), f"{folder} holds no checkpoint.pt: name the folder of a run that was saved")
    damaged = f"{path} is cut off, damaged or not rightnet's: restore it from a copy"
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = int(checkpoint["format_version"])
    except Exception:  # each kind of damage raises an error of its own
        raise UsageError(damaged) from None
    require("script" in checkpoint and "args" in checkpoint, damaged)
    require(version <= FORMAT_VERSION, f"{path} has format {version}, newer than {FORMAT_VERSION}: update rightnet")
    return checkpoint if version == FORMAT_VERSION else assistant().migrate(checkpoint)
