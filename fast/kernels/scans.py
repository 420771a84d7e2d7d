"""Chooses the kernel behind `--scan`."""

import importlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rightnet.fast import ledger

Scan = Callable[..., tuple[Tensor, Tensor]]


class Backend(NamedTuple):
    device: str
    package: str  # what it imports; its module here is scan_<package>
    functions: dict[str, str]  # for each version of Mamba that it serves
    install: str


BACKENDS = {
    "numba": Backend("cpu", "numba", {"v1": "selective_scan", "v2": "head_scan"}, "pip install numba"),
    "triton": Backend("cuda", "triton", {"v1": "selective_scan"}, "pip install triton"),
    "mamba-ssm": Backend("cuda", "mamba_ssm", {"v2": "chunked_scan"}, "pip install --no-build-isolation mamba-ssm"),
}


def pick(name: str, version: str, device: torch.device) -> tuple[Scan | None, str]:
    """The kernel for this version of Mamba, or None for the script's own scan; and its backend's name."""
    if name == "torch":
        return None, "torch"
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"--scan {name} is unknown: choose from auto, torch, {', '.join(BACKENDS)}")
    suited = [key for key, each in BACKENDS.items() if version in each.functions and each.device == device.type]
    if name == "auto" and not suited:
        ledger.decline("a kernel for the scan", f"there is none on {device.type}, but --device cpu or cuda has one")
        return None, "torch"
    chosen = suited[0] if name == "auto" else name
    backend = BACKENDS[chosen]
    if chosen not in suited:
        raise ValueError(
            f"--scan {name} needs --mamba-version {' or '.join(backend.functions)} and --device {backend.device}, "
            f"but this run has {version} and {device}: change those, or use --scan auto"
        )
    try:
        module = importlib.import_module(f".scan_{backend.package}", __package__)
    except Exception as error:  # compilers and drivers raise all kinds
        cause = f"--scan {chosen} {why_not_loaded(backend, error)}"
        if name != "auto":
            raise ValueError(f"{cause}, or use --scan torch") from error
        ledger.decline("a kernel for the scan", cause)
        return None, "torch"
    return getattr(module, backend.functions[version]), chosen


def why_not_loaded(backend: Backend, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and str(error.name).split(".")[0] == backend.package:
        return f"is not installed: run `{backend.install}`"
    return f"cannot be loaded ({ledger.describe(error)}): reinstall it with `{backend.install}`"
