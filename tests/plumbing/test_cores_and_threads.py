"""What lets runs share a machine."""

import os
import subprocess
import sys

import pytest
from tiny_runs import ROOT

from rightnet.plumbing import devices
from rightnet.stored.catalogue import find_scripts

V1 = {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n", "cpu/job/cpu.cfs_period_us": "50000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, {1.5}),
        ("0::/\n", {"cpu.max": "max 100000\n"}, set()),
        ("0::/a/b\n", {"a/cpu.max": "200000 100000\n", "a/b/cpu.max": "400000 100000\n"}, {2, 4}),
        ("3:cpuset:/other\n2:cpu,cpuacct:/job\n", V1 | {"cpu/job/cpu.cfs_quota_us": "150000\n"}, {3}),
        ("3:cpuset:/job\n2:cpu,cpuacct:/\n", V1 | {"cpu/job/cpu.cfs_quota_us": "150000\n"}, set()),
        ("2:cpu:/docker/1f\n", V1 | {"cpu/cpu.cfs_quota_us": "50000\n"}, {0.5}),
    ],
)
def test_quotas_are_read_from_both_versions_of_control_groups(groups, files, quotas, tmp_path):
    for name, text in (
        {f"sys/fs/cgroup/{name}": x for name, x in files.items()} | {"proc/self/cgroup": groups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert set(devices.cpu_quotas(tmp_path)) == quotas


@pytest.mark.parametrize(("quotas", "cores"), [([], 16), ([0.5], 1), ([8, 2.5], 3), ([64], 16)])
def test_the_least_quota_limits_the_cores(quotas, cores, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(devices, "cpu_quotas", lambda: quotas)
    assert devices.usable_cores() == cores


def test_each_script_limits_spinning_before_it_imports_torch():
    for path in find_scripts().values():
        text = path.read_text("utf-8")
        assert text.index("GOMP_SPINCOUNT") < text.index("\nimport torch"), path.name


@pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU's OpenMP only on Linux")
def test_openmp_takes_that_limit():
    variables = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    command = [sys.executable, ROOT / "ppo.py", "--help"]
    done = subprocess.run(command, env=variables | {"OMP_DISPLAY_ENV": "VERBOSE"}, capture_output=True, text=True)
    assert "GOMP_SPINCOUNT = '1000'" in done.stderr
