"""Every edit runs. Each function that training calls is mutated in turn, and a lone copy is the oracle.

The mutation draws a random number, which changes the run. It waits for the second update, so that no comparison of
results at the start can find it.
"""

import ast
import importlib.util
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from replayed import stand_in  # noqa: F401
from tiny_runs import ROOT, checkpoint, read
from traces import impatient  # noqa: F401

from rightnet.fast.fused import statistics
from rightnet.fast.stock import functions_in

# No episode of CartPole ends before its limit, so each function is called as often whatever is drawn.
PPO = dict(num_envs=2, num_steps=4, num_minibatches=1, update_epochs=1, total_timesteps=24, max_episode_steps=3)
SAC = dict(gym_id="Pendulum-v1", batch_size=4, learning_starts=3, total_timesteps=12, log_interval=6, buffer_size=20)
RUNS = {
    "ppo": ("ppo", PPO),
    "box actions": ("ppo", PPO | {"gym_id": "Pendulum-v1"}),
    "masks": ("ppo", PPO | {"gym_id": "Taxi-v4"}),
    "minigrid": ("ppo", PPO | {"gym_id": "MiniGrid-DoorKey-5x5-v0"}),
    "lstm": ("ppo_lstm", PPO),
    "gtrxl": ("ppo_trxl", PPO | {"gating": True, "trxl_memory_length": 3}),
    "mamba": ("ppo_mamba", PPO),
    "mamba2": ("ppo_mamba", PPO | {"mamba_version": "v2"}),
    "own core": ("ppo_core", PPO),
    "sac": ("sac", SAC),
}
RECORDING = ("Run.", "Logger.", "Meters.", "Progress.", "as_event", "peak_memory", "write_", "generator_states")
IN_A_TASK = ("Task.", "Surroundings.", "change_process", "working_directory", "default_device")
PREAMBLE = """
CALLS = []


def mutation(name):
    if Path(FOLDER, "metrics.jsonl").is_file() and Path(FOLDER, "metrics.jsonl").stat().st_size:
        CALLS.append(name)
        torch.rand(())
"""


@pytest.fixture(autouse=True)
def fast_paths_from_the_start(monkeypatch, impatient):  # noqa: F811
    monkeypatch.setattr(statistics, "PLAIN_CALLS", 0)


def mutated(source, wanted):
    lines = source.split("\n")
    for name, node in functions_in(ast.parse(source)):
        if wanted(name):
            first = node.body[0]
            lines[first.lineno - 1] = f"{' ' * first.col_offset}mutation({name!r})\n{lines[first.lineno - 1]}"
    return "\n".join(lines) + PREAMBLE


def run(case, folder, wanted, alone=False):
    """How often each mutation was reached."""
    name, settings = RUNS[case]
    path = Path(f"{folder}.py").resolve()
    path.write_text(mutated((ROOT / f"{name}.py").read_text("utf-8"), wanted), "utf-8")
    spec = importlib.util.spec_from_file_location("mutant", path)
    script = sys.modules["mutant"] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(script))
    script.FOLDER = folder
    if alone:
        script.assistant = script.Alone
    script.train(script.Args(**settings, hidden_dim=8, device="cpu", threads=1, run_dir=folder))
    return Counter(script.CALLS)


def assert_every_mutation_runs(case, skipped=(), backend="fused"):
    expected = run(case, "alone", lambda name: not name.startswith((*RECORDING, "Alone.")), alone=True)
    run(case, "stock", lambda name: False)
    assert read("config", "stock")["backend"]["network"].endswith(backend)
    assert len(expected) > 15
    names = [name for name in expected if name not in skipped]
    for number, name in enumerate(names):
        folder = f"run{number}"
        assert run(case, folder, name.__eq__)[name] == expected[name], name
        is_same = torch.equal(checkpoint(folder)["rng"]["cpu"], checkpoint("stock")["rng"]["cpu"])
        assert not is_same or name.startswith(IN_A_TASK), name  # a task may have generators of its own
    return names


def called_in(case):
    return run(case, "base", lambda name: not name.startswith("Alone."), alone=True)


@pytest.mark.parametrize(
    ("case", "base", "among"),
    [
        ("lstm", None, {"run_steps", "ppo_loss", "Task.step", "RunningStats.update", "Categorical.sample"}),
        ("ppo", "lstm", set()),
        ("gtrxl", "lstm", {"banded_attention", "Gate.forward"}),
        ("mamba", "lstm", {"selective_scan", "causal_conv", "gated_output"}),
        ("mamba2", "mamba", {"head_scan", "into_chunks"}),
        ("own core", "lstm", {"Example.step"}),
        ("box actions", "ppo", {"Gaussian.logprob_and_entropy"}),
        ("masks", "ppo", {"legal_actions"}),
        ("sac", "box actions", {"squash", "follow"}),
    ],
)
def test_what_a_script_adds_to_another(case, base, among):
    """What has the same name as in `base` is left to that, but for the methods of its own classes."""
    shared = {name for name in called_in(base) if not name.startswith(("Core.", "Agent."))} if base else ()
    assert among <= set(assert_every_mutation_runs(case, skipped=shared))


@pytest.mark.long
@pytest.mark.parametrize("case", [case for case in RUNS if case != "lstm"])
def test_the_whole_script(case):
    assert_every_mutation_runs(case)


@pytest.mark.long
@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("case", ["ppo", "lstm", "mamba2"])
def test_the_whole_script_with_graphs(case):
    assert_every_mutation_runs(case, backend="graphs")
