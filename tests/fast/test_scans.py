"""Choosing and checking a scan backend."""

import random
import re
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from tiny_runs import read, train

from rightnet import ppo_mamba
from rightnet.fast.kernels import scan_numba, scans

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
PLAIN = {"v1": ppo_mamba.selective_scan, "v2": ppo_mamba.chunked_scan}


@pytest.fixture(autouse=True)
def nothing_said_yet():
    scans.say_once.cache_clear()
    ppo_mamba.import_companion("fast.kernels.scans").say_once.cache_clear()


def pick(name, version="v1", device=CPU):
    return scans.pick(name, version, device, PLAIN[version])


def uninstall(monkeypatch, package):
    monkeypatch.delitem(sys.modules, f"rightnet.fast.kernels.scan_{package}", raising=False)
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
    monkeypatch.setitem(sys.modules, f"rightnet.fast.kernels.{module}", SimpleNamespace(**{function: kernel}))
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
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"note: --scan {name} is not installed") and f"`{scans.BACKENDS[name].install}`" in line


def test_a_device_without_a_kernel_is_told_of_the_others(capsys):
    pick("torch", device=torch.device("mps"))
    assert not capsys.readouterr().err
    pick("auto", device=torch.device("mps"))
    assert re.fullmatch("note: Mamba has no fast scan on mps.*--device cpu or cuda has one\n", capsys.readouterr().err)


def test_a_run_of_many_layers_says_once_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.delitem(sys.modules, "rightnet.fast.kernels.scan_numba", raising=False)
    train("--num-layers", 4, "--threads", 2, script=ppo_mamba)
    assert read("config")["backend"]["network"] == "torch"
    assert capsys.readouterr().err.count("pip install numba") == 1


def test_an_edited_scan_is_not_told_to_install_what_it_would_not_use(monkeypatch, capsys):
    uninstall(monkeypatch, "numba")
    edited = spoil_outputs(lambda y, h: (y, h))
    assert scans.pick("auto", "v1", CPU, edited) == (edited, "torch")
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
    monkeypatch.delitem(sys.modules, "fast.kernels.scan_numba")
    assert pick("auto") == (PLAIN["v1"], "torch")
    assert "its_absent_extension" in capsys.readouterr().err
