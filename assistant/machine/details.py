"""What a run records of its machine, and of its code."""

from __future__ import annotations

import importlib.metadata
import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from rightnet.assistant.origin import script_of
from rightnet.stored.core_digest import core_digest
from rightnet.stored.protocols import Json, ScriptArgs
from rightnet.stored.sources import Lineage, TaskSource, warn
from rightnet.stored.task_digest import task_digest


def add_details(config: Json, args: ScriptArgs, script: Path) -> None:
    """The packages' versions, the commit, the processor's name and the machines of earlier starts."""
    config["versions"] |= package_versions()
    config["git_commit"] = commit_in(script.parent)
    config["hardware"]["cpu"] = processor_name() or config["hardware"]["cpu"]
    module = script_of(args)
    if module and (digest := core_digest(module, args)):
        config["core_digest"] = digest
    if module and (task := task_digest(module, args)):
        config["task_source"] = msgspec.to_builtins(msgspec.structs.replace(task, since=time.time()))
    if args.resume:
        with suppress(OSError, ValueError, LookupError, TypeError):  # the clocks add up over every machine so far
            before = json.loads(Path(args.resume, "config.json").read_text())
            machine = {name: before[name] for name in ("hardware", "device", "threads", "backend")}
            machine["source"] = before.get("source")
            config["earlier_starts"] = [*before.get("earlier_starts", []), machine]


def processor_in(cpuinfo: str) -> str:
    """From Linux's /proc/cpuinfo. On ARM, only the numbers of the maker and the part tell processors apart."""
    makers, parts = (re.findall(rf"^CPU {key}\s*: (.*)", cpuinfo, re.MULTILINE) for key in ("implementer", "part"))
    if makers and parts:
        return "ARM " + " and ".join(sorted({f"{maker}/{part}" for maker, part in zip(makers, parts)}))
    return next(iter(re.findall(r"model name\s*: (.*)", cpuinfo)), "")


@cache
def processor_name() -> str:
    """Empty where Python's own name for it must do, as on Windows."""
    with suppress(OSError):
        if sys.platform != "darwin":
            return processor_in(Path("/proc/cpuinfo").read_text())
        sysctl = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(sysctl, capture_output=True, text=True).stdout.strip()
    return ""


@cache  # a process keeps the code that it began with
def package_versions() -> dict[str, str]:
    versions = {}
    for package in ("torch", "numpy", "gymnasium", "ale-py", "mujoco", "minigrid", "numba", "rightnet"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


@cache
def commit_in(folder: Path) -> str | None:
    with suppress(OSError):
        git = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(git, cwd=folder, capture_output=True, text=True).stdout.strip() or None
    return None


def record_edits(config: Json, folder: Path, has_trained: bool) -> None:
    """Add to a resumed run's config the other code that has trained it, so that it is pooled with neither side."""
    try:
        before = msgspec.json.decode((folder / "config.json").read_text("utf-8-sig"), type=Lineage)
    except (OSError, ValueError, msgspec.DecodeError):
        return
    now = msgspec.convert(config, Lineage)
    scripts, tasks = before.earlier_sources, before.earlier_task_sources
    if has_trained and before.source and now.source and before.source.edit != now.source.edit:
        scripts = [*scripts, before.source]
    if before.task_source and now.task_source and before.task_source.digest != now.task_source.digest:
        warn_of_edit(before.task_source, now.task_source, has_trained)
        tasks = [*tasks, before.task_source] if has_trained else tasks
    elif before.task_source:
        config["task_source"] = msgspec.to_builtins(before.task_source)
    cores = before.earlier_core_digests
    if has_trained and before.core_digest and now.core_digest and before.core_digest != now.core_digest:
        cores = [*cores, before.core_digest]
    earlier = {"earlier_sources": scripts, "earlier_task_sources": tasks, "earlier_core_digests": cores}
    config |= {name: msgspec.to_builtins(sources) for name, sources in earlier.items() if sources}


def warn_of_edit(before: TaskSource, now: TaskSource, has_trained: bool) -> None:
    outcome = ". The run goes on, but a report will keep it apart from the runs of either version" * has_trained
    warn(f"the task has been edited since this run last trained, in {before.changes(now)}{outcome}")
