"""Mamba-2 on mamba-ssm's own kernels: on CUDA where there is one, else in Triton's interpreter."""

import importlib.util
import multiprocessing
import os
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import scan_cases
import torch

from rightnet import ppo_mamba

CPU = torch.device("cpu")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.long
EXACT = {"TRITON_F32_DEFAULT": "ieee", "MAMBA_DETERMINISTIC": "1"}


def prepare_process():
    """TRITON_INTERPRET must precede Triton's import, and the adapter sets variables too."""
    torch.set_num_threads(1)
    if DEVICE == CPU:
        os.environ["TRITON_INTERPRET"] = "1"
        torch.cuda.device = lambda index: nullcontext()  # mamba-ssm launches each kernel inside it
        torch.cuda.get_device_properties = lambda device: SimpleNamespace(
            multi_processor_count=108
        )  # an A100 has these


@pytest.fixture(scope="module")
def call():
    """Calls a function where the kernels run."""
    if importlib.util.find_spec("mamba_ssm") is None:
        assert not os.environ.get("MAKELEVEL") or sys.platform != "linux", (
            "the Makefile should have installed mamba-ssm"
        )
        pytest.skip("needs mamba-ssm, which `make test` installs on Linux")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_process) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def kernel():
    return importlib.import_module("rightnet.fast.kernels.scan_mamba_ssm").chunked_scan


def kernel_results(inputs):
    return scan_cases.results(kernel(), inputs, DEVICE, torch.float32)


def make_inputs(T, H, P, N, starts):
    """A row for each list of the steps at which episodes start. The state fades slowly, so that its faults show."""
    rows = len(starts)
    shapes = (rows, T, H, P), (rows, T, H), (H,), (rows, T, N), (rows, T, N), (rows, H, N, P)
    x, delta, A, B, C, h = scan_cases.noise(shapes, seed=0)
    marks = torch.tensor([[t in steps for t in range(T)] for steps in starts])
    return [x, 0.03 * delta.sigmoid(), -A.sigmoid(), B, C, h, marks]


@pytest.mark.parametrize(
    ("T", "H", "P", "N", "starts"),
    [
        pytest.param(5, 2, 4, 16, [[], [0], [2], [4], range(5)], id="width 16"),
        pytest.param(128, 2, 16, 16, [[], [0], [63], [64, 127]], id="width 64, starts at the edges of chunks"),
        pytest.param(70, 1, 60, 16, [[], [9, 10, 67]], id="width 450"),
        pytest.param(66, 1, 50, 64, [[], [0, 30]], id="width 450 with --expand 1 --d-state 64"),
        pytest.param(3, 3, 1, 1, [[], [1]], id="one channel and one state"),
        pytest.param(1, 2, 4, 3, [[], [0]], id="acting"),
    ],
)
def test_outputs_and_gradients_match_the_definition(call, T, H, P, N, starts):
    inputs = make_inputs(T, H, P, N, starts)
    expected = scan_cases.results(ppo_mamba.head_scan, inputs, CPU, torch.float64)
    for name, ours, theirs in zip(scan_cases.RESULTS, call(kernel_results, inputs), expected, strict=True):
        scan_cases.compare(name, ours, theirs)


def core_results(with_kernel):
    """Here the scan gets strided views, and no gradient comes back through the last state."""
    torch.manual_seed(0)
    core = ppo_mamba.Core(ppo_mamba.Args(mamba_version="v2", hidden_dim=16, scan="torch")).to(DEVICE)
    core.mixer.scan = kernel() if with_kernel else ppo_mamba.head_scan
    state = {name: torch.randn_like(part) for name, part in core.initial_state(2).items()}
    starts = torch.tensor([[t == first for t in range(9)] for first in (0, 5)])
    y, _ = core(torch.randn(2, 9, 16, device=DEVICE), state, starts)
    return scan_cases.with_gradients([y], list(core.parameters()))


def test_a_whole_core_trains_as_on_the_definition(call):
    for ours, theirs in zip(call(core_results, True), call(core_results, False), strict=True):
        scan_cases.compare("a result", ours, theirs)


def start_up():
    core_results(with_kernel=True)
    return [name for name in sys.modules if name.partition(".")[0] in ("mamba_ssm", "transformers")]


def test_it_leaves_no_half_imported_package(call):
    assert call(start_up) == []


@pytest.mark.parametrize("variable", EXACT)
def test_the_adapter_asks_for_exact_kernels_unless_told_otherwise(monkeypatch, variable):
    for name in ("mamba_ssm", "mamba_ssm.ops.triton.ssd_combined"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(mamba_chunk_scan_combined=None))
    for given, expected in (({}, EXACT[variable]), ({variable: "theirs"}, "theirs")):
        with mock.patch.dict(os.environ, given, clear=True):
            runpy.run_path(importlib.util.find_spec("rightnet.fast.kernels.scan_mamba_ssm").origin)
            assert os.environ[variable] == expected
