"""What --critic-keys names reaches the critic, and never the actor."""

import importlib

import numpy as np
import pytest
import torch
from deployed import export, inputs_of
from tiny_runs import TINY, logged, lone_copy, read, resume, train

from rightnet import a2c, dqn_atari, ppo, ppo_lstm, sac
from rightnet.assistant.playing.policy import load_policy

WALK = ["--gym-id", "batched_tasks:Walk-v0"]
MEMORY = ["ppo_lstm", "ppo_mamba", "ppo_trxl", "ppo_core"]


def opened(*flags, script=ppo_lstm):
    envs = script.set_up(script.parse_args([*TINY, *flags]))
    envs.reset()
    return envs


def test_each_side_gets_its_own_parts():
    envs = opened(*WALK, "--no-norm-obs", "--critic-keys", "parity", "state", "masked", "--masked-indices=0")
    envs.step(torch.tensor([[1], [2]]))
    assert envs.obs["vector"].tolist() == [[0, 1, 0], [0, 1, 0]]
    #                                         critic, parity, state, masked
    assert envs.obs["privileged"].tolist() == [[6, 0, 1, 1, 1, 1], [5, 1, 0, 4, 1, 2]]


def test_a_time_limit_is_valued_with_the_final_info():
    envs = opened(*WALK, "--no-norm-obs", "--critic-keys=state")
    for _ in range(5):
        *_, final = envs.step(torch.tensor([[1], [0]]))
    assert final["privileged"].tolist() == [[2, 25, 5], [7, 0, 5]]
    assert envs.obs["privileged"].tolist() == [[7, 0, 0], [7, 0, 0]]


@pytest.mark.parametrize("script", [ppo, a2c, dqn_atari])
@pytest.mark.parametrize("is_alone", [False, True])
def test_a_key_named_critic_is_hidden_by_default(script, is_alone, monkeypatch):
    if is_alone:
        lone_copy(monkeypatch, script)
    for flags, size in (([], 5), (["--no-hide-privileged"], 6)):
        envs = script.set_up(script.parse_args([*WALK, "--device=cpu", *flags]))
        assert envs.shapes == {"vector": (size,)}


def test_nested_keys_are_hidden_too():
    inner = sac.spaces.Dict({"privileged_state": sac.spaces.Discrete(2), "angle": sac.spaces.Discrete(3)})
    shown = sac.actors_space(sac.spaces.Dict({"arm": inner}), sac.Args())
    assert shown == sac.spaces.Dict({"arm": sac.spaces.Dict({"angle": sac.spaces.Discrete(3)})})


@pytest.mark.parametrize("name", MEMORY)
def test_the_policy_is_independent_of_them_and_the_value_depends_on_them_and_on_the_past(name):
    script = importlib.import_module(f"rightnet.{name}")
    envs = opened(*WALK, "--critic-keys=state", script=script)
    agent = script.Agent(envs.args, envs)
    obs = {"vector": torch.randn(2, 6, 5, requires_grad=True), "privileged": torch.randn(2, 6, 3, requires_grad=True)}
    policy, values, state = agent(obs, agent.core.initial_state(2), torch.zeros(2, 6, dtype=torch.bool))
    memory = sum(x.sum() for x in state.values() if x.requires_grad)
    for output in (policy.sum(), memory):  # no path at all, which holds for any weights
        assert torch.autograd.grad(output, obs["privileged"], retain_graph=True, allow_unused=True) == (None,)
    past, private = torch.autograd.grad(values[:, 5].sum(), list(obs.values()))
    assert past[:, 3].any() and private[:, 5].all()


@pytest.mark.parametrize("script", [ppo, ppo_lstm])
def test_the_critic_learns_what_only_it_can_know(script, capsys):
    """With all entries hidden, a pendulum's value cannot be told."""
    flags = ["--gym-id=Pendulum-v1", "--masked-indices=0,1,2", "--gamma=0.5", "--total-timesteps=40960", "--device=cpu"]
    script.main([*flags, "--critic-keys=masked", "--run-dir=run"])
    assert logged("losses/explained_variance")[-1] > 0.9
    assert read("config")["backend"]["network"].endswith("fused")  # which is checked against the lesson
    assert "the hidden entries for the critic alone" in capsys.readouterr().out


def test_a_trained_agent_asks_for_none_of_them():
    train(*WALK, "--critic-keys=state,parity", "--frame-stack=2")
    resume(*WALK, "--total-timesteps=32")
    assert load_policy("run", gym_id=WALK[1]).act({"policy": np.zeros(3, np.float32)}) in range(3)
    assert list(inputs_of(export(*WALK))) == ["policy", "state"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([*WALK, "--critic-keys=sate"], "--critic-keys sate is not in what"),
        (["--critic-keys=masked"], "or `masked` for --masked-indices"),
        ([*WALK, "--critic-keys=policy,parity"], "is for the critic alone"),
        (["--gym-id=ALE/Pong-v5", "--critic-keys=lives"], "cannot read this task's info"),
    ],
)
def test_a_mistake_is_named(flags, cause):
    with pytest.raises(SystemExit, match=cause):
        train(*flags)
