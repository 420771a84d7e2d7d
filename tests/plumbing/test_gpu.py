"""Training on a real CUDA device, which `make test-gpu` runs."""

import pytest
import torch
from architectures import ARCHITECTURES
from tiny_runs import read

import dqn_atari
import ppo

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


@pytest.mark.parametrize("flags", [[], ["--rainbow"], ["--rainbow", "--compile"]], ids=" ".join)
def test_dqn_learns_on_cuda(flags):
    dqn_atari.main([*ON_CUDA, "--gym-id", "CartPole-v1", "--total-timesteps", "30000", *flags])
    assert read("summary")["final_return"] > 100
