"""What the agent sees and learns from depends neither on a task's units nor on its rare outliers."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from tiny_runs import make_envs, read, train
from toy_envs import register

from rightnet import dqn_atari, ppo, sac
from rightnet.plumbing.errors import UsageError
from rightnet.plumbing.logger import show_return
from rightnet.plumbing.rewards import Ceiling
from rightnet.plumbing.statistics import RobustStats, standardise

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")
CPU = torch.device("cpu")


class Tape(gym.Env):
    """Plays back rows of observations and rewards, in episodes of changing length."""

    action_space = Discrete(2)

    def __init__(self, rows, rewards=None, space=None):
        self.rows, self.rewards, self.at = rows, np.zeros(len(rows)) if rewards is None else rewards, 0
        self.observation_space = space or Box(-np.inf, np.inf, rows.shape[1:], rows.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.rows[self.at], {}

    def step(self, action):
        self.at += 1
        return self.rows[self.at], self.rewards[self.at], self.at % 23 in (7, 20), False, {}


def played(monkeypatch, rows, rewards=None, *flags):
    """What PPO's agent is shown and paid, a row for each of the tape's but the first."""
    gym_id = register(monkeypatch, lambda: Tape(rows, rewards))
    envs = make_envs("--gym-id", gym_id, "--num-envs", 1, *flags)
    steps = [(envs.step(torch.zeros(1, 1, dtype=int))[0], envs.obs["vector"]) for _ in rows[1:]]
    return [torch.cat(column).numpy() for column in zip(*steps)]


def replayed(monkeypatch, rows, rewards=None, *flags):
    """The same for DQN, as it is drawn from the replay once the tape is over."""
    gym_id = register(monkeypatch, lambda: Tape(rows, rewards))
    args = dqn_atari.parse_args(["--gym-id", gym_id, "--num-envs=1", "--buffer-size=9999", "--n-step=1", *flags])
    envs = dqn_atari.RawEnvs(args, CPU)
    envs.reset()
    replay, action = dqn_atari.Replay(args, envs), torch.zeros(1, dtype=int)
    replay.begin(envs.obs)
    for _ in rows[1:]:
        replay.add(action, envs.step(action), envs.obs)
    slots = np.arange(len(rows) - 1)
    return replay.batch(slots).rewards.numpy(), replay.stack(slots + 1)["vector"].numpy()


def ordinary(rng, count=3000):
    """Columns that are normal, uniform, skewed, a rare flag, a small count, and mostly zero."""
    is_rare = rng.random(count) < 0.03
    columns = [rng.normal(size=count), rng.random(count), rng.exponential(size=count), is_rare]
    return np.column_stack([*columns, rng.integers(6, size=count), is_rare * rng.random(count)])


each_way = pytest.mark.parametrize("show", [played, replayed])


@each_way
@pytest.mark.parametrize("seed", range(3))
def test_an_affine_change_of_observations_and_a_change_of_pay_move_nothing_by_a_thousandth(monkeypatch, show, seed):
    rng = np.random.default_rng(seed)
    rows, rewards = ordinary(rng, 1500), rng.normal(size=1500)
    unit = 10 ** rng.uniform(-9, 9, 6)
    offset = unit * rng.normal(size=6) * 10 ** rng.uniform(0, 8, 6)
    changed = show(monkeypatch, offset + unit * rows, 10 ** rng.uniform(-9, 9) * rewards)
    for ours, plain in zip(changed, show(monkeypatch, rows, rewards)):
        np.testing.assert_allclose(ours[30:], plain[30:], atol=1e-3)  # a first reward may pass for a constant


@each_way
@pytest.mark.parametrize("seed", range(4))
def test_outliers_in_up_to_a_twentieth_of_the_rows_move_the_others_by_a_tenth_at_most(monkeypatch, show, seed):
    """A tenth of a deviation, and of the value, once the first block has been counted."""
    rng = np.random.default_rng(seed)
    rows = ordinary(rng)
    is_hit = rng.random(rows.shape) < rng.uniform(0.001, 0.05)
    glitches = rng.choice([-1, 1], rows.shape) * 10 ** rng.uniform(3, 30, rows.shape)
    sentinels = rng.choice([1e6, -99999, np.inf, -np.inf, 3e38, 1e308], 6) * np.ones(rows.shape)
    outliers = np.where(
        [seed % 2, 1, seed % 2, 0, 0, 0], glitches, sentinels
    )  # few values have a sentinel of their own
    with np.errstate(over="ignore"):
        shown = show(monkeypatch, np.where(is_hit, outliers, rows))[1][1024:]
    plain, is_hit = show(monkeypatch, rows)[1][1024:], is_hit[1025:]
    np.testing.assert_allclose(shown[~is_hit], plain[~is_hit], atol=0.1, rtol=0.1)
    np.testing.assert_array_equal(shown[is_hit], 10 * np.sign(outliers[1025:][is_hit]))


@each_way
@pytest.mark.parametrize("seed", range(4))
def test_two_mishaps_move_the_other_rewards_by_a_factor_of_four_at_most(monkeypatch, show, seed):
    """Within 3,000 steps, and less after that. In the sparse tasks they come before any other reward."""
    rng = np.random.default_rng(seed)
    rows, rewards = ordinary(rng), rng.random(3000).round() * (np.arange(3000) > 300 * (seed % 2))
    at = rng.integers(1, 300, 2)
    unlucky = rewards.copy()
    unlucky[at] = rng.choice([-1, 1], 2) * 10 ** rng.uniform(4, 30, 2)
    ours, plain = (show(monkeypatch, rows, each)[0] for each in (unlucky, rewards))
    assert 0.25 < ours[-500:].sum() / plain[-500:].sum() <= 1.1
    assert abs(ours).max() <= 100 and (np.sign(ours[at - 1]) == np.sign(unlucky[at])).all()


def test_ordinary_data_has_numpys_statistics_after_each_block():
    rows = 1e5 + 1e-5 * ordinary(np.random.default_rng(0), 2048)
    stats = RobustStats((6,))
    for end in range(16, 2049, 16):
        stats.update(rows[end - 16 : end])
        if end in (1024, 2048):
            np.testing.assert_allclose(stats.var, (rows[:end] - 1e5).var(0), rtol=1e-4)
            np.testing.assert_allclose(stats.mean - 1e5, (rows[:end] - 1e5).mean(0), atol=1e-9)


def test_a_sentinel_is_left_out_though_it_comes_first_and_most_often():
    stats = RobustStats((1,))
    for x in [1e6] * 40 + [1.0, 2.0, 3.0, *[1e6] * 7] * 300:
        stats.update(np.array([[x]]))
    shown = standardise(stats, np.array([[1.0], [2], [3], [1e6]]), True)
    assert shown.ravel() == pytest.approx([-(1.5**0.5), 0, 1.5**0.5, 10], abs=0.01)


def test_an_entry_that_grows_a_thousandfold_is_followed():
    rows = np.random.default_rng(0).normal(size=(4096, 1)) * np.repeat([1, 1e3], 2048)[:, None]
    stats = RobustStats((1,))
    for batch in np.split(rows, 256):
        stats.update(batch)
    assert stats.var == pytest.approx(rows.var())


def test_an_entry_that_starts_constant_and_climbs_is_drawn_with_its_steps_apart(monkeypatch):
    rows = np.repeat([0.0, 5, 10, 100], [2000, 400, 400, 272])[:, None]
    drawn = np.unique(replayed(monkeypatch, rows)[1])
    assert (drawn - drawn[0]) / (drawn[1] - drawn[0]) == pytest.approx([0, 1, 2, 20], rel=1e-4)


def test_a_prize_that_recurs_counts_in_full(monkeypatch):
    rewards = np.where(np.arange(3000) % 500 == 499, 1000, -0.01)
    drawn = replayed(monkeypatch, np.zeros((3000, 1)), rewards)[0]
    assert drawn.max() / drawn.min() == pytest.approx(-1e5, rel=1e-4) and drawn.max() < 2


def test_a_size_must_recur_more_often_as_a_run_grows_longer():
    ceiling = Ceiling()
    ceiling.cap(np.ones(100))
    assert [ceiling.cap(np.array([-1e6]))[0] for _ in range(3)] == [-30, -30, -1e6]
    ceiling.cap(np.ones(20_000))
    assert [ceiling.cap(np.array([-1e6]))[0] for _ in range(2)] == [-30, -1e6]


def test_a_mishap_does_not_hide_a_constant(monkeypatch):
    class Even(Tape):
        def step(self, action):
            return *super().step(action)[:2], self.at % 10 == 0, False, {}

    rewards = 500 + np.arange(1200) % 2.0
    rewards[5] = -1e9
    envs = make_envs("--gym-id", register(monkeypatch, lambda: Even(np.zeros((1200, 1)), rewards)), "--num-envs", 1)
    for _ in range(1100):
        envs.step(torch.zeros(1, 1, dtype=int))
    assert envs.centring["offset"] == pytest.approx(500.5, abs=0.1)


def test_a_replay_centres_a_constant_only_once_the_rewards_vary(monkeypatch):
    envs = sac.RawEnvs(sac.Args(), CPU)
    going_on, lengths = np.zeros(100, bool), np.zeros(0)
    for _ in range(20):
        envs.note_rewards(np.full(100, -1e6), going_on, lengths)
    assert envs.scaled_rewards([-1e6], [False]) == -1
    envs.note_rewards(np.repeat([-1e6, -1e6 + 1], 50), going_on, lengths)
    assert np.diff(envs.scaled_rewards([-1e6, -1e6 + 1], [False, False])) == pytest.approx(1, rel=0.2)


class Camera(gym.Env):
    """A vector, a board of floats and a picture."""

    action_space = Discrete(3)
    parts: ClassVar = {"a": Box(50, 60, (2,)), "b": Box(0, 9, (4, 4, 2)), "c": Box(0, 255, (36, 36, 1), np.uint8)}

    def __init__(self):
        self.observation_space = Dict(self.parts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(99)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), self.np_random.random(), self.np_random.random() < 0.2, False, {}


def test_raw_stacks_are_scaled_to_what_a_trained_agent_is_shown(monkeypatch):
    flags = "--num-envs 2 --frame-stack 3 --observe-action --observe-reward --buffer-size 99"
    args = dqn_atari.parse_args(["--gym-id", register(monkeypatch, Camera), *flags.split()])
    raw, plain, actions = dqn_atari.RawEnvs(args, CPU), dqn_atari.Envs(args, CPU), torch.randint(3, (20, 2))
    raw.reset()
    replay, slots = dqn_atari.Replay(args, raw), []
    replay.begin(raw.obs)
    for action in actions:
        replay.add(action, raw.step(action), raw.obs)
        slots.append(replay.latest)
    plain.load_state_dict(raw.state_dict())
    plain.observer.frozen = True
    plain.reset()
    for action, latest in zip(actions, slots):
        plain.step(action)
        torch.testing.assert_close(replay.stack(latest), plain.obs)
    torch.testing.assert_close(raw.scaled_obs(raw.obs), plain.obs)


@pytest.mark.parametrize(
    ("high", "value", "flags"), [(9, np.inf, []), (np.inf, np.nan, []), (np.inf, np.inf, ["--no-norm-obs"])]
)
def test_an_observation_that_cannot_be_shown_is_refused(monkeypatch, high, value, flags):
    rows = np.float32([[1], [2], [value]])
    envs = make_envs("--gym-id", register(monkeypatch, lambda: Tape(rows, space=Box(0, high, (1,)))), *flags)
    envs.step(torch.zeros(2, 1, dtype=int))
    with pytest.raises(UsageError, match=f"non-finite observation: {value}"):
        envs.step(torch.zeros(2, 1, dtype=int))


def test_an_inf_beside_a_constant_is_told_apart_from_it(monkeypatch):
    rows = np.where(np.arange(50) % 5, 3.0, np.inf)[:, None]
    assert played(monkeypatch, rows)[1][-6:].ravel().tolist() == [0, 10, 0, 0, 0, 0]


class Echo(gym.Env):
    """Pays for saying whether a range is over 2. One range in twenty is missing, and then pays for either answer."""

    action_space, observation_space = Discrete(2), Box(0, np.inf, (1,))

    def __init__(self, missing):
        self.missing = missing

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.range = self.missing if self.np_random.random() < 0.05 else self.np_random.uniform(1, 3)
        return np.float32([self.range]), {}

    def step(self, action):
        return np.float32([2]), float(action == (self.range > 2)), True, False, {}


@pytest.mark.parametrize("missing", [1e6, np.inf])
def test_a_range_is_learned_beside_its_sentinel(monkeypatch, missing):
    flags = ["--num-envs=8", "--num-steps=32", "--update-epochs=4", "--learning-rate=4e-3", "--total-timesteps=6144"]
    train("--gym-id", register(monkeypatch, Echo, missing=missing), *flags, script=ppo)
    assert read("summary")["final_return"] > 0.85


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("channels", [1, 3])
def test_stacked_frames_with_their_channels_first_are_joined_on_them(monkeypatch, dtype, channels):
    rows = np.random.default_rng(0).integers(256, size=(2, 2, channels, 40, 48)).astype(dtype)
    gym_id = register(monkeypatch, lambda: Tape(rows, space=Box(0, 255, rows.shape[1:], dtype)))
    image = make_envs("--gym-id", gym_id, "--no-norm-obs").obs["image0"][0]
    assert image.shape == (40, 48, 2 * channels)
    assert image[7, 9].tolist() == [rows[0, frame, colour, 7, 9] for frame in (0, 1) for colour in range(channels)]


def test_no_join_frames_keeps_them_side_by_side(monkeypatch):
    rows = np.zeros((2, 2, 3, 48, 48), np.uint8)
    gym_id = register(monkeypatch, lambda: Tape(rows, space=Box(0, 255, rows.shape[1:], np.uint8)))
    assert make_envs("--gym-id", gym_id, "--no-join-frames").shapes == {"image0": (48, 96, 3)}


def test_small_and_huge_returns_keep_their_digits():
    shown = [show_return(x) for x in (0, 9.7e-5, -0.0234, 486.123, 9.9e6)]
    assert shown == ["0.00", "9.7e-05", "-0.0234", "486.12", "9.9e+06"]
