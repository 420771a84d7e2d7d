"""Start tiny runs as a user would, and read what they leave."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import forking
import torch
from start_up import python_path

from rightnet import ppo_lstm
from rightnet.plumbing.envs import Envs

ROOT = Path(__file__).resolve().parents[2]
SUPPORT = ROOT / "tests" / "support"
# Eight steps an update, and two updates unless a later flag says otherwise.
TINY = shlex.split(
    "--num-envs 2 --num-steps 4 --num-minibatches 2 --update-epochs 1 --hidden-dim 8 --total-timesteps 16 "
    "--device cpu --threads 1"
)
TASKS = ["ALE/Breakout-v5", "Hopper-v5", "MiniGrid-MemoryS11-v0", "CartPole-v1"]
# Takes a fork back to before it imported rightnet.
FORGET_RIGHTNET = """
import sys
for name in [name for name in sys.modules if name.partition(".")[0] == "rightnet"]:
    del sys.modules[name]
"""
# Runs a script as __main__ once for each task, in a process that can find no rightnet.
ALONE = f"""{FORGET_RIGHTNET}
import runpy
sys.modules["rightnet"] = None
script, tasks, *flags = sys.argv[1:]
for number, task in enumerate(tasks.split()):
    sys.argv = [script, *flags, "--gym-id", task, "--run-dir", str(number)]
    runpy.run_path(script, run_name="__main__")
"""


def make_envs(*flags):
    """The plumbing's own environments, of which every script has a copy."""
    envs = Envs(ppo_lstm.parse_args([*TINY, *map(str, flags)]), torch.device("cpu"))
    envs.reset()
    return envs


def train(*flags, folder="run", script=ppo_lstm):
    script.main([*TINY, "--run-dir", folder, *map(str, flags)])


def resume(*flags, folder="run"):
    ppo_lstm.main(["--resume", folder, *map(str, flags)])


def lone_copy(monkeypatch, script=ppo_lstm):
    """From now on, the script finds no rightnet."""
    monkeypatch.setattr(script, "assistant", script.Alone)


def faulty(fault, update):
    """The flags for a run of six updates that saves after every other one, and meets `fault` during `update`."""
    kwargs = json.dumps({"fault": fault, "at": 4 * update - 2})
    return ["--gym-id", "toy_envs:Faulty-v0", "--env-kwargs", kwargs, "--total-timesteps=48", "--save-interval=2"]


def spawn(*flags, program=(sys.executable, ROOT / "ppo_lstm.py", *TINY, "--run-dir", "run"), fresh=False, **options):
    """Start a process, by default a tiny run, which can import the toy environments. Unless `fresh`, it is a fork."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": python_path(SUPPORT)}
    start = forking.FreshPopen if fresh else forking.Popen
    return start([*program, *flags], env=environment, text=True, **pipes | options)


def read(name, folder="run"):
    return json.loads(Path(folder, f"{name}.json").read_text())


def rows(folder="run"):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def logged(tag, folder="run"):
    return [row[tag] for row in rows(folder) if tag in row]


def checkpoint(folder="run"):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


def plotted(tag, folder="run"):
    """The (step, value) pairs that TensorBoard shows."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(folder, purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def contents(folder="run"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def same_weights(first, second):
    weights = checkpoint(second)["agent"]
    return all(torch.equal(value, weights[name]) for name, value in checkpoint(first)["agent"].items())
