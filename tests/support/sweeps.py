"""Start tiny sweeps as a user would, on a task that can be made to wait or to fail."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

from tiny_runs import ROOT, TINY

# It notes each process that steps it. While the file `hold` exists, it slows down from its 40th step on.
USERS_MODULE = """
import os, pathlib, sys, time
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

print("loading the task")

class Task(CartPoleEnv):
    def __init__(self, home, broken_seed=None):
        super().__init__()
        self.home, self.steps = pathlib.Path(home), 0
        self.broken = "--seed" in sys.argv and sys.argv[sys.argv.index("--seed") + 1] == str(broken_seed)

    def step(self, action):
        if self.broken:
            raise RuntimeError("the simulator blew up")
        self.steps += 1
        if self.steps >= 40 and (self.home / "hold").exists():
            (self.home / f"held-{os.getpid()}").touch()
            time.sleep(0.2)
        return super().step(action)

gym.register("Task-v0", Task, max_episode_steps=5)
"""


def sweep_words(options, flags="", **kwargs):
    """Each run has 50 updates of 8 steps."""
    Path("mine.py").write_text(USERS_MODULE)
    task = ["--env-kwargs", json.dumps({"home": os.getcwd()} | kwargs), "--total-timesteps=400", "--save-interval=2"]
    sweep = ["--gym-id", "mine:Task-v0", "--out", "runs", "--archs", "ppo-1", *shlex.split(options)]
    return [*sweep, "--", *TINY, "--hidden-dim=16", *task, *flags.split()]


def sweep_command(*words, **kwargs):
    return [sys.executable, str(ROOT / "scripts/sweep.py"), *sweep_words(*words, **kwargs)]


def train_here(pool, job, slot):
    """In place of `WarmPool.start`, whose new process would take longer to start than a tiny run takes."""
    status = 0
    try:
        job.variant.script.main([*job.words(), "--threads", "1"])
    except (Exception, SystemExit):
        job.log.write_text(traceback.format_exc())
        status = 1
    return SimpleNamespace(poll=lambda: status)


def start(command):
    """In a process group of its own, like a shell's job."""
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0)


def finish(process, status=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def held():
    """The processes that are waiting in the task."""
    return [int(path.name.removeprefix("held-")) for path in Path().glob("held-*")]


def is_alive(pid):
    """A process that has ended counts as dead even before its parent has collected it."""
    if sys.platform == "linux":  # where ps may be missing
        try:
            state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].strip()
        except (FileNotFoundError, ProcessLookupError):
            return False
    else:
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def run_folders(root="runs"):
    return sorted(path.parent for path in Path(root).glob("*/*/config.json"))


def starts():
    """The step from which each process trained, by the logs in the sweep's folder."""
    logs = [Path(f"{folder}.log").read_text() for folder in run_folders()]
    return [int(step) for log in logs for step in re.findall(r"from step (\d+)", log)]
