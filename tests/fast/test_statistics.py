"""The fused statistics, against the script's own."""

import numpy as np
import pytest
import torch

from rightnet import ppo
from rightnet.fast.fused import statistics, statistics_numba


@pytest.fixture(autouse=True)
def from_the_start(monkeypatch):
    monkeypatch.setattr(statistics, "PLAIN_CALLS", 0)


def played(flags):
    envs = ppo.set_up(ppo.parse_args(["--num-envs=3", "--max-episode-steps=9", *flags.split()]))
    envs.reset()
    actions = torch.ones(3, *envs.action_space.shape or [1], dtype=torch.long)
    steps = [(*envs.step(actions), envs.obs, envs.starts) for _ in range(30)]
    return steps, envs


@pytest.mark.parametrize(
    "flags",
    [
        "--masked-indices 1,3 --frame-stack 2",
        "--gym-id Hopper-v5 --observe-action",
        "--gym-id Pendulum-v1 --gamma 0.5",
        "--gym-id Taxi-v4 --clip-rewards",
    ],
)
def test_they_are_the_plumbings_bit_for_bit(flags, monkeypatch, capsys):
    ours, our_envs = played(flags)
    assert our_envs.observer.normalise.equal is statistics_numba.normalise
    assert our_envs.scale_rewards.equal is statistics_numba.scale_rewards
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(ppo, "assistant", ppo.Alone)
    theirs, their_envs = played(flags)
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert our_envs.state_dict() == their_envs.state_dict()


def test_an_observation_that_is_not_finite_is_still_named():
    _, envs = played("")
    envs.vector.state[0, 2] = np.nan
    with pytest.raises(ppo.UsageError, match="environment 2 returned"):
        envs.step(torch.ones(3, 1, dtype=torch.long))


def test_they_are_numpys_far_from_zero():
    stats = ppo.RunningStats((3,))
    data = np.random.default_rng(0).normal([1e9, 0, 7], [1, 1e-9, 0], (40, 3))
    first, *later = np.split(data, 8)
    stats.update(first)
    for batch in later:
        scaled = statistics_numba.normalise(stats, batch, True, True, False)
    np.testing.assert_allclose(stats.mean, data.mean(0), rtol=1e-12)
    np.testing.assert_allclose(stats.var, data.var(0), rtol=1e-5)
    np.testing.assert_allclose(scaled[:, :2], (batch - data.mean(0))[:, :2] / data.std(0)[:2], atol=1e-4)
    assert not scaled[:, 2].any()


def test_sentinels_and_other_limits_are_treated_as_in_the_plumbing():
    ours, theirs = ppo.RobustStats((2,)), ppo.RobustStats((2,))
    ours.limits = theirs.limits = np.array([-2.0, 3.0])
    data = np.random.default_rng(0).normal([0, 7], [1, 0], (3000, 2))
    data[::17] = [1e6, 1e300]
    for batch in np.split(data, 100):
        fused = statistics_numba.normalise(ours, batch, True, True, True)
        np.testing.assert_array_equal(fused, ppo.normalise(theirs, batch, True, True, True))
    assert fused.max(0).tolist() == [3, 3] and ours.state_dict() == theirs.state_dict()
