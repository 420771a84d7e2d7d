"""How much memory this process may use."""

from __future__ import annotations

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


class Limit(NamedTuple):
    size: float  # in bytes
    holder: str  # the words that come before the size in a message
    is_total: bool = True  # if not, what the process has taken so far is subtracted already

    def __str__(self) -> str:
        return f"{self.holder} {gigabytes(self.size)}"


def host_limits() -> list[Limit]:
    """Other processes are not counted, as they may end at any moment."""
    swap = read_size(PROC / "meminfo", "SwapTotal")
    limits = [Limit(math.inf, "there is no limit but"), Limit(container_limit(swap), "this container may use")]
    with suppress(AttributeError, ValueError):  # Windows has no sysconf, but refuses too large an array by itself
        limits.append(Limit(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") + swap, "this machine has"))
    with suppress(ImportError):
        import resource

        for kind, taken, flag in ((resource.RLIMIT_AS, "VmSize", "-v"), (resource.RLIMIT_DATA, "VmData", "-d")):
            if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                left = max(0, size - read_size(PROC / "self/status", taken))
                limits.append(Limit(left, f"`ulimit {flag}` leaves this process", is_total=False))
    return limits


def gpu_limit(device: torch.device) -> Limit:
    return Limit(torch.cuda.get_device_properties(device).total_memory, "the GPU has")


def container_limit(swap: int) -> float:
    """The least limit of the process's control group and of those above it, with the swap that they allow."""
    memory, swappable, both = [math.inf], [float(swap)], [math.inf]
    for folder in control_groups():
        memory += [read_number(folder / "memory.max"), read_number(folder / "memory.limit_in_bytes")]
        swappable.append(read_number(folder / "memory.swap.max"))
        both.append(read_number(folder / "memory.memsw.limit_in_bytes"))
    return min(min(memory) + min(swappable), *both)


def control_groups() -> list[Path]:
    """Their folders, of version 2 and of version 1. Inside a container the root is the container's own."""
    folders = [CGROUPS, CGROUPS / "memory"]
    with suppress(OSError):
        for version_1, name in re.findall(r"^\d+:(memory)?:/(.*)$", (PROC / "self/cgroup").read_text(), re.MULTILINE):
            folders += [CGROUPS / version_1 / group for group in (Path(name), *Path(name).parents)]
    return folders


def read_number(path: Path) -> float:
    with suppress(OSError, ValueError):
        return int(path.read_text())
    return math.inf


def read_size(path: Path, name: str) -> int:
    """An entry of one of Linux's tables, in bytes. It is 0 on other systems."""
    with suppress(OSError, IndexError):
        return 1024 * int(re.findall(rf"^{name}:\s*(\d+) kB", path.read_text(), re.MULTILINE)[0])
    return 0


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
