"""Sweeps on Ray."""

import socket
from pathlib import Path
from types import SimpleNamespace

import pytest
from isolation import needs_isolation, run_isolated
from made_up_runs import results
from sweeps import run_folders, starts
from tiny_runs import SUPPORT, logged, read

from rightnet.stored.usage import UsageError
from rightnet.tools.sweep import ray as sweep_ray
from rightnet.tools.sweep.host import Snapshot


@pytest.mark.long
@needs_isolation
def test_a_sweep_survives_the_loss_of_a_node():
    run_isolated(SUPPORT / "ray_scenario.py")
    assert read("output", ".").count("its node was lost") == 1
    assert results()[0]["seeds"] == "2"
    for folder in run_folders():
        assert logged("global_step", folder) == list(range(8, 401, 8))
        assert (folder / "checkpoint.pt").exists()
        log = Path(f"{folder}.log").read_text()
        assert str(Path.cwd()) not in log  # the nodes never saw the driver's folder
    assert starts().count(0) == 2  # no run began anew
    assert len(starts()) == 5


def test_a_run_must_fit_on_one_living_node():
    nodes = [{"Resources": x, "Alive": True} for x in ({"CPU": 8}, {"CPU": 3, "GPU": 1}, {"CPU": 8, "GPU": 1})]
    ray = SimpleNamespace(remote=lambda host: host, nodes=lambda: [*nodes, {"Resources": {"CPU": 64}, "Alive": False}])

    def capacity(cpus, gpus):
        return sweep_ray.RayPool(ray, [], 1, SimpleNamespace(jobs=0, cpus_per_run=cpus, gpus_per_run=gpus)).capacity()

    assert (capacity(2, 0), capacity(2, 0.5)) == (4 + 1 + 4, 0 + 1 + 2)
    with pytest.raises(UsageError, match="no node has --cpus-per-run 9"):
        capacity(9, 0)


def test_a_snapshot_replaces_the_folders_files():
    Path("run/replay").mkdir(parents=True)
    for name in ("summary.json", "config.json", "replay/old"):
        Path("run", name).write_text("before")
    sweep_ray.store(Snapshot(["config.json", "replay/new"], {"replay/new": b"after"}), Path("run"))
    found = {path.as_posix(): path.read_text() for path in Path("run").rglob("*") if path.is_file()}
    assert found == {"run/config.json": "before", "run/replay/new": "after"}
    for changed in ({"summary.json": b"the end"}, {}):  # it can come before the last snapshot
        sweep_ray.store(Snapshot(["summary.json"], changed), Path("run"))
        assert Path("run/summary.json").read_text() == "the end"


def test_an_address_that_does_not_answer_is_refused():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # but does not listen
        with pytest.raises(UsageError, match="does not answer"):
            sweep_ray.check_address(f"127.0.0.1:{ours.getsockname()[1]}")
