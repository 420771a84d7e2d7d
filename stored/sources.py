"""Whether a script is the one that made a run, and what to tell the user if it is not.

A run folder holds a copy of its script. Nothing here runs that copy: the messages only say how to name it.
"""

from __future__ import annotations

import hashlib
import os
import shlex
import sys
from pathlib import Path

import msgspec

from .architectures import is_users_core
from .catalogue import load_script
from .protocols import CoreArgs, Script, ScriptArgs, SelfDescribing, StateDict, file_of
from .usage import UsageError


class Source(msgspec.Struct, frozen=True):
    """What a run records of its script's code."""

    digest: str
    edited: bool

    @property
    def edit(self) -> str | None:
        """Equal for runs that may be pooled. Stock scripts all have None, since an upgrade is no edit."""
        return self.digest if self.edited else None


class TaskSource(msgspec.Struct, frozen=True):
    """What a run records of the user's own code in its task."""

    digest: str
    files: dict[str, str] = {}  # the digest of each
    since: float = 0.0  # when the run began to use this code, in seconds since 1970

    def changes(self, other: TaskSource) -> str:
        """The files in which the two differ."""
        names = sorted(name for name in self.files | other.files if self.files.get(name) != other.files.get(name))
        return ", ".join(names) or "its source"


class Lineage(msgspec.Struct, kw_only=True):
    """The part of config.json that says which code trained a run. Only a resume across an edit fills the lists."""

    source: Source | None = None
    task_source: TaskSource | None = None
    earlier_sources: list[Source] = []
    earlier_task_sources: list[TaskSource] = []
    core_digest: str | None = None
    earlier_core_digests: list[str] = []

    @property
    def core_code(self) -> str:
        """Equal for runs whose cores, and whose scripts' own modules, let them be pooled."""
        return " then ".join(digest[:8] for digest in [*self.earlier_core_digests, self.core_digest] if digest)

    @property
    def task_sources(self) -> tuple[TaskSource, ...]:
        return (*self.earlier_task_sources, self.task_source) if self.task_source else (*self.earlier_task_sources,)

    @property
    def edit(self) -> str | None:
        """Equal for runs whose scripts let them be pooled."""
        if self.source and self.earlier_sources:
            edits = [source.edit for source in (*self.earlier_sources, self.source)]
            return hashlib.sha256(repr(edits).encode()).hexdigest()[:16]
        return self.source.edit if self.source else None


def recorded_lineage(config: StateDict, path: Path) -> Lineage:
    """From the contents of the config.json at `path`."""
    try:
        return msgspec.convert(config, Lineage)
    except msgspec.ValidationError:
        raise UsageError(f"{path} has a damaged record of its code: restore it from a copy") from None


def digest_of(path: Path) -> str:
    return load_script("ppo").source_digest(path.read_text("utf-8-sig", "replace"))


def users_module(args: ScriptArgs) -> str:
    """The module of the user's own core, or "" if the run has none."""
    return args.core.partition(":")[0] if isinstance(args, CoreArgs) and is_users_core(args.core) else ""


def users_classes(args: ScriptArgs) -> list[str]:
    """The user's own core and encoder, as far as the run has them, each as module:Class."""
    names = [vars(args).get("core") or "", vars(args).get("encoder") or ""]
    return [name for name in names if is_users_core(name)]


def users_modules(args: ScriptArgs) -> list[str]:
    return [name.partition(":")[0] for name in users_classes(args)]


def source_of(script: Script) -> Source:
    """A script that cannot tell is a user's own."""
    if isinstance(script, SelfDescribing):
        return msgspec.convert(script.describe_source(), Source)
    return Source(digest_of(file_of(script)), edited=True)


def recorded_source(record: StateDict, path: Path) -> Source | None:
    """From the contents of a checkpoint.pt or a config.json, which lies at `path`."""
    try:
        return msgspec.convert(record.get("source"), Source | None)
    except msgspec.ValidationError:
        raise UsageError(f"{path} has a damaged record of its script: restore it from a copy") from None


def stored_script(folder: Path, name: str) -> Path | None:
    """The run's copy of its script, if it is there. A stranger may have chosen the name to lead elsewhere."""
    path = folder / f"{name}.py"
    if not (name.isprintable() and path.name == f"{name}.py" and os.path.isfile(path)):
        return None
    return path.absolute() if str(path).startswith("-") else path  # or it would pass for a flag


def how_to_name(path: Path) -> str:
    return f"--script {shlex.quote(str(path))} (in Python, script={str(path)!r})"


def how_to_use_stored(folder: Path, name: str) -> str:
    if stored := stored_script(folder, name):
        return f"if you trust the copy in the run folder, use {how_to_name(stored)}"
    return "the run folder holds no copy of its script, so name yours with --script PATH (in Python, script=PATH)"


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def check_default_script(script: Script, folder: Path, checkpoint: StateDict) -> None:
    """An edited run is played by no other code, unless the user asks for that. A stock run may be, with a warning."""
    made_by, name = recorded_source(checkpoint, folder / "checkpoint.pt"), file_of(script).stem
    if made_by is None or made_by.digest == source_of(script).digest:
        return
    fix = how_to_use_stored(folder, name)
    if made_by.edited:
        raise UsageError(
            f"the run was made by an edited {name}.py, and {file_of(script)} has other code, which could play another "
            f"policy with the same weights: {fix}"
        )
    if source_of(script).edited:
        warn(f"the run was made by the stock {name}.py, but is played by {file_of(script)}, which is edited: {fix}")


def check_named_script(path: Path, folder: Path, checkpoint: StateDict) -> None:
    """The user's choice holds, with a warning if it is not the edit that made the run."""
    made_by, name = recorded_source(checkpoint, folder / "checkpoint.pt"), str(checkpoint["script"])
    if made_by is None or not made_by.edited or made_by.digest == digest_of(path):
        return
    stored = stored_script(folder, name)
    if stored and stored.samefile(path):
        warn(f"{path} has been changed since it made the run, so it may play another policy")
    else:
        warn(f"the run was made by an edited script, and {path} has other code: {how_to_use_stored(folder, name)}")
