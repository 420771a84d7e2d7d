"""--eval-interval, and the best weights."""

import json
from pathlib import Path

import gymnasium as gym
import pytest
import tiny_dqn
import torch
from further_runs import prepared, tiny
from tiny_runs import TINY, checkpoint, logged, plotted, resume, rows, same_weights, train
from toy_envs import Counter, Homing, register

from rightnet import cql, dqn_atari, maml, ppo
from rightnet.assistant.playing.episodes import Episode
from rightnet.assistant.playing.policy import load_policy
from rightnet.assistant.playing.scoring import Scorer
from rightnet.tools.play import collect, evaluate

LONGER = ["--total-timesteps=56", "--eval-episodes=3"]


def scored(folder="run"):
    return {row["global_step"]: row["eval/episodic_return"] for row in rows(folder) if "eval/episodic_return" in row}


def test_it_scores_once_in_each_interval_and_at_the_end():
    train(*LONGER, "--gym-id=toy_envs:Counter-v0", '--env-kwargs={"length": 5, "reward": 2}', "--eval-interval=20")
    assert scored() == {24: 10, 40: 10, 56: 10} and logged("eval/episodic_length") == [5, 5, 5]
    assert plotted("eval/episodic_return") == [*scored().items()]
    assert torch.load("run/best.pt", weights_only=True)["meters"]["global_step"] == 56  # of equals, the latest


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (ppo, [*TINY, "--gym-id=toy_envs:GlobalDice-v0", "--total-timesteps=48"]),
        (ppo, [*TINY, "--gym-id=CartPole-v1", "--total-timesteps=48"]),
        (dqn_atari, [*tiny_dqn.TINY, "--noisy"]),
        (
            maml,
            [
                "--num-tasks",
                "2",
                "--num-envs",
                "2",
                "--max-episode-steps",
                "2",
                "--hidden-dim",
                "4",
                "--total-timesteps",
                "48",
            ],
        ),
    ],
)
def test_the_training_is_as_it_would_have_been(script, flags):
    script.main([*flags, "--run-dir=plain"])
    script.main([*flags, "--run-dir=run", "--eval-interval=8", "--eval-episodes=2"])
    assert same_weights("plain", "run") and checkpoint("plain")["envs"] == checkpoint()["envs"]
    assert len(scored()) >= 3 and not scored("plain") and not Path("plain/best.pt").exists()


def test_the_best_weights_stay_when_later_ones_are_worse(monkeypatch, capsys):
    pay = iter([1, 7, 3, 5, 2, 6, 9])  # for each score in turn
    made = []

    def make():
        made.append(next(pay) if len(made) >= 2 else 0)  # a run's own two environments come first
        return Counter(length=1, reward=made[-1])

    flags = ["--gym-id", register(monkeypatch, make), "--eval-interval=8", "--eval-episodes=1", "--no-anneal-lr"]
    train(*flags, "--total-timesteps=32")
    assert [*scored().values()] == [1, 7, 3, 5] and logged("eval/best_return") == [1, 7, 7, 7]
    assert "The best score was 7.00, at step 16" in capsys.readouterr().out
    best = Path("run/best.pt").read_bytes()
    made.clear()
    resume("--total-timesteps=48")
    assert logged("eval/best_return")[-2:] == [7, 7] and Path("run/best.pt").read_bytes() == best
    made.clear()
    resume("--total-timesteps=56")
    assert logged("eval/best_return")[-1] == 9 and Path("run/best.pt").read_bytes() != best
    resume("--total-timesteps=32")  # undoing the extensions brings the old best back
    assert Path("run/best.pt").read_bytes() == best


