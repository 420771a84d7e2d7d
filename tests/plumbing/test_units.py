"""A task in any units learns as its plain twin does."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from quizzes import Dial, Quiz
from tiny_runs import checkpoint, logged, make_envs, read, resume, train
from toy_envs import Counter, register

from rightnet import ppo
from rightnet.plumbing.action_units import Ranges, action_units
from rightnet.plumbing.lesson import Args
from rightnet.plumbing.rewards import centre
from rightnet.plumbing.statistics import RunningStats

SHORT = ["--num-envs", 8, "--num-steps", 32, "--update-epochs", 4, "--hidden-dim", 32, "--learning-rate", 4e-3]


@pytest.fixture
def learn(monkeypatch):
    def final_return(task, *flags, steps=3072, folder="run", **kwargs):
        gym_id = register(monkeypatch, task, **kwargs)
        train("--gym-id", gym_id, *SHORT, "--total-timesteps", steps, *flags, folder=folder, script=ppo)
        return read("summary", folder)["final_return"]

    return final_return


def patch(shape, background, mark, noise=0):
    """A table of `background` and noise, in which the answer adds `mark` to the upper or the lower half."""

    def encode(answer, rng):
        table = background + noise * rng.random(shape)
        table[answer * (shape[0] // 2) :][: shape[0] // 2] += mark
        return table

    return encode


@pytest.mark.parametrize("offset, scale", [(1e5, 1e-5), (0, 1e-12), (-3e9, 1e6)])
def test_an_entry_of_any_offset_and_scale_gives_the_run_of_its_twin(learn, offset, scale):
    space = Box(-np.inf, np.inf, (1,), np.float64)
    odd = learn(Quiz, space=space, encode=lambda answer, rng: [offset + scale * answer])
    assert odd == learn(Quiz, folder="twin") > 9
    assert logged("losses/value_loss") == pytest.approx(logged("losses/value_loss", "twin"), rel=1e-2)


@pytest.mark.parametrize(
    "space, encode",
    [
        pytest.param(Box(0, 255, (8, 8, 3)), patch((8, 8, 3), 40, 90, noise=100), id="float photo"),
        pytest.param(Box(0, 65535, (8, 8), np.uint16), patch((8, 8), 30000, 40, noise=20), id="depth"),
        pytest.param(Box(0, 65535, (8, 8, 1), np.uint16), patch((8, 8, 1), 30000, 40, noise=20), id="depth image"),
        pytest.param(Box(0, 255, (6, 6), np.uint8), patch((6, 6), 0, 1), id="board"),
        pytest.param(Box(0, 255, (36, 36, 1), np.uint8), patch((36, 36, 1), 200, 1), id="large faint picture"),
        pytest.param(Box(0, np.inf, (2, 3, 2, 2)), patch((2, 3, 2, 2), 5000, 3, noise=2), id="prices of rank 4"),
    ],
)
def test_tables_and_images_in_odd_units_are_learned(learn, space, encode):
    assert learn(Quiz, "--learning-rate", 1e-3, steps=4096, space=space, encode=encode) > 9


@pytest.mark.parametrize("first, later", [(100, 1), (1, 100)])
def test_only_a_picture_stays_in_bytes_and_a_resume_keeps_the_choice(monkeypatch, first, later):
    space = Box(0, 255, (36, 36, 1), np.uint8)
    train("--gym-id", register(monkeypatch, Quiz, space=space, encode=patch(space.shape, 0, first)))
    assert make_envs("--gym-id", "Toy-v0").obs["image0"].dtype == (torch.uint8 if first == 100 else torch.float32)
    register(monkeypatch, Quiz, space=space, encode=patch(space.shape, 0, later))
    resume("--total-timesteps", 32)
    assert read("summary")["global_step"] == 32
    assert ("image0_stats" in checkpoint()["envs"]) == (first == 1)


@pytest.mark.parametrize(("dtype", "shown"), [(np.uint8, torch.uint8), (np.float64, torch.float32)])
def test_no_rescale_obs_leaves_a_faint_image_as_it_is_unless_norm_images_is_given(monkeypatch, dtype, shown):
    space = Box(0, 255, (8, 8, 1), dtype)
    task = ["--gym-id", register(monkeypatch, Quiz, space=space, encode=patch(space.shape, 200, 1))]
    image = make_envs(*task, "--no-rescale-obs").obs["image0"]
    assert image.dtype == shown and image.unique().tolist() == [200, 201]
    for flags in ([], ["--no-rescale-obs", "--norm-images"]):
        assert make_envs(*task, *flags).obs["image0"].abs().max() <= 10


def test_no_rescale_obs_is_kept_by_a_resume_and_named_by_init_from(monkeypatch, capsys):
    space = Box(0, 255, (8, 8, 1), np.uint8)
    task = ["--gym-id", register(monkeypatch, Quiz, space=space, encode=patch(space.shape, 200, 1))]
    train(*task, "--no-rescale-obs")
    resume("--total-timesteps", 24)
    assert read("summary")["global_step"] == 24 and "image0_stats" not in checkpoint()["envs"]
    with pytest.raises(SystemExit, match="--rescale-obs True contradicts"):
        resume("--rescale-obs")
    train(*task, "--init-from=run", folder="next")
    assert "had --rescale-obs False, so here its weights compute another policy" in capsys.readouterr().err


def test_the_statistics_are_numpys_from_the_first_batch_on():
    data = 1e5 + 1e-5 * np.random.default_rng(0).normal(size=(60, 2))
    stats = RunningStats((2,))
    for end in range(3, 61, 3):
        stats.update(data[end - 3 : end])
        np.testing.assert_allclose(stats.var, (data[:end] - 1e5).var(0), rtol=1e-4)
        np.testing.assert_allclose(stats.mean - 1e5, (data[:end] - 1e5).mean(0), atol=1e-9)


def test_a_constant_entry_shows_zero_and_stays_bounded_when_it_moves():
    stats = RunningStats((1,))
    stats.update(np.full((9999, 1), 0.1))
    assert stats.scale(np.array([0.1, 7e9]) - stats.mean).astype(np.float32).tolist() == [0, 0]
    stats.update(np.array([[7e9]]))
    assert stats.scale(np.array([0.1, 7e9]) - stats.mean) == pytest.approx([-0.01, 10], rel=1e-3)


@pytest.mark.parametrize("low, high", [([16, 16], [26, 26]), ([-0.01, -5e4], [0.01, -4e4])])
def test_actions_of_any_range_give_the_run_of_their_twin(learn, low, high):
    odd = learn(Dial, low=low, high=high)
    assert odd == pytest.approx(learn(Dial, low=[-1, -1], high=[1, 1], folder="twin"), rel=1e-4)
    assert odd > logged("charts/episodic_return")[0] + 1


def test_an_open_range_is_never_stretched():
    space = Box(np.float32([-100, -np.inf, 5, -np.inf, -3e38]), np.float32([np.inf, 100, np.inf, -5, 3e38]))
    assert [x.tolist() for x in action_units(Ranges([space]))[:2]] == [[0, 0, 6, -6, 0], [1] * 5]


def test_actions_can_be_sent_as_they_are(monkeypatch):
    envs = make_envs("--gym-id", register(monkeypatch, Dial, low=[16], high=[26]), "--no-rescale-actions")
    envs.vector.envs[0].unwrapped.mark = lambda action: action[0]
    envs.step(torch.tensor([[18.0], [18.0]]))
    assert envs.score[0] == 18


@pytest.mark.parametrize("wage", [20, -20, 1e6, -1e6])
def test_a_large_constant_in_the_rewards_is_no_obstacle_and_is_reported(learn, wage):
    assert 9 < learn(Quiz, wage=wage) - 10 * wage <= 10


def test_the_constant_is_kept_across_a_resume(monkeypatch):
    train("--gym-id", register(monkeypatch, Counter, reward=50.0))
    resume("--total-timesteps", 32)
    known = checkpoint()["envs"]["centring"]
    assert known["offset"] == 50 and len(known["rewards"]) == 32


def centred(rewards, ends_at, known):
    """What `centre` makes of one episode."""
    results = []
    for t, reward in enumerate(rewards, 1):
        terminated = np.array([t == ends_at])
        results.append(centre(np.array([reward]), terminated, np.array([t])[terminated], known, Args(gamma=0.5))[0])
    return results


def nothing_known():
    return {"lengths": [], "rewards": [], "offset": 0.0, "ends": [], "bonus": 0.0}


def test_the_constant_stays_where_it_pays_to_live_long():
    known = nothing_known()
    assert centred([100.0] * 3, 3, known) == [100, 0, 0]  # one reward is no sample
    assert centred([100.0] * 2, 2, known) == [0, 100]
    assert centred([100.0] * 3, 3, known) == [100, 100, 100]


def test_it_comes_back_if_lengths_differ_only_late():
    known = nothing_known() | {"rewards": [100.0] * 1000, "lengths": [2], "offset": 100.0}
    assert centred([101.0, 99.0], 2, known) == [1, -1]
    assert centred([107.0], 1, known) == [107]
    assert centred([101.0, 99.0], 2, known) == [101, 99]


def test_a_constant_at_the_end_is_taken_from_the_end_alone():
    known = nothing_known()
    assert [centred([1.0, 0.0, last], 3, known) for last in (500.0, 502.0, 504.0)] == [
        [1, 0, 500],
        [1, 0, 1],
        [1, 0, 2],
    ]


class Graduation(Quiz):
    def mark(self, action):
        return super().mark(action) + 1000 * (self.asked == 9)


def test_a_constant_at_the_end_is_no_obstacle(learn, capsys):
    assert learn(Graduation) > 1009
    assert "last reward has a large constant part, 1000." in capsys.readouterr().out


class Pension(Quiz):
    """Pays 20 a step for 300 steps. At step 150, action 1 takes 1,500 and ends a step later, which is worse."""

    def step(self, action):
        self.asked += 1
        self.retired = action == 1 if self.asked == 150 else self.asked == 151 and self.retired
        pay = 1500.0 if self.retired and self.asked == 150 else 20.0
        return self.ask(), pay, bool(self.retired and self.asked == 151), self.asked == 300, {}


def test_once_an_early_end_shows_that_the_constant_matters_the_agent_gets_it(monkeypatch):
    envs = make_envs("--gym-id", register(monkeypatch, Pension), "--num-envs", 8)
    choices = torch.tensor([[1]] + [[0]] * 7)
    rewards = torch.stack([envs.step(choices)[0] for _ in range(451)])  # [steps, environments]
    assert rewards[100].tolist() == [0] * 8
    assert (rewards[-100:] > 0).all() and rewards.max() <= 10
    later = torch.stack([envs.step(choices)[0] for _ in range(3)])[:, 0]  # the third retirement is at step 452
    assert (later[0] / later[1]).item() == pytest.approx(1500 / 20, rel=0.05)


def test_a_constant_that_stays_in_is_pointed_out(monkeypatch, capsys):
    lengths = iter([2, 3])
    train("--gym-id", register(monkeypatch, lambda: Counter(next(lengths), reward=50.0)))
    assert "constant part, about 50. Episodes differ in length" in capsys.readouterr().out


def test_scaled_rewards_never_saturate_on_a_constant(monkeypatch):
    envs = make_envs("--gym-id", register(monkeypatch, Quiz, wage=200.0), "--no-centre-rewards", "--gamma", 0)
    rewards = torch.stack([envs.step(torch.zeros(2, 1, dtype=torch.long))[0] for _ in range(50)])[-20:]
    assert rewards.max() < 10
    assert (rewards.max() / rewards.min()).item() == pytest.approx(201 / 200, abs=1e-3)
