"""`advise` on a task whose steps are too dear for PPO."""

import json
import shlex
from pathlib import Path

import pytest
from tiny_runs import read

from rightnet import sac_core
from rightnet.tools.advise import command, slow
from rightnet.tools.advise.survey import Survey
from rightnet.tools.sweep.plan import Task

SLOW_TASK = """
import time
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Task(CartPoleEnv):
    def step(self, action):
        time.sleep(0.006)
        return super().step(action)

gym.register("Slow-v0", Task, max_episode_steps=50)
"""


def seen(step_seconds=1.0):
    return Survey(step_seconds, 10, 20, 30, True, 20.0, 1.0, 40.0, True, False)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, True),
        ({"seen": seen(1e-4), "final_seconds": 1}, False),  # the time is short, but SAC would be slower still
        ({"final_seconds": 30_000}, False),
        ({"plan": {"rounds": [{}]}}, False),
        ({"given": {"ent_coef"}}, False),
        ({"gym_id": "popgym-MineSweeperEasy-v0"}, False),  # its actions are MultiDiscrete
    ],
)
def test_when_sac_is_tried(change, expected):
    case = {
        "gym_id": "CartPole-v1",
        "seen": seen(),
        "plan": {"rounds": []},
        "final_seconds": 90,
        "given": set(),
    } | change
    first = command.first_variant(Task(case.pop("gym_id"), [], ["ppo-1"]))
    assert slow.is_too_slow_for_ppo(first, **case) == expected


@pytest.mark.parametrize(
    ("sac", "ppo", "algorithm", "words"),
    [
        ([90, 80], [70, 30], "sac", "SAC scores 85.0 and PPO 50.0, and random play about 20.0. Use SAC: each of its 2"),
        ([30, 40], [70, 50], "ppo", "Use PPO: each of its 2"),
        ([30, 60], [70, 50], "sac", "cannot tell them apart"),
        ([30], [70], "sac", "cannot tell them apart"),
        ([], [70], "sac", "too short to compare"),
    ],
)
def test_the_verdict(sac, ppo, algorithm, words):
    advised, reason = slow.judge(seen(), 1024, sac, ppo)
    assert advised == algorithm and words in reason


@pytest.mark.long
def test_both_are_trained_and_one_is_advised(capsys):
    Path("slow_task.py").write_text(SLOW_TASK)
    words = shlex.split("--gym-id slow_task:Slow-v0 --minutes 5 --out runs -- --num-envs 4 --total-timesteps 512")
    assert command.main(words) == 0
    advice = read("advice", "runs/report")
    settings = [json.loads(Path("runs", run, "config.json").read_text()) for run in advice["finals"]]
    assert [x["script"] for x in settings] == ["sac_core"] * 2 + ["ppo_lstm"] * 2
    assert {x["args"]["total_timesteps"] for x in settings} == {512}
    assert ("sac_core" in advice["command"]) == (advice["algorithm"] == "sac")
    assert "After 512 steps, SAC scores" in capsys.readouterr().out
    assert "After 512 steps" in Path("runs/report/index.html").read_text()
    updates = sac_core.load_checkpoint(Path("runs", advice["finals"][0]))["meters"]["updates"]
    assert updates >= 512 - 4 * 63  # from the step that gives each of the four tapes a whole stretch
    assert command.main(words) == 0  # from the stored runs
    assert read("advice", "runs/report")["finals"] == advice["finals"]
