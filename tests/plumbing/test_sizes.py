"""Sizes that cannot fit are refused before they are built. Only `check_args` runs here, so none of them ever is."""

import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from tiny_runs import same_weights, train

from rightnet import ppo, ppo_lstm
from rightnet.assistant.machine import limits, probe, sizes
from rightnet.stored.catalogue import load_script

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux probes the task, and has these limits")


class Heavy(gym.Env):
    """Holds so many megabytes, and counts how often it has been built."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1000,)), gym.spaces.Discrete(2)
    built = 0

    def __init__(self, megabytes=0, broken=False):
        assert not broken
        self.ballast = np.ones(megabytes * 10**6, np.uint8)
        Heavy.built += 1

    def reset(self, *, seed=None, options=None):
        return np.zeros(1000, np.float32), {}


gym.register("Heavy-v0", Heavy)


@pytest.fixture
def memory(monkeypatch):
    def set_limit(size):
        for module in (sizes, probe):
            monkeypatch.setattr(module, "host_limits", lambda: [limits.Limit(size, "this machine has")])

    set_limit(8e9)
    return set_limit


def refusal(command):
    """The message, or None."""
    name, *flags = command.split()
    script = load_script(name)
    args = script.parse_args(["--device=cpu", *flags])
    try:
        script.check_args(args)
    except script.UsageError as error:
        return str(error)
    return None


def needed(message):
    return float(re.findall(r"needs at least ([\d,.]+) GB", message)[0].replace(",", ""))


@pytest.mark.parametrize(
    "command",
    [
        "ppo --num-steps 5e8",
        "ppo --total-timesteps 1e12 --num-steps 5e8",
        "ppo --num-envs 1e7",
        "ppo --hidden-dim 1e12",  # more weights than torch can count
        "ppo --frame-stack 1e7",
        pytest.param("ppo --gym-id MiniGrid-Empty-5x5-v0 --agent-view-size 100001", marks=on_linux),
        "ppo_lstm --rnn-hidden-dim 3e5",
        "ppo_mamba --expand 1e6",
        "ppo_mamba --mamba-version v2 --d-state 1e7",
        "ppo_trxl --trxl-num-layers 1e7",
        "ppo_trxl --trxl-memory-length 1e7",
        "ppo_trxl --trxl-ff-dim 1e8",
        "a2c --num-steps 5e8",
        "impala --num-actors 0 --num-rollouts 1e8",
        "apex_dqn --gym-id CartPole-v1 --num-actors 0 --hidden-dim 1e6",
        "dqn_atari --gym-id CartPole-v1 --batch-size 1e9",
        "dqn_atari --gym-id CartPole-v1 --num-atoms 1e8",
        "sac --batch-size 1e8",
        "sac --num-layers 1e7",
        "cql --gym-id Pendulum-v1 --num-actions 1e7",
        "dreamer --deter-dim 1e6",
        "dreamer --horizon 1e6",
        "maml --hidden-dim 1e6",
        "maml --max-episode-steps 1e8",
        "mbmpo --model-hidden-dim 1e6",
        "mbmpo --imagined-envs 1e8",
    ],
)
def test_the_flag_and_the_memory_are_named(memory, command):
    *_, flag, value = command.split()
    message = refusal(command)
    assert re.match(rf"{flag}( \(or .*\))? {int(float(value))} needs at least ", message)
    assert needed(message) > 8 and "this machine has 8.0 GB: lower it" in message


def test_only_the_guilty_flags_are_named(memory):
    assert refusal("ppo --hidden-dim 128 --num-envs 32 --num-steps 5e8").startswith("--num-steps 500000000 needs")
    both = refusal("ppo --hidden-dim 1e6 --num-envs 32 --num-steps 5e8")
    assert "--hidden-dim 1000000" in both and "--num-steps 500000000" in both and "--num-envs" not in both


def test_the_need_of_a_network_is_worked_out_by_hand(memory):
    """The LSTM has 4 H² weights, each with a gradient and two moments. A save copies all but the gradients."""
    weights = 4 * 300_000**2 * 4 / 1e9
    assert needed(refusal("ppo_lstm --rnn-hidden-dim 3e5")) == pytest.approx(7 * weights, rel=1e-3)
    assert needed(refusal("ppo_lstm --rnn-hidden-dim 3e5 --no-save-model")) == pytest.approx(4 * weights, rel=1e-3)


def test_the_limit_decides(memory):
    command = "ppo_lstm --rnn-hidden-dim 3e4"  # 100.8 GB by the sum above
    memory(100e9)
    assert refusal(command)
    memory(103e9)
    assert refusal(command) is None


@on_linux
@pytest.mark.parametrize(
    "command",
    [
        "ppo --hidden-dim 32 --num-steps 32",
        "ppo_lstm --rnn-type gru --num-steps 32",
        "ppo_mamba --num-steps 32",
        "ppo_trxl --gating --num-steps 32",
        "a2c --num-steps 32",
        "sac --batch-size 512 --learning-starts 511",
        "dqn_atari --gym-id CartPole-v1 --batch-size 512 --learning-starts 504",
    ],
)
def test_a_real_batch_holds_more_than_was_estimated(command, monkeypatch):
    """The oracle is autograd, which tells of each tensor that it keeps for the backward pass, and of its end."""
    name, *flags = command.split()
    script, held, peak = load_script(name), {}, [0]
    monkeypatch.setattr("rightnet.fast.equals.can_trace", lambda request: False)  # a trace skips autograd
    once = ["--update-epochs=1"] if name.startswith("ppo") else []
    args = script.parse_args([*flags, *once, "--total-timesteps=512", "--device=cpu", "--no-save-model"])

    class Kept:
        def __init__(self, x):
            self.x, storage = x.detach(), x.untyped_storage()
            is_weight = isinstance(x if x._base is None else x._base, torch.nn.Parameter)
            held[id(self)] = (storage.data_ptr(), 0 if is_weight else storage.nbytes())

        def __del__(self):
            del held[id(self)]

        def give(self):
            peak[0] = max(peak[0], sum(size for _, size in set(held.values())))
            return self.x

    with torch.autograd.graph.saved_tensors_hooks(Kept, Kept.give):
        script.train(args)
    estimate = sizes.estimator(script, args, probe.profile_task(script, args, 1))
    assert peak[0] / 20 < estimate(args).uses["a batch"] < 1.05 * peak[0]


@on_linux
def test_the_task_is_measured_and_left_alone(memory):
    built = Heavy.built
    heavy = refusal('ppo --gym-id Heavy-v0 --env-kwargs {"megabytes":2} --num-steps 1 --num-envs 1e4')
    assert heavy.startswith("--num-envs 10000 needs") and "for the environments" in heavy
    assert 18 < needed(heavy) < 20.5  # 10,000 × 2 MB
    assert refusal("ppo --gym-id Heavy-v0 --num-steps 1 --num-envs 1e4") is None
    wide = refusal("ppo --gym-id Heavy-v0 --num-steps 1e6")
    assert "64.2 GB of it for the rollout" in wide  # 16 × 1e6 × (4,000 + 12) bytes
    assert Heavy.built == built


def test_a_task_that_cannot_be_probed_counts_as_the_smallest(memory):
    broken = 'ppo --gym-id Heavy-v0 --env-kwargs {"broken":true}'
    assert refusal(f"{broken} --hidden-dim 1e6").startswith("--hidden-dim 1000000 needs")
    assert refusal(f"{broken} --hidden-dim 1e3") is None


def test_ordinary_sizes_are_not_looked_into(monkeypatch):
    monkeypatch.setattr(sizes, "estimator", None)
    assert refusal("ppo_lstm --hidden-dim 128 --num-envs 32 --total-timesteps 1e9 --seed 999") is None


def test_the_task_is_not_probed_for_sizes_that_would_fit_a_large_one(memory, monkeypatch):
    monkeypatch.setattr(sizes, "profile_task", None)
    assert refusal("ppo_lstm --hidden-dim 512 --num-envs 64") is None


def test_looking_into_the_sizes_changes_no_result(memory, monkeypatch):
    memory(1e8)  # too little for a large task, so this one is probed
    train("--hidden-dim=300", folder="looked")
    monkeypatch.setattr(sizes, "PLAINLY_SMALL", 1e9)
    train("--hidden-dim=300", folder="skipped")
    assert same_weights("looked", "skipped")


def test_the_gpu_holds_the_network_and_the_host_its_checkpoint(memory, monkeypatch):
    monkeypatch.setattr(ppo_lstm, "pick_device", lambda args: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=80e9))
    assert refusal("ppo_lstm --rnn-hidden-dim 3e4 --no-save-model") is None  # 58 GB
    assert "for a checkpoint, and this machine has 8.0 GB" in refusal("ppo_lstm --rnn-hidden-dim 3e4")
    assert "the GPU has 80.0 GB" in refusal("ppo_lstm --rnn-hidden-dim 4e4 --no-save-model")  # 102 GB


@on_linux
@pytest.mark.parametrize(("kind", "taken", "flag"), [("RLIMIT_AS", "VmSize", "-v"), ("RLIMIT_DATA", "VmData", "-d")])
def test_ulimit_counts_less_what_is_taken(kind, taken, flag):
    import resource

    before = resource.getrlimit(getattr(resource, kind))
    kilobytes = int(re.findall(rf"{taken}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    resource.setrlimit(getattr(resource, kind), (1024 * kilobytes + 10**9, before[1]))
    try:
        network = refusal("ppo_lstm --rnn-hidden-dim 5000")
        with pytest.raises(ppo.UsageError, match=f"--buffer-size 2000000 needs 2.0 GB, and `ulimit {flag}` leaves"):
            sizes.check_replay_size(ppo.UsageError, SimpleNamespace(buffer_size=2_000_000), 872)
        sizes.check_replay_size(ppo.UsageError, SimpleNamespace(buffer_size=500_000), 872)
    finally:
        resource.setrlimit(getattr(resource, kind), before)
    assert re.search(f"`ulimit {flag}` leaves this process (0.[89]|1.0) GB", network)


@on_linux
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, "this machine has 17.0 GB"),
        ({"job/memory.max": 4e9, "job/step/memory.max": "max"}, "this container may use 5.0 GB"),
        ({"job/step/memory.max": 4e9, "memory.swap.max": 0}, "this container may use 4.0 GB"),
        ({"memory/old/memory.limit_in_bytes": 2e9}, "this container may use 3.0 GB"),
        ({"memory/memory.memsw.limit_in_bytes": 2.5e9}, "this container may use 2.5 GB"),
        ({"other/memory.max": 1e9}, "this machine has 17.0 GB"),
    ],
)
def test_the_limit_of_a_machine_or_a_container_includes_swap(monkeypatch, files, expected):
    texts = {f"groups/{name}": size if size == "max" else str(int(size)) for name, size in files.items()}
    texts |= {"proc/meminfo": "SwapTotal:  976563 kB\n", "proc/self/cgroup": "4:memory:/old\n0::/job/step\n"}
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(limits, "PROC", Path("proc"))
    monkeypatch.setattr(limits, "CGROUPS", Path("groups"))
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 1000, "SC_PHYS_PAGES": 16_000_000}.get)
    assert str(min(limit for limit in limits.host_limits() if limit.is_total)) == expected


def test_memory_that_runs_out_after_all_gets_one_message(monkeypatch):
    monkeypatch.setattr(ppo_lstm, "update", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match=r"used up its memory .*: lower --hidden-dim 96$"):
        train("--hidden-dim=96")
