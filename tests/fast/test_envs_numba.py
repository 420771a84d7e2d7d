"""The fused bookkeeping and the fused draw of actions, against the script's own."""

import numpy as np
import pytest
import torch

from rightnet import ppo, ppo_mamba, ppo_trxl
from rightnet.fast import networks
from rightnet.fast.fused import envs_numba, ppo_acting


def played(flags, fused):
    envs = ppo.set_up(ppo.parse_args(["--num-envs=3", "--max-episode-steps=9", *flags.split()]))
    envs.reset()
    actions = torch.ones(3, *envs.action_space.shape or [1], dtype=torch.long)
    envs.step(actions)
    with envs_numba.fused_books(envs, vars(ppo) if fused else vars(ppo) | {"Envs": None}):
        assert ("observe" in vars(envs)) == fused
        steps = [(*envs.step(actions), envs.obs, envs.starts) for _ in range(30)]
    return steps, envs.state_dict()


@pytest.mark.parametrize("flags", ["--masked-indices 1,3", "--gym-id Hopper-v5", "--gym-id Pendulum-v1 --gamma 0.5"])
def test_the_books_are_the_plumbing_s_bit_for_bit(flags):
    (ours, our_state), (theirs, their_state) = played(flags, True), played(flags, False)
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert our_state == their_state


def test_an_observation_that_is_not_finite_is_still_named():
    envs = ppo.set_up(ppo.parse_args(["--num-envs=3"]))
    envs.reset()
    envs.step(actions := torch.ones(3, 1, dtype=torch.long))
    envs.vector.state[0, 2] = np.nan
    with envs_numba.fused_books(envs, vars(ppo)), pytest.raises(ppo.UsageError, match="environment 2 returned"):
        envs.step(actions)


def test_choices_draw_what_the_lesson_does():
    plain, logits, drawn = ppo.Categorical([2, 5, 3]), 2 * torch.randn(500, 15), []
    for distribution in (plain, ppo_acting.Choices(plain)):
        torch.manual_seed(1)
        drawn.append((distribution.sample(logits), torch.rand(())))
    torch.testing.assert_close(*drawn, atol=0, rtol=0)


@pytest.mark.parametrize(("script", "flag", "part"), [(ppo_trxl, "--gating", "Gate"), (ppo_mamba, "--seed=1", "Mamba")])
def test_gates_and_mixers_are_switched_over_unless_edited(script, flag, part, monkeypatch):
    """That they then train as the lesson does is test_ppo_shortcuts.py's matter."""

    def is_switched():
        args = script.parse_args([flag])
        networks.speed_up(agent := script.Agent(args, script.set_up(args)), False, args)
        return {type(x) is not getattr(script, part) for x in agent.modules() if isinstance(x, getattr(script, part))}

    assert is_switched() == {True}
    plain = getattr(script, part).forward
    monkeypatch.setattr(getattr(script, part), "forward", lambda *inputs: plain(*inputs))
    assert is_switched() == {False}
