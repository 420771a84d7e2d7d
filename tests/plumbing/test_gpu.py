"""Training on a real CUDA device, which `make test-gpu` runs."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from architectures import ARCHITECTURES
from further_runs import FLAGS, prepared, tiny
from replayed import EVERY_CORE
from tiny_runs import ALONE, checkpoint, logged, read

from rightnet import apex_dqn, dqn_atari, dreamer, impala, ppo
from rightnet.fast.gpu import graphs
from rightnet.tools.play import evaluate

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

ON_CUDA = ["--device", "cuda", "--run-dir", "run", "--total-timesteps", "6144"]


@pytest.mark.parametrize(
    "task", [["CartPole-v1"], ["CartPole-v1", "--compile"], ["Hopper-v5"], ["ALE/Breakout-v5"]], ids=" ".join
)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_ppo_is_exact_on_cuda_and_resumes_on_the_cpu(name, task):
    script, flags = ARCHITECTURES[name]
    script.main([*ON_CUDA, *flags, "--gym-id", *task])
    summary = read("summary")
    assert summary["max_logprob_drift"] < 1e-3
    assert 0 < summary["gpu_allocated_gb"] <= summary["gpu_reserved_gb"]
    script.main(["--resume", "run", "--device", "cpu", "--no-compile", "--total-timesteps", "8192"])
    assert read("summary")["global_step"] == 8192


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_update_never_waits_for_the_device(name):
    script, flags = ARCHITECTURES[name]
    args = script.parse_args([*ON_CUDA, *flags])
    envs = script.set_up(args)
    envs.reset()
    agent = script.Agent(args, envs).to(envs.device)
    optimizer = script.make_optimizer(agent, args)
    state = [] if script is ppo else [agent.core.initial_state(args.num_envs)]
    rollout = script.collect_rollout(agent, envs, *state, args, script.Meters(envs.device))
    for mode in ("default", "error"):  # the first update loads kernels and makes Adam's state
        torch.cuda.set_sync_debug_mode(mode)
        try:
            tags = script.update(agent, optimizer, rollout[0] if state else rollout, 0.01, args)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(value.isfinite() for value in tags.values())


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1", "Taxi-v4", "ALE/Breakout-v5"])
@pytest.mark.parametrize("name", EVERY_CORE)
def test_cuda_graphs_train_to_the_end_and_the_run_resumes_without_them(name, task, capsys):
    script, flags = EVERY_CORE[name]
    script.main([*ON_CUDA, *flags, "--gym-id", task, "--cuda-graphs"])
    assert logged("metrics/cuda_graphs") == [1, 1, 1]
    assert read("summary")["max_logprob_drift"] < 1e-3
    script.main(["--resume", "run", "--device", "cpu", "--no-cuda-graphs", "--total-timesteps", "8192"])
    script.main(["--resume", "run", "--device", "cuda", "--cuda-graphs", "--total-timesteps", "10240"])
    assert logged("metrics/cuda_graphs") == [1, 1, 1, 1]
    assert not re.search(
        "warning|without (CUDA|games|the kernel)", capsys.readouterr().err
    )  # so Atari's games took turns


@pytest.mark.parametrize("name", EVERY_CORE)
def test_cuda_graphs_learn_what_the_lesson_does(name):
    """The run is short and its actions are continuous, so that rounding sends it on no other course."""
    script, flags = EVERY_CORE[name]
    short = ["--gym-id", "Pendulum-v1", "--num-steps", "16", "--total-timesteps", "768", "--update-epochs", "1"]
    for folder in ("cuda-graphs", "no-cuda-graphs"):
        script.main([*ON_CUDA, *flags, *short, "--max-episode-steps", "11", f"--{folder}", "--run-dir", folder])
    assert logged("metrics/cuda_graphs", "cuda-graphs") == [1, 1, 1]
    ours, theirs = checkpoint("cuda-graphs"), checkpoint("no-cuda-graphs")
    torch.testing.assert_close(ours["agent"], theirs["agent"], atol=1e-3, rtol=0)  # a graph's gradients are in TF32
    torch.testing.assert_close(ours["rng"], theirs["rng"])


@pytest.mark.parametrize("flag", ["--cuda-graphs", "--no-cuda-graphs"])
@pytest.mark.parametrize("name", ["lstm", "trxl", "mamba", "mamba2"])
def test_a_core_learns_to_remember_on_cuda(name, flag):
    """Guessing scores 0.5."""
    script, flags = EVERY_CORE[name]
    maze = ["--gym-id", "TMaze-v0", "--env-kwargs", '{"length": 16}', "--total-timesteps", "43520"]
    rollouts = ["--num-envs", "32", "--num-steps", "17", "--num-minibatches", "2", "--learning-rate", "3e-3"]
    script.main([*ON_CUDA, *flags, *maze, *rollouts, flag])
    assert read("summary")["final_return"] >= 0.875


@pytest.mark.parametrize("warms_up", [True, False])
def test_the_device_still_works_after_a_failed_capture(warms_up, monkeypatch):
    x = torch.ones(3, device="cuda")
    if not warms_up:  # so that the capture itself meets the fault
        monkeypatch.setattr(graphs, "warm_up", lambda function: None)
    with pytest.raises(RuntimeError):
        graphs.Graph(lambda x: x * x.sum().item(), (x,), x.device)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.randn_like(x).isfinite().all()


@pytest.mark.parametrize("flags", [[], ["--rainbow"], ["--rainbow", "--compile"]], ids=" ".join)
def test_dqn_learns_on_cuda(flags, capsys):
    dqn_atari.main([*ON_CUDA, "--gym-id", "CartPole-v1", "--total-timesteps", "30000", *flags])
    assert read("summary")["final_return"] > 100
    assert "failed its check" not in capsys.readouterr().err


def train_twice(script, flags):
    for folder in ("run", "same"):
        script.main([*flags, "--device", "cuda", "--run-dir", folder])
    assert read("config")["device"] == "cuda"
    torch.testing.assert_close(checkpoint("run")["agent"], checkpoint("same")["agent"], atol=0, rtol=0)


def lengths_of_evaluation(device, capsys):
    capsys.readouterr()
    evaluate.main(["run", "--episodes", "2", "--json", "--device", device])
    return json.loads(capsys.readouterr().out)["lengths"]


@pytest.mark.parametrize("task", ["CartPole-v1", "ALE/Breakout-v5"])
@pytest.mark.parametrize("name", EVERY_CORE)
def test_a_seed_fixes_a_ppo_run_on_cuda_and_either_device_evaluates_it(name, task, capsys):
    script, flags = EVERY_CORE[name]
    short = "--num-envs 8 --num-steps 80 --num-minibatches 2 --total-timesteps 1280 --max-episode-steps 7"
    train_twice(script, [*flags, *short.split(), "--gym-id", task])
    assert read("summary")["max_logprob_drift"] < 1e-3
    assert lengths_of_evaluation("cuda", capsys) == lengths_of_evaluation("cpu", capsys) == [7, 7]


PONG, PIXELS = "--gym-id ALE/Pong-v5", "--gym-id Pendulum-v1 --obs-type pixels --cnn-depth 4"
FURTHER = [(script, "") for script in FLAGS] + [(impala, PONG), (apex_dqn, PONG), (dreamer, PIXELS)]


@pytest.mark.parametrize(("script", "task"), FURTHER, ids=lambda value: getattr(value, "__name__", value))
def test_a_further_algorithm_repeats_on_cuda_and_moves_between_devices(script, task, capsys):
    train_twice(prepared(script), [*(flag for flag in tiny(script) if flag != "--no-cuda"), *task.split()])
    for device, steps in (("cpu", 64), ("cuda", 96)):
        before = checkpoint()["meters"]["updates"]
        script.main(["--resume", "run", "--device", device, "--total-timesteps", str(steps)])
        assert checkpoint()["meters"]["updates"] > before
    assert lengths_of_evaluation("cuda", capsys) == [checkpoint()["args"]["max_episode_steps"]] * 2


@pytest.mark.parametrize("flags", ["", "--rainbow"])
def test_a_seed_fixes_dqn_on_cuda(flags):
    train_twice(dqn_atari, f"{PONG} {flags} --total-timesteps 400 --learning-starts 200 --buffer-size 1000".split())


@pytest.mark.parametrize("name", ["lstm", "mamba"])
def test_a_lone_copy_takes_cuda(name):
    """In a fresh process, since a fork cannot start CUDA."""
    copy = shutil.copy(ARCHITECTURES[name][0].__file__, ".")
    subprocess.run([sys.executable, "-c", ALONE, copy, "CartPole-v1", "--total-timesteps", "2048"], check=True)
    assert read("config", "0")["device"] == "cuda" and read("summary", "0")["max_logprob_drift"] < 1e-3
