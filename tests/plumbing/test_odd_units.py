"""Observations under --no-norm-obs in the scripts that keep a replay: raw, unless their units are odd."""

import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from quizzes import Quiz
from toy_envs import register

from rightnet import dqn_atari
from rightnet.plumbing.odd_units import FeatureStats, standardise


def settled(*ends, pooled=()):
    """Statistics that have seen 1,000 observations, in turn from these."""
    stats = FeatureStats(np.shape(ends[0]), pooled)
    for _ in range(100):
        stats.update(np.array(ends)[np.arange(10) % len(ends)])
    return stats


def shown(stats, *observations, learn=False):
    if learn:
        stats.update(np.array(observations))
    return standardise(stats, np.array(observations), False).ravel().tolist()


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0, 1, [0, 1]),
        (-25, 28, [-25, 28]),
        (0.7, 1.4, [0.7, 1.4]),
        (0, 1e-7, [-1, 1]),
        (1, 1.001, [0, 2]),  # an offset of 1 does no harm, so it stays
        (48.1, 48.1001, [-1, 1]),
        (-1e5 - 1e-5, -1e5, [-1, 1]),
        (2970, 3030, [-1, 1]),
        (0, 255, [-1, 1]),
        (1, 1, [1, 1]),
        (3000, 3000, [0, 0]),
    ],
)
def test_only_odd_units_are_changed(low, high, expected):
    assert shown(settled([low], [high]), [low], [high]) == pytest.approx(expected, abs=1e-3)


def test_the_map_stays_when_the_policy_changes_what_is_seen():
    stats = settled([3000.0], [3020.0])
    for _ in range(500):
        stats.update(np.full((10, 1), 3040.0))
    assert shown(stats, [3000.0], [3020.0], [3040.0]) == [-1, 1, 3]


def test_it_gives_way_only_as_far_as_a_new_value_needs():
    stats = settled([3000.0, -1], [3020.0, 1])
    assert shown(stats, [3090.0, 100], learn=True) == [4, 100]
    assert shown(stats, [3030.0, 50]) == [1, 50]
    assert shown(stats, [3010.0, -200], learn=True) == [0, -100]


@pytest.mark.parametrize(
    ("constant", "moved", "expected"), [(0, 1, [0, 1]), (1, 0, [1, 0]), (0, 1e-9, [0, 1]), (50, -1e9, [0, -4])]
)
def test_a_constant_entry_keeps_its_value_and_stays_bounded_when_it_moves(constant, moved, expected):
    stats = settled([float(constant)])
    before, unlearned = shown(stats, [constant], [moved])
    assert shown(stats, [constant], [moved], learn=True) == expected
    assert before == expected[0] and abs(unlearned) <= 8


def test_a_task_that_starts_within_a_narrow_range_is_raw_from_its_first_step():
    stats = FeatureStats((1,))
    for step in range(200):
        assert shown(stats, [1.25 - 0.002 * step], learn=True) == pytest.approx([1.25 - 0.002 * step], abs=1e-12)


def test_the_pixels_of_a_large_image_share_a_unit():
    near, far = np.array([[[1000], [5000]], [[3000], [5100]]], np.uint16)[:, None]
    assert shown(settled(near, far, pooled=(0, 1)), near, far) == [-1, -0.05, 1, 0.05]


def test_a_board_in_bytes_gives_floats_from_the_start():
    board = np.eye(2, dtype=np.uint8)[..., None]
    for stats in (FeatureStats(board.shape), settled(board, 1 - board)):
        x = standardise(stats, board[None], False)
        assert x.dtype.kind == "f" and x.ravel().tolist() == [1, 0, 0, 1]


def test_norm_obs_keeps_its_meaning():
    x = np.array([[3030.0]])
    assert standardise(settled([3000.0], [3000.0], [3000.0], [3000.0], [3050.0]), x, True) == pytest.approx(1)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("", {-1, 1}), ("--no-rescale-obs", {3000, 3020}), ("--no-rescale-obs --norm-obs", {-1, 1})],
)
def test_no_rescale_obs_shows_odd_units_as_they_are(monkeypatch, flags, expected):
    gym_id = register(monkeypatch, Quiz, space=Box(0, 4000, (1,)), encode=lambda answer, rng: [3000 + 20 * answer])
    envs = dqn_atari.set_up(dqn_atari.parse_args(["--gym-id", gym_id, "--num-envs=20", "--no-cuda", *flags.split()]))
    envs.reset()
    for _ in range(20):
        envs.step(torch.zeros(20, 1, dtype=torch.long))
    assert set(envs.obs["vector"].round().flatten().tolist()) == expected


def test_it_goes_on_alike_after_saving():
    stats, restored = FeatureStats((1,)), FeatureStats((1,))
    for _ in range(99):
        stats.update(np.linspace(100, 120, 16)[:, None])
    restored.load_state_dict(json.loads(json.dumps(stats.state_dict())))
    for each in (stats, restored):
        assert shown(each, *[[140.0]] * 10, learn=True)[0] == 1  # the last early step
        assert shown(each, [160.0], learn=True) == [2]
