"""What a run records of its machine, and what it needs of it."""

from __future__ import annotations

import errno
import importlib.metadata
import json
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from ..protocols import Json, Refusal, ScriptArgs
from ..sweep_cores import core_digest


def add_details(refusal: Refusal, config: Json, args: ScriptArgs, script: Path) -> Json:
    """config.json, with the packages' versions, the commit, the processor's name and the machines of earlier starts."""
    for package in ("torch", "numpy", "gymnasium", "ale-py", "mujoco", "minigrid", "numba", "rightnet"):
        with suppress(importlib.metadata.PackageNotFoundError):
            config["versions"][package] = importlib.metadata.version(package)
    with suppress(OSError):
        git = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        described = subprocess.run(git, cwd=script.parent, capture_output=True, text=True)
        config["git_commit"] = described.stdout.strip() or None
    with suppress(OSError, IndexError):
        config["hardware"]["cpu"] = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    if digest := core_digest(args):
        config["core_digest"] = digest
    if args.resume:
        with suppress(OSError, ValueError, LookupError, TypeError):  # the clocks add up over every machine so far
            before = json.loads(Path(args.resume, "config.json").read_text())
            machine = {name: before[name] for name in ("hardware", "device", "threads", "backend")}
            config["earlier_starts"] = [*before.get("earlier_starts", []), machine]
    return config


def check_wandb(refusal: Refusal, project: str) -> None:
    if re.search(r"[/\\#?%:]", project):
        raise refusal(f"--wandb-project-name {project} must hold none of /\\#?%:")
    try:
        import wandb
    except ImportError:
        raise refusal("--track needs Weights & Biases: pip install wandb") from None
    with suppress(wandb.Error):
        if wandb.setup().settings.mode in ("offline", "disabled") or wandb.login():
            return
    raise refusal("--track needs a W&B account: run `wandb login`, or set WANDB_MODE=offline")


def explain_full_disk(refusal: Refusal, error: OSError) -> None:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        sys.exit(f"error: cannot write ({error.strerror}): make room on the disk. The last checkpoint is unharmed.")


def own_peak_memory(refusal: Refusal) -> dict[str, float]:
    """The most memory that this process has held. Unlike getrusage, Linux's own count begins afresh with a program."""
    with suppress(OSError, IndexError):
        kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        return {"metrics/peak_rss_GB": int(kilobytes) * 1024e-9}
    return {}
