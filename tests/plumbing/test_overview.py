"""The start-up line says how a task is played."""

import shlex

import numpy as np
import pytest
from gymnasium import spaces
from quirky_tasks import flags_for, quirky
from tiny_runs import train

from rightnet import dqn_atari

MIXED = spaces.Dict(
    {
        "board": spaces.Box(0, 255, (6, 6, 1), np.uint8),
        "camera": spaces.Box(0, 255, (36, 36, 3), np.uint8),
        "depth": spaces.Box(0, 9999, (8, 8, 1), np.uint16),
        "rest": spaces.Tuple([spaces.Discrete(4), spaces.Box(0, 1, (2, 5))]),
    },
    seed=0,
)


def start_up_line(capsys, *flags):
    train(*flags, "--total-timesteps", 8)
    return capsys.readouterr().out.splitlines()[1]


def test_each_part_of_the_observation_is_named(monkeypatch, capsys):
    task = quirky(observation_space=MIXED, show=lambda self: MIXED.sample(), action_masks=lambda self: [1, 1, 0])
    assert start_up_line(capsys, *flags_for(monkeypatch, task), "--observe-action", "--observe-reward").split("; ") == [
        "Quirky-v0 on Python environments: obs['board'] uint8[6, 6, 1] image, standardised",
        "obs['camera'] uint8[36, 36, 3] image, divided by 255",
        "obs['depth'] uint16[8, 8, 1] image, standardised",
        "obs['rest'][0] Discrete(4) one-hot, standardised",
        "obs['rest'][1] float32[2, 5] standardised",
        "last action and reward shown",
        "actions Discrete(3), mask from action_masks()",
    ]


def test_without_norm_obs_nothing_is_said_to_be_standardised(monkeypatch, capsys):
    task = quirky(observation_space=MIXED, show=lambda self: MIXED.sample())
    line = start_up_line(capsys, *flags_for(monkeypatch, task), "--no-norm-obs")
    assert "standardised" not in line and "[6, 6, 1] image, divided by 255" in line and "1] image, as it is" in line


def test_a_script_with_a_replay_says_that_it_standardises(monkeypatch, capsys):
    flags = shlex.split("--total-timesteps 8 --buffer-size 4000 --device cpu --run-dir run")
    dqn_atari.main([*flags, *flags_for(monkeypatch, quirky())])
    assert "obs float32[2] standardised" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, words",
    [([], "rescaled from [-1, 1] to [16, 26], [0, 0.01]"), (["--no-rescale-actions"], "[0, 0.01], not rescaled")],
)
def test_the_range_of_the_actions(monkeypatch, capsys, flags, words):
    task = quirky(action_space=spaces.Box(np.float32([16, 0]), np.float32([26, 0.01])))
    assert start_up_line(capsys, *flags_for(monkeypatch, task), *flags).endswith(words)


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--gym-id CartPole-v1", "on the fast simulator: obs float32[4] standardised; actions Discrete(2), no mask"),
        ("--gym-id CartPole-v1 --env-backend python", "on Python environments"),
        ("--gym-id MiniGrid-Empty-5x5-v0 --env-backend python", "mission text and direction ignored"),
        (
            "--gym-id ALE/Pong-v5",
            "ALE's batched simulator, 4 frames a step: obs uint8[1, 84, 84] image, divided by 255",
        ),
    ],
)
def test_the_simulator_is_named(capsys, flags, words):
    assert words in start_up_line(capsys, *flags.split())


@pytest.mark.parametrize("wage, times", [(20, 1), (0, 0)])
def test_a_constant_taken_out_of_the_rewards_is_named_once(monkeypatch, capsys, wage, times):
    task = quirky(alter=lambda self, obs, _, *rest: (obs, wage + self.t % 5 / 2, *rest))
    train(*flags_for(monkeypatch, task), "--num-envs", 50, "--num-steps", 10, "--total-timesteps", 2000)
    out = capsys.readouterr().out
    assert out.count("constant part") == times and out.count("each reward less 21.") == times


@pytest.mark.parametrize(("brightest", "warnings"), [(0, 1), (1, 0)])
def test_an_image_that_stays_black_is_named_once(brightest, warnings, monkeypatch, capsys):
    def show(self):
        return self.np_random.integers(brightest + 1, size=(6, 6, 1), dtype=np.uint8)

    task = quirky(observation_space=spaces.Box(0, 255, (6, 6, 1), np.uint8), show=show)
    train(*flags_for(monkeypatch, task), "--num-steps", 128, "--total-timesteps", 1024)
    assert capsys.readouterr().err.count("every pixel of image0 has been 0 so far") == warnings
