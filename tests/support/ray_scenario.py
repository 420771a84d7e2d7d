"""A sweep on a two-node Ray cluster, of which one node is killed midway. test_sweep_ray.py runs this file."""

import json
import os
import signal
from pathlib import Path

from isolation import two_nodes
from sweeps import finish, held, is_alive, run_folders, start, starts, sweep_command, wait_until
from tiny_runs import logged, read


def ancestors(pid):
    while pid > 1:
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
        yield pid


def saved_steps():
    return [logged("global_step", folder)[-1:] for folder in run_folders() if (folder / "metrics.jsonl").exists()]


def scenario(cluster, doomed):
    where = f"--ray-address {cluster.address} --seeds 1 2"
    assert "no node has" in finish(start(sweep_command(f"{where} --gpus-per-run 1")), status=1)

    Path("hold").touch()
    process = start(sweep_command(where))
    wait_until(lambda: len(held()) == 2 and sum(step >= [64] for step in saved_steps()) == 2)
    raylet = doomed.all_processes["raylet"][0].process.pid
    (victim,) = [pid for pid in held() if raylet in ancestors(pid)]  # each node has one CPU, and so one run
    assert not Path(f"/proc/{victim}/cwd").resolve().is_relative_to(Path.cwd())
    cluster.remove_node(doomed, allow_graceful=False)
    wait_until(lambda: not is_alive(victim))
    assert any("its node was lost" in line for line in process.stdout)

    os.killpg(process.pid, signal.SIGINT)  # one run is training, and the other waits for a CPU
    finish(process, status=130)
    wait_until(lambda: not any(map(is_alive, held())))
    assert [read("summary", path.parent)["status"] for path in Path("runs").rglob("summary.json")] == ["interrupted"]

    doomed = cluster.add_node(num_cpus=1, object_store_memory=10**8)
    for path in Path().glob("held-*"):
        path.unlink()
    process = start(sweep_command(where))
    wait_until(lambda: len(held()) == 2 and len(starts()) == 4)  # output not yet sent would die with the node
    cluster.remove_node(doomed, allow_graceful=False)
    Path("hold").unlink()
    Path("output.json").write_text(json.dumps(finish(process)))


if __name__ == "__main__":
    with two_nodes() as nodes:
        scenario(*nodes)
