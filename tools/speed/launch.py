"""Starts one measurement of the speed benchmark in a process and a folder of its own, and collects its record."""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from rightnet.assistant import processes
from rightnet.stored.catalogue import load_script
from rightnet.stored.protocols import Json

from .cases import JAX_PEER, Job
from .report import Record

CHILD = "tools.speed.child"


@dataclass(frozen=True)
class Setting:
    """What all the measurements of a run have in common."""

    device: str = "cpu"
    jax_python: str | None = None
    purejaxrl: str | None = None
    leanrl: str | None = None
    pomdp_baselines: str | None = None


def resolve_args(job: Job) -> Json:
    """All the settings that the job's script would train with."""
    return asdict(load_script(job.script).parse_args(job.flags.split()))


def describe_failure(status: int, log: str) -> Record:
    lines = [line.strip("│ ") for line in log.splitlines() if any(map(str.isalnum, line))]
    causes = [line for line in lines if line.startswith("Unrecognized")] or lines[-1:]  # tyro ends on a mere hint
    cause = causes[-1] if causes and status > 0 else processes.describe_exit(status)
    return {"error": cause, "log": log[-4000:]}


def carry_out(order: Json) -> Record:
    """However this ends, the child is gone, with any workers that it started."""
    python = order["jax_python"] if order["peer"] == JAX_PEER else sys.executable
    with tempfile.TemporaryDirectory(prefix="rightnet-speed-") as name:
        folder = Path(name)
        shutil.copy(Path(__file__).with_name("tasks.py"), folder / "speed_tasks.py")
        (folder / "order.json").write_text(json.dumps(order | {"launched": time.monotonic()}))
        load_script("ppo")  # which sets this variable. A peer keeps OpenMP's default.
        variables = {name: x for name, x in os.environ.items() if name != "GOMP_SPINCOUNT" or not order["peer"]}
        child = processes.Child(CHILD, [], folder / "log", python, cwd=folder, env=variables)
        try:
            status = child.process.wait()
        finally:
            child.kill()
        if status or not (folder / "result.json").exists():
            return describe_failure(status, (folder / "log").read_text("utf-8", "replace"))
        return json.loads((folder / "result.json").read_text())


def measure(job: Job, setting: Setting, threads: int | None = None) -> Record:
    """A try in which Numba compiled anything only fills its cache, since some kernels are first used after warm-up."""
    order = asdict(job) | asdict(setting) | {"threads": threads, "args": resolve_args(job) if job.peer else None}
    result = carry_out(order)
    return order | (carry_out(order) if result.get("compilations") else result)
