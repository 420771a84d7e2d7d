"""Ray actors that are killed midway, on a local Ray and on two nodes. test_actors.py runs this file."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from isolation import enter, two_nodes
from meddling_tasks import write_task
from ray_scenario import ancestors
from sweeps import wait_until
from tiny_runs import ROOT, checkpoint, logged, read

ENDLESS = "--num-envs 2 --num-steps 10 --hidden-dim 8 --log-interval 200 --total-timesteps 1e9 --device cpu"
LOCAL = {"-", "127.0.0.1", "::1", "localhost", socket.gethostname()}
WATCHER = """
import os, sys

def note(host):
    with open({log!r}, "a") as file:
        file.write(f"{{sys.orig_argv[:3]}} {{os.environ['HOME']}} {{host}}\\n")
    if host not in {local!r}:
        raise OSError("this test allows only loopback")

def watch(event, details):
    if event == "socket.getaddrinfo":
        note(details[0] or "-")
    elif event == "socket.connect" and isinstance(details[1], tuple):
        note(details[1][0])

note("-")
sys.addaudithook(watch)
"""


def start(script, flags):
    command = [sys.executable, ROOT / script, *flags.split()]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)


def processes():
    """The command lines of all others that live in this namespace, by their ids."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found[int(path.parent.name)] = path.read_text()
    return {pid: line for pid, line in found.items() if line and pid != os.getpid()}


def actors():
    return {pid for pid, line in processes().items() if line.startswith("ray::RemoteWorker")}


def latest(tag):
    with suppress(OSError, ValueError, IndexError):
        return logged(tag, "run")[-1]
    return 0


def stop(process, number):
    os.killpg(process.pid, number)  # as a terminal does, to the whole group
    _, err = process.communicate(timeout=60)
    assert process.returncode == 128 + number, f"exit status {process.returncode}: {err}"
    assert read("summary")["status"] == "interrupted"
    return err


def local():
    enter()
    process = start("impala.py", f"{ENDLESS} --num-actors 1 --queue-size 3 --rnn-type lstm --run-dir run")
    wait_until(lambda: latest("global_step"))
    (victim,) = actors()
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: latest("charts/actor_restarts") == 1)  # the mean over a row, so all of it is the new actor's
    assert len(actors() - {victim}) == 1
    wait_until(lambda: latest("charts/policy_lag") >= 2)  # a new actor's first row has less, as its queue fills
    assert stop(process, signal.SIGINT).count("actor 0 was lost") == 1
    assert max(logged("charts/policy_lag")) == 2  # it ran ahead, and no further than its queue
    wait_until(lambda: not processes())

    os.environ.update(RAY_gcs_rpc_server_reconnect_timeout_s="10")  # how long an orphan lingers; by default 60
    for number in (signal.SIGTERM, signal.SIGKILL):
        step, process = latest("global_step"), start("impala.py", "--resume run")
        wait_until(lambda step=step: latest("global_step") > step)
        if number == signal.SIGTERM:  # as a job scheduler sends it, to Ray too, which must outlast the learner
            spared = ("ray::RemoteWorker", "ray::IDLE", f"{sys.executable}\0{ROOT / 'impala.py'}")
            rays = {pid for pid, line in processes().items() if not line.startswith(spared)}
            for pid in rays:
                os.kill(pid, number)
            time.sleep(3)
            assert len(rays) > 2 and rays <= processes().keys()
            stop(process, number)
            assert checkpoint()["meters"]["global_step"] == latest("global_step")
        else:
            process.kill()
        wait_until(lambda: not processes())


def quiet():
    """Ray gets a home from the script, and the actors the user's. Each Python process notes the hosts that it wants."""
    enter()
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(WATCHER.format(log=str(Path("reached").absolute()), local=LOCAL))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path("site").absolute()), os.environ["PYTHONPATH"]])
    warn = "__import__('warnings').warn('the gearbox is worn')"
    move = "os.path.basename(os.getcwd()) == 'site' or os.chdir('site')"
    task = write_task("step", f"{warn}; {move}", check=f"os.environ['HOME'] == {os.environ['HOME']!r}")
    process = start("impala.py", f"{ENDLESS} --gym-id {task} --num-actors 2 --run-dir run")
    wait_until(lambda: process.poll() is not None or latest("global_step") > 2000, 300)
    assert stop(process, signal.SIGHUP).count("UserWarning: the gearbox is worn") == 1
    reached = Path("reached").read_text().splitlines()
    homes = {line.split()[-2] for line in reached if "dashboard.py" in line}  # it is the one that would ask
    assert homes and os.environ["HOME"] not in homes
    hosts = {line.rpartition(" ")[2] for line in reached}
    assert hosts <= LOCAL, hosts


def cluster():
    with two_nodes() as (nodes, doomed):
        flags = "--gym-id CartPole-v1 --batch-size 4 --learning-starts 100 --buffer-size 300 --frame-stack 2"
        process = start("apex_dqn.py", f"{ENDLESS} {flags} --ray-address {nodes.address} --run-dir run")
        wait_until(lambda: latest("charts/exploring_return") and latest("charts/episodic_return"))  # both actors play
        raylet = doomed.all_processes["raylet"][0].process.pid
        assert sorted(raylet in ancestors(pid) for pid in actors()) == [False, True]
        nodes.remove_node(doomed, allow_graceful=False)
        wait_until(lambda: latest("charts/actor_restarts") == 1)  # one actor carries on while the other has no CPU
        nodes.add_node(num_cpus=1, object_store_memory=10**8)
        before = [len(logged(f"charts/{kind}_return")) for kind in ("exploring", "episodic")]
        wait_until(lambda: len(logged("charts/exploring_return")) > before[0] + 1)
        wait_until(lambda: len(logged("charts/episodic_return")) > before[1] + 1)
        stop(process, signal.SIGTERM)
        wait_until(lambda: not actors())


if __name__ == "__main__":
    {"local": local, "quiet": quiet, "cluster": cluster}[sys.argv[1]]()
