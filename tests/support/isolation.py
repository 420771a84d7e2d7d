"""Start Ray only in namespaces of its own, which have nothing but loopback and end with the test.

Anywhere else it would contact cloud metadata addresses, whatever it is told.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from start_up import python_path

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def can_isolate():
    return all(map(shutil.which, ("unshare", "ip"))) and subprocess.run([*ISOLATED, "true"]).returncode == 0


needs_isolation = pytest.mark.skipif(not can_isolate(), reason="needs unshare, ip and the right to make namespaces")


def run_isolated(file, *words, timeout=600):
    """Run a Python file, which must call `enter` before it starts Ray."""
    support = Path(__file__).resolve().parent
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, for the sockets in it
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {"HOME": home, "RAY_TMPDIR": home, "TMPDIR": home}
        variables |= {"PYTHONPATH": python_path(support.parents[1], support)}
        variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9"}
        variables |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_health_check_period_ms": "500"}
        command = [*ISOLATED, sys.executable, file, *words]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def enter():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is no loopback-only network namespace"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@contextmanager
def two_nodes():
    """A cluster, and the node that is not its head. Each has one CPU."""
    enter()
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 10**8}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        yield cluster, cluster.add_node(**node)
    finally:
        cluster.shutdown()
