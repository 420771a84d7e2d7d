"""Locks a run folder, and writes and reads its files. docs/runs.md has their format."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import filelock
import torch

from .companions import diagnose
from .errors import UsageError, require
from .lesson import Args
from .settings import FORMAT_VERSION


def claim_folder(folder: Path, args: Args) -> Any:
    """Lock the folder for this process. The system drops the lock when the process ends, however it ends."""
    try:
        taken = folder.exists() and {path.name for path in folder.iterdir()} - {".lock", "checkpoint.pt.tmp"}
        require(bool(args.resume) or not taken, f"--run-dir {folder} is not empty: choose a new folder, or --resume it")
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
        diagnose("replace_file", temporary, path) or temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def load_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / "checkpoint.pt"
    require(path.is_file(), f"{folder} holds no checkpoint.pt: name the folder of a run that was saved")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version, _, _ = int(checkpoint["format_version"]), checkpoint["script"], checkpoint["args"]
    except Exception:  # each kind of damage raises an error of its own
        raise UsageError(f"{path} is cut off, damaged or not rightnet's: restore it from a copy") from None
    require(version <= FORMAT_VERSION, f"{path} has format {version}, newer than {FORMAT_VERSION}: update rightnet")
    if version < FORMAT_VERSION:
        checkpoint = diagnose("migrate", checkpoint)
        require(bool(checkpoint), f"{path} has format {version}, which a lone copy cannot read: install rightnet")
    return checkpoint
