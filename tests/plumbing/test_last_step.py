"""--observe-action and --observe-reward."""

import numpy as np
import pytest
import torch
from architectures import ARCHITECTURES
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from quizzes import Secret
from tiny_runs import make_envs, read, train
from toy_envs import Counter, Shaped, register

from rightnet import ppo

BOTH = ["--observe-action", "--observe-reward"]


def test_they_follow_the_observation_and_are_zero_at_a_start(monkeypatch):
    envs = make_envs("--gym-id", register(monkeypatch, Counter, reward=-2.5), *BOTH, "--no-norm-obs")
    seen = [envs.obs["vector"][0].tolist()]
    for action in (1, 0, 1, 1):
        envs.step(torch.tensor([[action], [0]]))
        seen.append(envs.obs["vector"][0].tolist())
    first = [[0, 100, 0, 0, 0], [1, 101, 0, 1, -2.5]]
    assert seen == [*first, [2, 102, 1, 0, -2.5], *first]


def test_they_are_zero_at_a_start_when_standardised_too(monkeypatch):
    envs = make_envs("--gym-id", register(monkeypatch, Counter), *BOTH)
    for t in range(1, 7):
        envs.step(torch.tensor([[1], [0]]))
        assert envs.obs["vector"][0, 2:4].tolist() == ([-1, 1] if t % 3 else [0, 0])


def test_the_observation_at_a_time_limit_has_them(monkeypatch):
    envs = make_envs("--gym-id", register(monkeypatch, Counter), *BOTH, "--no-norm-obs", "--max-episode-steps", 1)
    *_, final_obs = envs.step(torch.tensor([[1], [0]]))
    assert final_obs["vector"].tolist() == [[1, 101, 0, 1, 1], [1, 101, 1, 0, 1]]


@pytest.mark.parametrize(
    "space, chosen, shown",
    [
        (Discrete(3, start=5), [2], [0, 0, 1]),
        (MultiDiscrete([2, 3]), [1, 0], [0, 1, 1, 0, 0]),
        (Box(-1, 1, (2,)), [0.5, 7.0], [0.5, 1]),  # what the task received
    ],
)
def test_any_action_beside_an_image(monkeypatch, space, chosen, shown):
    gym_id = register(monkeypatch, Shaped, observation_space=Box(0, 255, (4, 4, 1), np.uint8), action_space=space)
    envs = make_envs("--gym-id", gym_id, "--observe-action", "--no-norm-obs")
    envs.step(torch.tensor([chosen] * 2))
    assert envs.obs["vector"][0].tolist() == shown


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_trains_as_it_acts(monkeypatch, name):
    script, flags = ARCHITECTURES[name]
    train("--gym-id", register(monkeypatch, Secret), *flags, *BOTH, script=script)
    assert read("summary")["max_logprob_drift"] < 1e-4


def test_they_solve_what_cannot_be_solved_without_them(monkeypatch):
    flags = ["--gym-id", register(monkeypatch, Secret), "--num-envs", 8, "--num-steps", 32, "--update-epochs", 4]
    flags += ["--hidden-dim", 32, "--learning-rate", 1e-2, "--gamma", 0.5, "--total-timesteps", 6144]
    train(*flags, *BOTH, script=ppo)
    train(*flags, script=ppo, folder="blind")
    assert read("summary")["final_return"] > 9 and read("summary", "blind")["final_return"] < 6.5  # the best is 9.5
