"""Time all that users call, on a small input and on one that is ten times as large.

    python scripts/speed_calls.py
    python scripts/speed_calls.py --only evaluate Policy

A time runs from the launch of a command to its end. The line through the two gives a fixed cost, and one for each unit
of the input. Run it on an idle machine, twice if rightnet is new there, since the first time compiles.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from rightnet.assistant.processes import Child
from rightnet.stored.catalogue import ROOT

from .report import table

TASK = "Acrobot-v1"
DISCRETE = f"--gym-id {TASK}"
CONTINUOUS = "--gym-id Swimmer-v5"
DATASET = "timed/swimmer-v0"


class Call(NamedTuple):
    name: str
    unit: str
    small: int
    seconds: Callable[[int], float]  # for an input of that size


def seconds_of(command: str) -> float:
    """It runs in the working folder, which also gets the datasets."""
    program, *words = shlex.split(command)
    log = Path("log")
    log.unlink(missing_ok=True)
    variables = os.environ | {"MINARI_DATASETS_PATH": str(Path("data").absolute())}
    began = time.perf_counter()
    child = Child(ROOT / program if program.endswith(".py") else program, words, log, env=variables)
    try:
        status = child.process.wait()
    finally:
        child.kill()
    if status:
        raise SystemExit(f"error: {command} failed:\n{log.read_text('utf-8', 'replace')}")
    return time.perf_counter() - began


def made(path: str, command: str) -> str:
    """An input of other calls."""
    if not Path(path).exists():
        seconds_of(command)
    return path


def trained() -> str:
    return made("agent", f"ppo_lstm.py {DISCRETE} --total-timesteps 1e5 --run-dir agent")


def training(script: str, flags: str, steps: int) -> float:
    if script == "cql":
        made(f"data/{DATASET}", f"tools.play.collect {CONTINUOUS} --steps 5000 --dataset-id {DATASET}")
    return seconds_of(f"{script}.py {flags} --total-timesteps {steps}")


def evaluate(episodes: int) -> float:
    return seconds_of(f"tools.play.evaluate {trained()} --episodes {episodes}")


def collect(steps: int) -> float:
    return seconds_of(f"tools.play.collect {trained()} --steps {steps} --dataset-id timed/steps{steps}-v0")


def stepping(act: Callable[[np.ndarray], object], steps: int) -> float:
    """The calls alone, in this process, after a first one."""
    space = gym.make(TASK).observation_space
    space.seed(0)
    observations = [space.sample() for _ in range(steps)]
    act(observations[0])
    began = time.perf_counter()
    for obs in observations:
        act(obs)
    return time.perf_counter() - began


def policy_act(steps: int) -> float:
    from rightnet.assistant.playing.policy import load_policy

    return stepping(load_policy(trained()).act, steps)


def onnx_act(steps: int) -> float:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    file = made("policy.onnx", f"tools.deploy.command {trained()} --out policy.onnx")
    session = onnxruntime.InferenceSession(file, options)
    state = np.zeros((1, int(session.get_modelmeta().custom_metadata_map["state_size"])), np.float32)
    return stepping(lambda obs: session.run(None, {"obs": obs[None], "state": state}), steps)


def beside_training(command: str, folder: str) -> float:
    """The seconds of a command with one run at a time, less those that its runs trained for."""
    total = seconds_of(f"{command} --jobs 1 --out {folder}")
    summaries = (json.loads(path.read_text()) for path in Path(folder).rglob("summary.json"))
    return total - sum(summary["train_seconds"] for summary in summaries)


def sweep(runs: int) -> float:
    seeds = " ".join(map(str, range(1, runs // 2 + 1)))
    flags = f"--task '{TASK} --total-timesteps 2e4' --archs ppo-1 gru --seeds {seeds}"
    return beside_training(f"tools.sweep.command {flags}", f"sweep{runs}")


def report(runs: int) -> float:
    if not Path(f"sweep{runs}").exists():
        sweep(runs)
    return seconds_of(f"tools.report.command sweep{runs}")


def advise(seconds: int) -> float:
    return beside_training(f"tools.advise.command {DISCRETE} --minutes {seconds / 60}", f"advice{seconds}")


SCRIPTS = {  # the flags and the steps of the small run. The two that need Ray are left out.
    "ppo": (DISCRETE, 10_240),
    "ppo_lstm": (DISCRETE, 10_240),
    "ppo_mamba": (DISCRETE, 10_240),
    "ppo_trxl": (DISCRETE, 10_240),
    "ppo_core": (f"{DISCRETE} --core deltanet", 10_240),
    "a2c": (DISCRETE, 8_000),
    "dqn_atari": (f"{DISCRETE} --learning-starts 100", 2_000),
    "sac": (f"{CONTINUOUS} --learning-starts 100", 200),
    "sac_core": (f"{CONTINUOUS} --learning-starts 100", 150),
    "cql": (f"--dataset-id {DATASET} --bc-iters 0 --num-envs 1", 20),
    "dreamer": (f"{CONTINUOUS} --learning-starts 100", 120),
    "maml": ("--gym-id PointGoal-v0", 20_000),
    "mbmpo": ("--gym-id Pendulum-v1 --meta-steps 2", 1_000),
}
CALLS = [
    *(Call(f"{name}.py", "steps", n, partial(training, name, flags)) for name, (flags, n) in SCRIPTS.items()),
    Call("evaluate", "episodes", 100, evaluate),
    Call("Policy.act", "steps", 2_000, policy_act),
    Call("the ONNX policy", "steps", 2_000, onnx_act),
    Call("collect", "steps", 5_000, collect),
    Call("sweep, beside training", "runs", 2, sweep),
    Call("report", "runs", 2, report),
    Call("advise, beside training", "seconds", 20, advise),
]


def row_of(call: Call) -> dict[str, str]:
    small, large = call.seconds(call.small), call.seconds(10 * call.small)
    each = max(large - small, 0) / (9 * call.small)
    return {
        "Call": call.name,
        "Small input": f"{call.small:,} {call.unit}",
        "Seconds": f"{small:.2f}",
        "Ten times it": f"{large:.2f}",
        "Fixed, s": f"{max(small - each * call.small, 0):.1f}",
        "Each, ms": f"{1000 * each:,.3f}",
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", metavar="NAME", help="keep the calls whose name begins with one of these")
    only = tuple(parser.parse_args(argv).only or [""])
    if not (calls := [call for call in CALLS if call.name.startswith(only)]):
        parser.error(f"--only matches no call: the calls are {'; '.join(call.name for call in CALLS)}")
    rows = []
    with tempfile.TemporaryDirectory(prefix="rightnet-speed-") as folder, chdir(folder):
        try:
            for call in calls:
                rows.append(row_of(call))
        finally:
            print(table(rows))
