"""A node's side of a sweep on Ray: train one run in a scratch folder, and hand its files over as they change."""

from __future__ import annotations

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rightnet.assistant.processes import Child
from rightnet.stored.catalogue import find_scripts

from .jobs import latest_step

Files = dict[str, bytes]  # by path within the run folder
RUN_FOLDER = "{run folder}"  # stands for it in a command line


class Snapshot(NamedTuple):
    """A run folder that can be resumed or reported: the names of all its files, and those that have changed."""

    names: list[str]
    changed: Files


class Update(NamedTuple):
    status: int | None  # the exit status, once the run has ended
    step: int
    output: bytes  # since the last update
    snapshot: Snapshot | None


def list_files(folder: Path) -> dict[str, tuple[int, int]]:
    """Each file that belongs to the run, with its time and size."""
    paths = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    stats = {path: path.stat() for path in paths if path.name != ".lock" and path.suffix != ".tmp"}
    return {path.relative_to(folder).as_posix(): (stat.st_mtime_ns, stat.st_size) for path, stat in stats.items()}


class Host:
    def __init__(self, script: str, words: list[str], name: str, files: Files, variables: dict[str, str]) -> None:
        self.scratch = tempfile.TemporaryDirectory(prefix="rightnet-")
        self.folder = Path(self.scratch.name, name)
        log = Path(self.scratch.name, "log")
        for file, contents in files.items():
            (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / file).write_bytes(contents)
        self.sent = list_files(self.folder)
        words = [str(self.folder) if word == RUN_FOLDER else word for word in words]
        self.child = Child(find_scripts()[script], words, log, env=os.environ | variables)
        self.output = log.open("rb")

    def poll(self) -> Update:
        status = self.child.poll(patience=1)
        snapshot = None
        with suppress(FileNotFoundError):  # the run replaced a file meanwhile, so leave it to the next call
            snapshot = self.take_snapshot(ended=status is not None)
        update = Update(status, latest_step(self.folder), self.output.read(), snapshot)
        if status is not None:
            self.output.close()
            self.scratch.cleanup()
        return update

    def take_snapshot(self, ended: bool) -> Snapshot | None:
        """At each new checkpoint, and at the end. The checkpoint is read first: no other file may be older."""
        checkpoint = self.folder / "checkpoint.pt"
        if not ended and list_files(self.folder).get(checkpoint.name) == self.sent.get(checkpoint.name):
            return None
        changed = {checkpoint.name: checkpoint.read_bytes()} if checkpoint.exists() else {}
        listed = list_files(self.folder)
        if not ended and ("config.json" not in listed or checkpoint.read_bytes() != changed[checkpoint.name]):
            return None
        for name in listed.keys() - changed.keys():
            if listed[name] != self.sent.get(name):
                changed[name] = (self.folder / name).read_bytes()
        self.sent = listed
        return Snapshot(list(listed), changed)

    def stop(self) -> None:
        self.child.stop()
