"""Choosing and checking a scan backend, and the adapter to mamba-ssm.

mamba-ssm builds only with CUDA, so the adapter is tested against a STAND-IN: a slow loop that follows the documented
shapes of `mamba_chunk_scan_combined`. Only the last test, which needs a GPU, runs the real kernels.
"""

import importlib.util
import os
import random
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import ppo_mamba
from fast import scan_numba, scans

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
PLAIN = {"v1": ppo_mamba.selective_scan, "v2": ppo_mamba.chunked_scan}


@pytest.fixture(autouse=True)
def restore_environment():
    with mock.patch.dict(os.environ):
        yield


def pick(name, version="v1", device=CPU):
    return scans.pick(name, version, device, PLAIN[version])


def uninstall(monkeypatch, package):
    monkeypatch.delitem(sys.modules, f"fast.scan_{package}", raising=False)
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize("name", ["auto", "numba"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_numba_serves_mamba_on_the_cpu(name, mode):
    with mode():
        assert pick(name) == (scan_numba.selective_scan, "numba")
        assert pick(name, "v2") == (scan_numba.head_scan, "numba")


@pytest.mark.parametrize(
    ("name", "version", "device"),
    [("torch", "v1", "cpu"), ("torch", "v2", "cuda"), ("auto", "v1", "mps")],
)
def test_the_plain_scan_serves_the_rest(name, version, device):
    assert pick(name, version, torch.device(device)) == (PLAIN[version], "torch")


@pytest.mark.parametrize(
    ("version", "name", "module", "function"),
    [("v1", "triton", "scan_triton", "selective_scan"), ("v2", "mamba-ssm", "scan_mamba_ssm", "chunked_scan")],
)
def test_auto_checks_and_takes_a_gpu_kernel_on_cuda(monkeypatch, version, name, module, function):
    kernel, check, device = object(), mock.Mock(), torch.device("cuda:1")
    monkeypatch.setitem(sys.modules, f"fast.{module}", SimpleNamespace(**{function: kernel}))
    monkeypatch.setattr(scans, "check", check)
    assert pick("auto", version, device) == (kernel, name)
    check.assert_called_once_with(kernel, PLAIN[version], version, device)


def test_the_check_leaves_the_global_generators_alone():
    def draw(action):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        action()
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draw(lambda: pick("numba")) == draw(lambda: None)


@pytest.mark.parametrize(
    ("name", "version", "device", "message"),
    [
        ("cuda", "v1", CPU, "is unknown: choose from auto, torch, numba, triton, mamba-ssm"),
        ("triton", "v2", CUDA, "needs --mamba-version v1 .* has v2"),
        ("numba", "v1", CUDA, "needs .* --device cpu"),
        ("triton", "v1", CPU, "needs .* --device cuda"),
        ("mamba-ssm", "v1", CUDA, "needs --mamba-version v2"),
    ],
)
def test_an_unsuited_backend_is_refused(name, version, device, message):
    with pytest.raises(ValueError, match=f"--scan {name} {message}"):
        pick(name, version, device)


@pytest.mark.parametrize("name", scans.BACKENDS)
def test_a_missing_backend_is_an_error_only_when_named(monkeypatch, capsys, name):
    device, package, (version, *_), _ = scans.BACKENDS[name]
    uninstall(monkeypatch, package)
    with pytest.raises(ValueError, match=f"--scan {name} is not installed: run `pip install .*{name}`"):
        pick(name, version, torch.device(device))
    assert pick("auto", version, torch.device(device)) == (PLAIN[version], "torch")
    assert not capsys.readouterr().err


def spoil_input(index, change):
    return lambda *inputs: PLAIN["v1"](*inputs[:index], change(inputs[index]), *inputs[index + 1 :])


def spoil_outputs(change):
    return lambda *inputs: change(*PLAIN["v1"](*inputs))


def crash(*inputs):
    raise RuntimeError("no kernel image")


FAULTS = {
    "ignores the state": (spoil_input(5, lambda h: 0 * h), "y differs"),
    "ignores resets": (spoil_input(6, torch.zeros_like), "y differs"),
    "ignores a first reset": (spoil_input(6, lambda s: s & (torch.arange(s.shape[1]) > 0)), "y differs"),
    "rounds like TF32": (spoil_input(0, lambda x: x.half().float()), "y differs"),
    "gives NaN": (spoil_outputs(lambda y, h: (y * torch.nan, h)), "y differs"),
    "is wrong when acting": (spoil_outputs(lambda y, h: (y + (y.shape[1] == 1), h)), "y differs"),
    "transposes the state": (spoil_outputs(lambda y, h: (y, h.mT)), "the last state has shape"),
    "crashes": (crash, "RuntimeError: no kernel image"),
} | {
    f"doubles {name}": (spoil_input(index, lambda tensor: 2 * tensor - tensor.detach()), f"{name} differs")
    for index, name in enumerate(scans.RESULTS[2:])
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_never_trains(monkeypatch, capsys, fault):
    kernel, cause = FAULTS[fault]
    monkeypatch.setattr(scan_numba, "selective_scan", kernel)
    with pytest.raises(ValueError, match=f"--scan numba failed .*{cause}.*--scan torch"):
        pick("numba")
    assert pick("auto") == (PLAIN["v1"], "torch")
    assert cause in capsys.readouterr().err


def test_a_broken_install_is_not_taken_for_a_missing_one(monkeypatch, capsys, tmp_path):
    (tmp_path / "numba.py").write_text("import its_absent_extension")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "numba")
    monkeypatch.delitem(sys.modules, "fast.scan_numba")
    assert pick("auto") == (PLAIN["v1"], "torch")
    assert "its_absent_extension" in capsys.readouterr().err


def stand_in(x, dt, A, B, C, chunk_size, *, initial_states, seq_idx, return_final_states):
    """That the initial state belongs to sequence 0 is not documented; it is what the kernels of 2.3.2 do."""
    (batch, T, heads, P), N = x.shape, B.shape[-1]
    assert B.shape == C.shape == (batch, T, 1, N) and initial_states.shape == (batch, heads, P, N)
    assert seq_idx.shape == (batch, T) and seq_idx.dtype == torch.int32 and return_final_states
    h, previous, ys = initial_states, 0, []
    for t in range(T):
        decay = (dt[:, t] * A).exp() * (seq_idx[:, t] == previous)[:, None]
        h = decay[..., None, None] * h + torch.einsum("bh,bhp,bn->bhpn", dt[:, t], x[:, t], B[:, t, 0])
        ys.append(torch.einsum("bhpn,bn->bhp", h, C[:, t, 0]))
        previous = seq_idx[:, t]
    return torch.stack(ys, 1), h


def import_adapter(monkeypatch):
    """A private copy of the adapter, over the stand-in."""
    library = SimpleNamespace(mamba_chunk_scan_combined=stand_in)
    monkeypatch.setitem(sys.modules, "mamba_ssm.ops.triton.ssd_combined", library)
    spec = importlib.util.find_spec("fast.scan_mamba_ssm")
    adapter = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(adapter)
    return adapter


def test_the_adapter_matches_the_plain_scan_over_a_stand_in(monkeypatch):
    scans.check(import_adapter(monkeypatch).chunked_scan, PLAIN["v2"], "v2", CPU)


@pytest.mark.parametrize(("variable", "ours"), [("TRITON_F32_DEFAULT", "ieee"), ("MAMBA_DETERMINISTIC", "1")])
def test_the_adapter_asks_for_exact_kernels_unless_told_otherwise(monkeypatch, variable, ours):
    os.environ.pop(variable, None)
    import_adapter(monkeypatch)
    assert os.environ[variable] == ours
    os.environ[variable] = "theirs"
    import_adapter(monkeypatch)
    assert os.environ[variable] == "theirs"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", ["triton", "mamba-ssm"])
def test_the_real_gpu_kernels_pass_the_check(name):
    backend = scans.BACKENDS[name]
    if importlib.util.find_spec(backend.package) is None:
        pytest.skip(f"needs {name}")
    assert pick(name, backend.version, CUDA)[1] == name
