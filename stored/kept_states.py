"""Keeps a copy of a run's state inside its folder, and puts such a copy back. A crash at any moment loses nothing."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from pathlib import Path

from .best import BEST
from .files import replace_when_free

RECORDS = ("metrics.jsonl", "config.json", "summary.json")
# Their files may be large, and are never changed once written, so a copy shares them through hard links.
SHARED = ("replay/*.zlib", "videos/step-*.mp4")


def kept_states(folder: Path) -> dict[int, Path]:
    """The states from before each extension, by step, the latest first."""
    paths = [path for path in folder.glob("before-*") if re.fullmatch(r"before-[0-9]+", path.name)]
    return dict(sorted(((int(path.name.removeprefix("before-")), path) for path in paths), reverse=True))


def state_files(folder: Path, script: str) -> set[Path]:
    """Relative to the folder. TensorBoard's file is left out, as it can be made again, and so is all of the user's."""
    patterns = ("checkpoint.pt", BEST, *RECORDS, f"{script}.py", f"{script}.*.py", *SHARED)
    return {path.relative_to(folder) for pattern in patterns for path in folder.glob(pattern)}


def keep(folder: Path, name: str, script: str) -> Path:
    """Copy the state to a new folder of this name, which appears only once it is whole."""
    for left_over in folder.glob("before-*.tmp"):
        shutil.rmtree(left_over)
    unfinished = folder / f"{name}.tmp"
    try:
        for file in state_files(folder, script):
            copy_file(file, folder, unfinished)
        return unfinished.rename(folder / name)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def set_aside(folder: Path, reached: int, step: int, script: str) -> Path:
    """Keep the state that has reached one step, before a return to another. The states between go with it."""
    names = (f"before-undo-{reached}" + f"-{count}" * (count > 1) for count in itertools.count(1))
    aside = keep(folder, next(name for name in names if not (folder / name).exists()), script)
    for later, path in kept_states(folder).items():
        if later > step:
            path.rename(aside / path.name)
    return aside


def put_back(kept: Path, folder: Path, script: str) -> None:
    """Up to the checkpoint's turn the folder resumes as it was, and from then on as the kept state.

    That is so because the later metrics begin with the earlier ones. The summary is left to `put_back_summary`.
    """
    wanted = state_files(kept, script) - {Path("summary.json")}
    (folder / "summary.json").unlink(missing_ok=True)
    for file in sorted(wanted, key=lambda file: (not is_shared(file), file.name != "checkpoint.pt")):
        copy_file(file, kept, folder)
    for file in state_files(folder, script) - wanted:
        (folder / file).unlink()


def put_back_summary(kept: Path, folder: Path) -> None:
    """This comes last, as it marks the run as finished."""
    copy_file(Path("summary.json"), kept, folder)


def is_shared(file: Path) -> bool:
    return any(map(file.match, SHARED))


def copy_file(file: Path, source: Path, target: Path) -> None:
    """Atomically, from one folder to the other."""
    temporary = target / f"{file}.tmp"
    temporary.parent.mkdir(parents=True, exist_ok=True)
    temporary.unlink(missing_ok=True)
    try:
        if not (is_shared(file) and link(source / file, temporary)):
            shutil.copyfile(source / file, temporary)
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
        replace_when_free(temporary, target / file)
    finally:
        temporary.unlink(missing_ok=True)


def link(source: Path, target: Path) -> bool:
    try:
        os.link(source, target)
    except OSError:  # not every file system has hard links
        return False
    return True
