"""Atari games that take turns, through the stand-in for CUDA's capture. The oracle is the lesson's own rollout."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
from replayed import EVERY_CORE, stand_in  # noqa: F401
from tiny_runs import logged, read, same_weights, train

from rightnet import ppo, ppo_lstm
from rightnet.fast import equals, trust
from rightnet.fast.gpu import game_groups, graphed, ppo_turns, uploads
from rightnet.fast.simulators import games

pytestmark = pytest.mark.usefixtures("stand_in")
# Three updates. Games are cut off within rollouts, and at their ends.
RUN = "--gym-id ALE/Breakout-v5 --num-envs 4 --num-steps 6 --total-timesteps 72 --max-episode-steps 4 --no-bfloat16"
GAMES = games.Games


@cache
def emulators(game, count, **settings):
    """Loading a game takes longer than these runs do."""
    return GAMES(game, count, **settings)


@pytest.fixture(autouse=True)
def games_as_on_a_gpu(monkeypatch):
    monkeypatch.setitem(equals.OFFERS, "make_games", lambda request: emulators)


@pytest.fixture
def turns(monkeypatch):
    """Counts the rollouts that were played in turns and checked, which are all but the first."""
    checked, check = [], ppo_turns.Turns.check

    def check_and_note(self, *arguments):
        check(self, *arguments)
        checked.append(self.trust.calls[None])

    monkeypatch.setattr(ppo_turns.Turns, "check", check_and_note)
    monkeypatch.setattr(trust, "CHECKED_CALLS", range(3))
    return checked


def run(name, flags="", folder="run"):
    script, own = EVERY_CORE[name]
    train(*RUN.split(), *own, *flags.split(), script=script, folder=folder)


@pytest.mark.parametrize("name", EVERY_CORE)
def test_the_lesson_plays_each_rollout_again_and_nothing_drifts(name, turns, capsys):
    run(name)
    assert capsys.readouterr().err == ""
    assert turns == [1, 2] and logged("metrics/cuda_graphs") == [1, 1, 1]
    assert read("summary")["max_logprob_drift"] < 1e-5 and read("summary")["episodes"] == 16


def choose_by_the_policy(self, logits, greedy=False):
    """Without random numbers, which groups draw in another order than the lesson."""
    return (logits[..., :1].abs() * 300).long() % 4


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gru", "--num-steps 50 --total-timesteps 800 --max-episode-steps 170"),  # lives are lost
        ("ppo-4", "--no-clip-rewards --norm-reward --no-episodic-life --no-gae"),
        ("trxl", "--num-steps 1 --total-timesteps 24"),
    ],
)
@pytest.mark.parametrize("group_size", [1, 16], ids=["four groups", "two groups"])
def test_a_run_is_the_one_that_the_lesson_plays_with_the_same_games(name, flags, group_size, monkeypatch, capsys):
    script = EVERY_CORE[name][0]
    monkeypatch.setattr(ppo_turns, "GROUP_SIZE", group_size)
    monkeypatch.setattr(script.Categorical, "sample", choose_by_the_policy)
    monkeypatch.setattr(graphed.GraphTrust, "objection_to", lambda *_: None)
    run(name, f"{flags} --learning-rate 0", "turns")
    run(name, f"{flags} --learning-rate 0 --no-cuda-graphs", "lesson")
    assert capsys.readouterr().err == ""
    for tag in ("charts/episodic_return", "charts/episodic_length", "charts/life_return", "charts/mean_value"):
        assert logged(tag, "turns") == pytest.approx(logged(tag, "lesson"), abs=1e-5), tag
    assert logged("losses/explained_variance", "turns") == pytest.approx(
        logged("losses/explained_variance", "lesson"), rel=1e-2
    )
    if name == "gru":
        assert len(logged("charts/life_return", "turns")) > len(logged("charts/episodic_return", "turns"))


def test_it_takes_tensors_that_share_one_upload(turns, monkeypatch, capsys):
    """On a GPU, a step's tensors are views of one run of bytes."""
    monkeypatch.setattr(ppo_lstm, "to_device", uploads.in_one_transfer)
    run("gru")
    assert turns == [1, 2] and capsys.readouterr().err == ""


def test_a_seed_fixes_the_run():
    for folder, seed in (("run", 1), ("same", 1), ("other", 2)):
        run("mamba", f"--seed {seed}", folder)
    assert same_weights("run", "same") and not same_weights("run", "other")


def test_the_next_group_is_emulated_while_one_acts(monkeypatch):
    stepping, receive = [], ppo_turns.Turns.receive

    def note(self, envs, group, *rest):
        receive(self, envs, group, *rest)
        stepping.append(sum(emulator in envs.vector.busy for emulator in envs.vector.playing))

    monkeypatch.setattr(ppo_turns.Turns, "receive", note)
    run("gru", "--total-timesteps 48")
    assert stepping == [2] * 11 + [0]


def forget_time_limits(monkeypatch):
    monkeypatch.setattr(game_groups.Group, "value_of", lambda self, frames: torch.zeros(len(frames)))


def forget_the_state(monkeypatch):
    monkeypatch.setattr(game_groups.Group, "keep", lambda self, state: None)


def send_other_actions(monkeypatch):
    monkeypatch.setattr(game_groups.Group, "wait", lambda self: (self.actions + 1) % 4)


def fail_to_capture(monkeypatch):
    monkeypatch.setattr(game_groups.Group, "capture", lambda *_, **__: 1 / 0)


def edit_envs(monkeypatch):
    plain = ppo_lstm.Envs.step
    monkeypatch.setattr(ppo_lstm.Envs, "step", lambda *arguments: plain(*arguments))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (forget_time_limits, "its advantages differs"),
        (forget_the_state, "failed its check"),
        (send_other_actions, "its actions differs"),
        (fail_to_capture, "failed its check (ZeroDivisionError"),
        (edit_envs, "is edited or your own"),
    ],
)
def test_after_a_fault_the_lesson_plays_and_one_line_says_why(fault, reason, monkeypatch, capsys):
    fault(monkeypatch)
    run("gru")
    (line,) = capsys.readouterr().err.splitlines()
    assert "without games that take turns" in line and reason in line
    assert logged("metrics/cuda_graphs") == [1, 1, 1] and read("summary")["max_logprob_drift"] < 1e-5


@pytest.mark.parametrize("flag", ["--norm-images", "--observe-action"])
def test_so_it_does_with_a_flag_that_needs_all_games(flag, capsys):
    run("gru", flag)
    assert flag in capsys.readouterr().err and read("summary")["max_logprob_drift"] < 1e-5


@pytest.mark.parametrize(
    ("count", "sizes"), [(1, [1]), (5, [2, 3]), (16, [8, 8]), (64, [16] * 4), (130, [32, 33, 32, 33])]
)
def test_the_groups_sizes(count, sizes):
    groups = ppo_turns.split(count)
    assert [len(group) for group in groups] == sizes
    assert [game for group in groups for game in group] == list(range(count))


@pytest.mark.parametrize(
    ("device", "backend", "chosen"), [("cuda", "auto", True), ("cuda", "python", False), ("cpu", "auto", False)]
)
def test_only_a_gpu_gets_these_games(device, backend, chosen, monkeypatch):
    monkeypatch.setattr(equals, "pick_device", lambda args: SimpleNamespace(type=device))
    args = ppo.parse_args(["--gym-id", "ALE/Pong-v5", "--env-backend", backend])
    assert (equals.games(equals.Request(vars(ppo), ppo.make_games, args, None)) is GAMES) == chosen
