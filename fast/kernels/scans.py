"""Chooses the kernel behind `--scan`, and checks it against the script's own scan before anything trains on it."""

import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rightnet.fast.lessons import is_stock_kernel

from .checks import compare, example_starts, noise, with_gradients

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
SLOWER = "this run uses the slower --scan torch"
RESULTS = ["y", "the last state", *(f"the gradient of {name}" for name in ("x", "delta", "A", "B", "C", "the state"))]


def pick_or_refuse(refusal: type[Exception], *request: Any) -> tuple[Scan, Scan, str]:
    """`pick_for_mixer`, with its errors raised as the script's own."""
    try:
        return pick_for_mixer(*request)
    except ValueError as error:
        raise refusal(str(error)) from None


def pick_for_mixer(name: str, version: str, device: torch.device, conv: Scan, scan: Scan) -> tuple[Scan, Scan, str]:
    """The convolution and the scan to use in place of the script's own, and the name of the scan's backend."""
    scan, backend = pick(name, version, device, scan)
    if device.type == "cpu" and name != "torch":
        with suppress(ImportError):
            conv = importlib.import_module(".conv_numba", __package__).pick(conv)
    return conv, scan, backend


def pick(name: str, version: str, device: torch.device, plain: Scan) -> tuple[Scan, str]:
    """The scan to use and its backend's name. `plain` is the script's own scan for this version of Mamba."""
    if name == "torch":
        return plain, "torch"
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"--scan {name} is unknown: choose from auto, torch, {', '.join(BACKENDS)}")
    suited = [
        key for key, backend in BACKENDS.items() if version in backend.functions and backend.device == device.type
    ]
    if name == "auto" and not is_stock_kernel(plain):  # whoever edits the scan runs their own
        return plain, "torch"
    if name == "auto" and not suited:
        say_once(f"note: Mamba has no fast scan on {device.type}, so {SLOWER}: --device cpu or cuda has one")
        return plain, "torch"
    chosen = suited[0] if name == "auto" else name
    backend = BACKENDS[chosen]
    if chosen not in suited:
        raise ValueError(
            f"--scan {name} needs --mamba-version {' or '.join(backend.functions)} and --device {backend.device}, "
            f"but this run has {version} and {device}: change those, or use --scan auto"
        )
    try:
        scan = getattr(importlib.import_module(f".scan_{backend.package}", __package__), backend.functions[version])
        check(scan, plain, version, device)
    except Exception as error:  # compilers and drivers raise all kinds
        missing = isinstance(error, ModuleNotFoundError) and (error.name or "").split(".")[0] == backend.package
        cause = "is not installed" if missing else f"failed its start-up check ({type(error).__name__}: {error})"
        fix = f"{'run' if missing else 'reinstall it with'} `{backend.install}`"
        if name != "auto":
            raise ValueError(f"--scan {name} {cause}: {fix}, or use --scan torch") from error
        say_once(f"{'note' if missing else 'warning'}: --scan {chosen} {cause}, so {SLOWER}: {fix}")
        return plain, "torch"
    return scan, chosen


@cache
def say_once(message: str) -> None:
    """Each layer picks its own scan."""
    print(message, file=sys.stderr)


@torch.inference_mode(False)  # gradients are on here, whatever the caller's mode
def check(scan: Scan, plain: Scan, version: str, device: torch.device) -> None:
    """Raise unless `scan` agrees with `plain` in float64, over a rollout and over one step. This also compiles it."""
    for length in (70, 1):  # longer than any backend's chunk, and a multiple of none
        inputs = example(version, length)
        expected = results(plain, inputs, torch.device("cpu"), torch.float64)
        for name, ours, theirs in zip(RESULTS, results(scan, inputs, device, torch.float32), expected):
            compare(name, ours, theirs)


def example(version: str, T: int) -> list[Tensor]:
    """Three sequences with a slowly fading state."""
    batch, N, E, H, P = 3, 20, 40, 2, 24
    v1 = (batch, T, E), (batch, T, E), (N, E), (batch, T, N), (batch, T, N), (batch, N, E)
    v2 = (batch, T, H, P), (batch, T, H), (H,), (batch, T, N), (batch, T, N), (batch, H, N, P)
    x, delta, A, B, C, h = noise(v1 if version == "v1" else v2, seed=0)
    return [x, 0.05 * delta.sigmoid(), -A.exp(), B, C, h, example_starts(T)]


def results(scan: Scan, inputs: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Both outputs, and the six gradients of a random weighting of them, on the CPU."""
    *floats, starts = inputs
    leaves = [tensor.detach().to(device, dtype).requires_grad_() for tensor in floats]
    return with_gradients(scan(*leaves, starts.to(device)), leaves)