def test_best_is_the_agent_as_it_was_then(monkeypatch, capsys):
    flags = ["--gym-id", register(monkeypatch, Homing), "--no-anneal-lr", "--learning-rate=0.3", "--seed=3"]
    train(*flags, *LONGER, "--eval-interval=8", script=ppo)
    step = max(scored(), key=lambda step: (scored()[step], step))
    train(*flags, f"--total-timesteps={step}", folder="then", script=ppo)
    capsys.readouterr()
    for words in (["run", "--best"], ["then"], ["run"]):
        evaluate.main([*words, "--json", "--greedy"])
    best, then, latest = map(json.loads, capsys.readouterr().out.splitlines())
    assert best["global_step"] == step < 56 and best["best"] and not latest["best"]
    assert best["returns"] == then["returns"] != latest["returns"]
    assert torch.equal(load_policy("run", best=True).agent.actor[0].weight, load_policy("then").agent.actor[0].weight)
    with pytest.raises(SystemExit, match=r"then holds no best\.pt"):
        evaluate.main(["then", "--best"])


def test_it_can_be_turned_on_at_a_resume_and_an_endless_episode_is_cut_off(monkeypatch):
    train("--gym-id=toy_envs:Counter-v0", '--env-kwargs={"length": 1000000}', "--no-norm-obs")
    monkeypatch.setattr("rightnet.assistant.playing.scoring.LONGEST_IF_NONE_EVER_ENDED", 5)
    resume("--total-timesteps=24", "--eval-interval=8", "--eval-episodes=1")
    assert scored() == {24: 5} and logged("eval/cut_off") == [1]


def test_a_score_that_fails_does_not_end_the_run(monkeypatch, capsys):
    licences = [gym.make("CartPole-v1").unwrapped for _ in range(2)]
    train("--gym-id", register(monkeypatch, lambda: licences.pop()), "--eval-interval=8")
    assert "scoring at step 8 failed: IndexError" in capsys.readouterr().err and logged("global_step") == [8, 16]


def test_cqls_own_scores_choose_its_best():
    pytest.importorskip("minari")
    collect.main(["--gym-id", "Pendulum-v1", "--dataset-id", "random-v0", "--steps", "20"])
    flags = "--hidden-dim 8 --total-timesteps 6 --batch-size 4 --max-episode-steps 3 --eval-interval 2 --run-dir run"
    cql.main([*flags.split(), "--dataset-id=random-v0"])
    assert [*scored().values()] == logged("charts/episodic_return") and len(scored()) == 3
    assert torch.load("run/best.pt")["score"]["eval/episodic_return"] == max(scored().values())


def scores_by(monkeypatch, returns):
    """`returns` has a score for each count of episodes. The best weights, played again, get its entry "best"."""

    def play(self, weights, count):
        return [Episode(returns["best" if "score" in weights else count], 1, False)] * count

    monkeypatch.setattr(Scorer, "play", play)


def best():
    saved = torch.load("run/best.pt", weights_only=True)
    return saved["meters"]["global_step"], saved["score"]["eval/episodic_return"], saved["args"]["eval_episodes"]


@pytest.mark.parametrize(
    ("count", "returns", "expected"),
    [
        (1, {1: 9, 4: 3}, (16, 5, 4)),  # a lucky episode
        (1, {1: 9, 4: 6}, (32, 6, 4)),
        (8, {8: 4, "best": 3}, (32, 4, 8)),  # it was the old score that had luck
        (8, {8: 4, "best": 4.5}, (16, 5, 4)),
    ],
)
def test_the_best_is_replaced_only_on_as_many_episodes(count, returns, expected, monkeypatch):
    scores_by(monkeypatch, {4: 5})
    train("--eval-interval=16", "--eval-episodes=4")
    scores_by(monkeypatch, returns)
    resume("--total-timesteps=32", f"--eval-episodes={count}")
    assert best() == expected


@pytest.mark.parametrize("count", [1, 5])
def test_cql_measures_again_too(count, monkeypatch, capsys):
    prepared(cql).main([*tiny(cql), "--eval-episodes=3", "--run-dir=run"])
    before = best()
    monkeypatch.setattr("rightnet.assistant.playing.scoring.own_score", lambda row: {"eval/episodic_return": 1e9})
    cql.main(["--resume=run", "--total-timesteps=48", f"--eval-episodes={count}"])
    assert "failed" not in capsys.readouterr().err
    if count == 1:  # Pendulum pays nothing positive
        assert before[1] <= best()[1] < 0 and best()[2] == 3
    else:
        assert best()[1:] == (1e9, 5)
