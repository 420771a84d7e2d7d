"""Choosing and checking a scan backend."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch
from tiny_runs import read, train

from rightnet import ppo_mamba
from rightnet.fast.kernels import scan_numba, scans

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def pick(name, version="v1", device=CPU):
    return scans.pick(name, version, device)


def uninstall(monkeypatch, package):
    monkeypatch.delitem(sys.modules, f"rightnet.fast.kernels.scan_{package}", raising=False)
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize("name", ["auto", "numba"])
def test_numba_serves_mamba_on_the_cpu(name):
    assert pick(name) == (scan_numba.selective_scan, "numba")
    assert pick(name, "v2") == (scan_numba.head_scan, "numba")


@pytest.mark.parametrize(
    ("name", "version", "device"),
    [("torch", "v1", "cpu"), ("torch", "v2", "cuda"), ("auto", "v1", "mps")],
)
def test_the_plain_scan_serves_the_rest(name, version, device):
    assert pick(name, version, torch.device(device)) == (None, "torch")


@pytest.mark.parametrize(
    ("version", "name", "module", "function"),
    [("v1", "triton", "scan_triton", "selective_scan"), ("v2", "mamba-ssm", "scan_mamba_ssm", "chunked_scan")],
)
def test_auto_takes_a_gpu_kernel_on_cuda(monkeypatch, version, name, module, function):
    kernel, device = object(), torch.device("cuda:1")
    monkeypatch.setitem(sys.modules, f"rightnet.fast.kernels.{module}", SimpleNamespace(**{function: kernel}))
    assert pick("auto", version, device) == (kernel, name)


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
    assert pick("auto", version, torch.device(device)) == (None, "torch")
    (line,) = capsys.readouterr().err.splitlines()
    assert f"--scan {name} is not installed" in line and f"`{scans.BACKENDS[name].install}`" in line


def test_a_device_without_a_kernel_is_told_of_the_others(capsys):
    pick("torch", device=torch.device("mps"))
    assert not capsys.readouterr().err
    pick("auto", device=torch.device("mps"))
    assert re.fullmatch("note: .* there is none on mps.*--device cpu or cuda has one\n", capsys.readouterr().err)


def test_a_run_of_many_layers_says_once_what_to_install(monkeypatch, capsys):
    uninstall(monkeypatch, "numba")
    train("--num-layers", 4, "--threads", 2, script=ppo_mamba)
    assert read("config")["backend"]["network"] == "torch"
    assert capsys.readouterr().err.count("--scan numba is not installed") == 1


def test_a_broken_install_is_not_taken_for_a_missing_one(monkeypatch, capsys, tmp_path):
    (tmp_path / "numba.py").write_text("import its_absent_extension")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "numba")
    for name in ("scan_numba", "numba_common"):
        monkeypatch.delitem(sys.modules, f"rightnet.fast.kernels.{name}")
    assert pick("auto") == (None, "torch")
    assert "its_absent_extension" in capsys.readouterr().err
