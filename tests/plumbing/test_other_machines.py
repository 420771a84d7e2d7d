"""What Windows and an old GPU would do, acted out here."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import forking
import pytest
import torch
from tiny_runs import ROOT

from rightnet import ppo
from rightnet.assistant.machine import devices
from rightnet.stored import files


@pytest.mark.parametrize("program", ["ppo.py", "scripts/cli.py ppo_mamba"])
def test_help_goes_into_a_pipe_that_lacks_greek(program):
    file, *words = program.split()
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = forking.run([sys.executable, ROOT / file, *words, "--help"], env=environment, capture_output=True)
    assert done.returncode == 0 and "γ" in done.stdout.decode()


@pytest.mark.parametrize(("refusals", "contents"), [(3, b"new"), (10**9, b"old")])
def test_a_file_that_is_open_elsewhere_is_waited_for(refusals, contents, monkeypatch):
    tries, replace = [], Path.replace

    def as_on_windows(self, target):
        tries.append(target)
        if len(tries) <= refusals:
            raise PermissionError(13, "Access is denied")
        return replace(self, target)

    Path("checkpoint.pt").write_bytes(b"old")
    monkeypatch.setattr(Path, "replace", as_on_windows)
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(files, "time", SimpleNamespace(monotonic=lambda: len(tries), sleep=lambda _: None))
    if contents == b"new":
        ppo.write_atomically(Path("checkpoint.pt"), b"new")
    else:
        with pytest.raises(ppo.UsageError, match="close the program that has it open"):
            ppo.write_atomically(Path("checkpoint.pt"), b"new")
    assert Path("checkpoint.pt").read_bytes() == contents and os.listdir() == ["checkpoint.pt"]


@pytest.mark.parametrize(("capability", "build"), [((7, 0), r"CUDA 12\.6"), ((13, 0), "the newest CUDA")])
def test_a_gpu_that_torch_has_no_kernel_for_gets_the_fix(capability, build, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for ...")

    monkeypatch.setattr(torch, "ones", fail)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    envs = SimpleNamespace(args=ppo.Args(device="cuda"), device=torch.device("cuda"))
    with pytest.raises(ppo.UsageError, match=f"the Tesla .*built for sm_75 sm_90 .*{build}.*--device cpu"):
        ppo.assistant().settle_device(envs)
    devices.check_gpu(ppo.UsageError, torch.device("cpu"))
