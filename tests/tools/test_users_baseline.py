"""--baseline: a policy of the user's, or a score, beside the trained agents."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from made_up_runs import make_runs, markdown, results, write_report

from rightnet import ppo
from rightnet.stored.runs import Baseline
from rightnet.stored.usage import UsageError
from rightnet.tools.play.baseline import measure_baseline
from rightnet.tools.report.baselines import against_baseline
from rightnet.tools.sweep.options import parse_options

RULES = """
import gymnasium as gym

class Wages(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        self.day = 0
        return 0, {}

    def step(self, action):
        self.day += 1
        return self.day, 100.0 * action, self.day == 3, False, {}

gym.register("Wages-v0", Wages)

def echo(obs):
    return obs

def counting():
    numbers = iter([2, 4, 6])
    return lambda obs: next(numbers)

def greedy(obs):
    return 9

def wrong(obs):
    return obs.size_of_order
"""


@pytest.fixture
def score(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("rules.py").write_text(RULES)
    yield lambda name: measure_baseline(name, ppo, ppo.parse_args(["--gym-id", "rules:Wages-v0"]))
    sys.modules.pop("rules", None)
    gym.registry.pop("Wages-v0", None)


def test_a_policy_plays_in_the_tasks_own_terms_and_a_factory_is_called_for_each_episode(score):
    assert score("rules:echo").mean == 100 * (0 + 1 + 2)
    assert score("rules:counting").mean == 100 * (2 + 4 + 6)


@pytest.mark.parametrize(
    ("name", "cause"), [("rules:wrong", "size_of_order.* of rules.py"), ("rules:ehco", "ehco"), ("no:f", "'no'")]
)
def test_a_policy_that_fails_is_named_with_its_error(score, name, cause):
    with pytest.raises(UsageError, match=f"--baseline {name} .*{cause}"):
        score(name)


def test_a_choice_that_the_task_lacks_is_not_scored(score):
    with pytest.raises(UsageError, match=r"the action 9, which is not in Discrete\(9\)"):
        score("rules:greedy")


@pytest.mark.parametrize("word", ["nan", "inf", "rules.py:echo", "rules"])
def test_what_is_neither_a_score_nor_a_policy_is_refused(word, capsys):
    with pytest.raises(SystemExit):
        parse_options(["--gym-id", "CartPole-v1", "--baseline", word])
    assert "is no number" in capsys.readouterr().err


def test_a_cost_is_a_score_and_no_flag():
    assert parse_options(["--gym-id", "CartPole-v1", "--baseline", "-749.5"])[0].baseline == -749.5


def test_the_gap_allows_for_the_baselines_own_error():
    """The seeds' margin is 4.303 / √3 = 2.484, and the baseline's is 1.962 × 2."""
    said = against_baseline(Baseline(110, "rules:echo", 2, 1000), {"gru": np.array([99.0, 100, 101])})
    assert said == "Your baseline, rules:echo, scores 110 (106 to 114): gru is behind by 10.0 (5.36 to 14.6)."


def test_the_report_shows_it_in_words_and_in_its_tables():
    make_runs("gru", [99, 100, 101], config={"baseline": {"return": 90}})
    write_report()
    assert "Your baseline is 90.0: gru is ahead by 10.0 (7.52 to 12.5)." in markdown()
    assert "| baseline | 90.0 |" in markdown() and float(results()[0]["baseline"]) == 90
