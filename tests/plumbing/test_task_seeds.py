"""Tasks that draw their problem in their constructor, as Knapsack-v0 of or-gymnasium does."""

import json

import pytest
from tiny_runs import read, train

from rightnet import dqn_atari, ppo
from rightnet.scripts.policy import load_policy
from rightnet.tools.play import evaluate

SOURCES = ["np_random", "default_rng", "space", "numpy", "python"]


def raffle(source):
    return ["--gym-id=raffle:Raffle-v0", f"--env-kwargs={json.dumps({'source': source})}"]


@pytest.fixture
def returns(capsys):
    def play(*flags):
        capsys.readouterr()
        evaluate.main(["run", "--gym-id=raffle:Raffle-v0", "--episodes=4", "--json", *flags])
        return json.loads(capsys.readouterr().out)["returns"]

    return play


@pytest.mark.parametrize("source", SOURCES)
def test_a_resume_and_the_tools_meet_the_problem_of_the_run(source, returns):
    flags = ["--num-envs=1", "--buffer-size=99", "--total-timesteps=8", "--seed=5", "--run-dir=run"]
    dqn_atari.main([*raffle(source), *flags])
    prize = read("summary")["final_return"]
    dqn_atari.main(["--resume=run", raffle(source)[0], "--total-timesteps=16"])
    assert read("summary")["final_return"] == pytest.approx(prize)
    assert returns() == returns("--seed=7") == pytest.approx([prize] * 4)
    assert load_policy("run", gym_id="raffle:Raffle-v0").make_env().unwrapped.prize == pytest.approx(prize)
    assert returns("--task-seed=6")[0] != pytest.approx(prize)


def test_each_environment_has_its_own_problem_and_the_task_seed_alone_fixes_them():
    def prizes(*flags):
        envs = ppo.set_up(ppo.parse_args([*raffle("np_random"), "--num-envs=4", *flags]))
        tasks = [task.unwrapped for task in envs.vector.envs]
        return [task.prize for task in tasks], [task.own.random() for task in tasks]

    (first, draws), (second, other_draws) = prizes("--seed=1"), prizes("--seed=2", "--task-seed=1")
    assert first == second != prizes("--seed=2")[0] and len(set(first)) == 4
    assert draws == prizes("--seed=1")[1] and len({*draws, *other_draws}) == 8


def test_workers_build_the_same_problems():
    train(*raffle("default_rng"), script=ppo)
    train(*raffle("default_rng"), "--env-workers=2", script=ppo, folder="apart")
    assert read("summary")["final_return"] == read("summary", "apart")["final_return"]
