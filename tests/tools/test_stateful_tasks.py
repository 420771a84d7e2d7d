"""The tools on tasks that allow one open instance, have their episodes in an order, count, or change their process."""

import json
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

import minari
import numpy as np
import pytest
import tiny_dqn
import torch
from further_runs import tiny
from meddling_tasks import write_task
from stateful_tasks import Course, Plain, SharedCases
from tiny_runs import SUPPORT, TINY, checkpoint, logged, read, same_weights, train

from rightnet import apex_dqn, cql, dqn_atari, dreamer, impala, ppo, sac
from rightnet.assistant.playing.policy import load_policy
from rightnet.tools.deploy import command as deploy
from rightnet.tools.play import collect, evaluate, look_back
from rightnet.tools.sweep import warm
from rightnet.tools.sweep.flags import split_flags
from rightnet.tools.sweep.jobs import find_job, latest_step
from rightnet.tools.sweep.plan import Task, resolve
from rightnet.tools.sweep.queue import Queue

RIG = ["--gym-id=StatefulRig-v0", "--num-envs=1"]
BOX = '--env-kwargs={"box": true}'


@pytest.fixture(autouse=True)
def nothing_open():
    Plain.open_now.clear()
    Plain.most_open[0] = Course.taken = SharedCases.count = 0


@pytest.fixture
def score(capsys):
    def run(*flags):
        capsys.readouterr()
        Plain.most_open[0] = SharedCases.count = 0
        evaluate.main(["run", "--json", *flags])
        return json.loads(capsys.readouterr().out)

    return run


def collected(*flags):
    collect.main([*flags, "--dataset-id=toy-v0"])
    return list(minari.load_dataset("toy-v0"))


# ---- One open instance


def test_every_tool_plays_a_task_with_one_instance(score):
    train(*RIG, script=ppo)
    result = score("--video", "--look-back")
    assert result["returns"] == [3] * 10 and Path(result["video"]).exists()
    assert len(collected("run", "--steps=6")) == 2
    assert look_back.measure(Path("run"), episodes=2).unlimited == [3, 3]
    deploy.main(["run", "--episodes=2"])
    assert Path("policy.onnx").exists() and not Plain.open_now


@pytest.mark.parametrize(("script", "flags"), [(ppo, TINY), (sac, [*tiny(sac), BOX]), (dreamer, [*tiny(dreamer), BOX])])
def test_scores_and_films_borrow_the_runs_instance(script, flags, capsys):
    script.main([*flags, *RIG, "--total-timesteps=24", "--eval-interval=8", "--capture-video", "--run-dir=run"])
    assert logged("eval/episodic_return") == [3, 3, 3] and read("summary")["final_return"] == 3
    assert len(list(Path("run/videos").glob("step-*.mp4"))) >= 3
    assert "failed" not in capsys.readouterr().err and not Plain.open_now


def test_a_loan_links_no_two_episodes_in_the_replay_and_lets_episodes_end():
    flags = ['--env-kwargs={"length": 6}', "--total-timesteps=20", "--log-interval=4", "--eval-interval=4"]
    dqn_atari.main([*tiny_dqn.TINY, *RIG, *flags, "--save-replay", "--buffer-size=64", "--run-dir=run"])
    assert logged("eval/episodic_return") == [6, 6, 6]  # at steps 4, 12 and 20
    # The runs of linked frames: 4 steps and their last frame, a whole episode, 2 steps and their last, and so again.
    saved = checkpoint()["replay"]
    previous = saved["arrays"]["previous"][: saved["counts"]["written"]].numpy()
    assert np.flatnonzero(previous > 60).tolist()[:5] == [0, 5, 11, 14, 20]


@pytest.mark.parametrize("script", [impala, apex_dqn])
def test_an_actor_in_the_runs_process_takes_over_its_instance(script):
    script.main([*tiny(script), *RIG, "--run-dir=run"])
    assert read("summary")["final_return"] == 3 and not Plain.open_now


def test_cql_checks_and_scores_in_one_instance():
    collected("--gym-id=StatefulRig-v0", BOX, "--steps=12")
    cql.main([*RIG, "--dataset-id=toy-v0", "--hidden-dim=8", "--batch-size=4", "--total-timesteps=2", "--run-dir=run"])
    assert read("summary")["final_return"] == 3


# ---- Episodes in an order

ORDERS = [
    ("Cases", {}, range(20)),
    ("Cases", {"rewinds": True}, range(20)),
    ("Cases", {"counts_ends": True}, range(20)),
    ("Cases", {"repeats": 5}, np.repeat(range(4), 5)),
    ("NoisyCases", {}, range(20)),
    ("SharedCases", {}, range(20)),
]


@pytest.mark.parametrize(("name", "kwargs", "returns"), ORDERS)
def test_episodes_in_an_order_are_played_in_turn_from_the_first(score, name, kwargs, returns):
    train(f"--gym-id=Stateful{name}-v0", "--env-kwargs", json.dumps(kwargs), "--num-envs=4", script=ppo)
    assert score("--episodes=20")["returns"] == list(returns)
    SharedCases.count = 0
    assert [episode.rewards.sum() for episode in collected("run", "--steps=20")] == list(returns)


def test_scores_and_windows_meet_the_same_cases_each_time():
    train("--gym-id=StatefulCases-v0", "--eval-interval=8", "--eval-episodes=6")
    assert logged("eval/episodic_return") == [2.5, 2.5]
    record = look_back.measure(Path("run"), episodes=4)
    assert record.unlimited == record.windows[0].returns == [0, 1, 2, 3]


def test_cql_is_scored_on_as_many_cases_as_it_has_environments():
    collected("--gym-id=StatefulCases-v0", BOX, "--steps=8")
    flags = "--gym-id StatefulCases-v0 --dataset-id toy-v0 --hidden-dim 8 --batch-size 4 --total-timesteps 2"
    cql.main([*flags.split(), "--num-envs=4", "--run-dir=run"])
    assert np.diff(checkpoint()["envs"]["recent_returns"]).tolist() == [1, 1, 1]


def test_deploys_check_goes_through_the_cases(monkeypatch):
    train("--gym-id=StatefulCases-v0", '--env-kwargs={"rewinds": true}', script=ppo)
    paid, step = [], Plain.step
    monkeypatch.setattr(Plain, "step", lambda env, action: (paid.append(env.pay), step(env, action))[1])
    deploy.main(["run", "--episodes=5"])
    assert paid[-5:] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", ["Plain", "Still"])
def test_other_tasks_are_played_side_by_side_in_no_more_instances_than_the_run_had(score, name):
    train(f"--gym-id=Stateful{name}-v0", "--num-envs=4", script=ppo)
    assert (score()["ci95"], Plain.most_open) == ([3, 3], [4])
    assert (score("--num-envs=7")["episodes"], Plain.most_open) == (10, [7])


def test_fewer_instances_play_the_same_episodes_in_turns(score):
    task = "--gym-id=odd_actions:Crane-v0"
    train(task, "--num-envs=3", "--num-minibatches=1", script=ppo)
    in_turns, at_once = (score(task, "--greedy", "--episodes=20", *more) for more in ([], ["--num-envs=16"]))
    assert len(set(in_turns["returns"])) == 20
    assert sorted(in_turns["returns"]) == pytest.approx(sorted(at_once["returns"]), rel=1e-4)


# ---- Counters in the class


def test_scores_and_films_leave_a_curriculum_where_training_has_it():
    train("--gym-id=StatefulCourse-v0", script=ppo, folder="plain")
    Course.taken = 0
    train("--gym-id=StatefulCourse-v0", "--eval-interval=8", "--capture-video", script=ppo)
    assert Course.taken == 16 and same_weights("plain", "run") and len(logged("eval/episodic_return")) == 2


def course(steps):
    flags = split_flags(f"--num-envs 1 --num-steps 3 --num-minibatches 1 --total-timesteps {steps}".split())
    return resolve(Task("stateful_tasks:StatefulCourse-v0", flags, []), "ppo-1")


@pytest.fixture
def importable(monkeypatch, forked_children):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=":" if sys.platform != "win32" else ";")


@pytest.mark.parametrize("can_fork", {False, warm.CAN_FORK})
def test_each_short_run_of_advise_meets_a_fresh_task(importable, monkeypatch, can_fork):
    monkeypatch.setattr(warm, "CAN_FORK", can_fork)
    jobs = [find_job(course(3), seed, Path("runs")) for seed in (1, 2, 3)]
    with closing(warm.WarmPool([course(3)], 1, lambda job: 0)) as pool:
        Queue(pool).run(jobs)
    assert [read("summary", job.folder)["final_return"] for job in jobs] == [1 + 2 + 3] * 3


@pytest.mark.skipif(not warm.CAN_FORK, reason="it needs a fork")
def test_a_forked_run_saves_when_it_is_stopped(importable):
    job = find_job(course(3_000_000), 1, Path("runs"))
    job.folder.parent.mkdir(parents=True)
    with closing(warm.WarmPool([job.variant], 1, lambda job: 0)) as pool:
        worker = pool.start(job, 0)
        while not latest_step(job.folder):
            assert worker.poll() is None
            time.sleep(0.05)
        worker.stop()
        assert worker.poll(patience=None) == 128 + signal.SIGTERM
    assert read("summary", job.folder)["status"] == "interrupted"


# ---- Changes to the process


def test_a_task_that_moves_and_changes_torch_misplaces_no_output(score, monkeypatch):
    home = Path.cwd()
    monkeypatch.setenv("MINARI_DATASETS_PATH", "data")
    change = "os.chdir(tempfile.mkdtemp(dir=IMPORTED_IN)); torch.set_default_dtype(torch.float64)"
    task = f"--gym-id={write_task('constructor', change, check='os.getcwd() != IMPORTED_IN')}"
    train(task, script=ppo)
    assert (home / score(task, "--video", "--look-back")["video"]).exists() and (home / "run/look_back.json").exists()
    collected("run", task, "--steps=3")
    deploy.main(["run", task, "--episodes=1"])
    assert Path.cwd() == home and (home / "data/toy-v0").exists() and (home / "policy.onnx").exists()


def test_a_policy_plays_in_a_program_that_has_changed_torch():
    train("--gym-id=Pendulum-v1")
    expected = load_policy("run").act(np.ones(3), greedy=True)
    torch.set_default_dtype(torch.float64)  # as importing a task may
    try:
        assert load_policy("run").act(np.ones(3), greedy=True) == expected
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
