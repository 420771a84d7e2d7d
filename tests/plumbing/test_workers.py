"""--env-workers. The oracle of a run with workers is the same run without."""

import json
import multiprocessing
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import worker_tasks
from tiny_runs import checkpoint, logged, read, resume, same_weights, spawn, train

from rightnet import impala, maml
from rightnet.assistant.workers import generators

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

forked = pytest.mark.usefixtures("forked_children")


def noisy(workers, **kwargs):
    task = ["--gym-id", "worker_tasks:Noisy-v0", "--env-kwargs", json.dumps(kwargs), "--num-envs=4"]
    return [*task, "--total-timesteps=96", "--save-interval=2", f"--env-workers={workers}"]


def pids(kind="pid"):
    return {int(path.name.partition("-")[2]) for path in Path().glob(f"{kind}-*")}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@forked
def test_the_result_is_the_same_for_any_number_of_workers(capsys):
    train(*noisy(3, drags=True), folder="three")
    assert len(pids()) == 3 and os.getpid() not in pids()
    assert pids("closed") == pids() and not multiprocessing.active_children()
    assert "Python environments in 3 workers" in (said := capsys.readouterr().out) and "from action_masks()" in said
    train(*noisy(0, drags=True), folder="none")
    assert same_weights("three", "none")
    for tag in ("charts/episodic_return", "charts/luck"):
        assert logged(tag, "three") == logged(tag, "none") != []
    resume("--total-timesteps=128", "--env-workers=0", folder="three")
    resume("--total-timesteps=128", "--env-workers=1", folder="none")
    assert same_weights("three", "none")


@pytest.mark.parametrize(
    "task", ["MiniGrid-MemoryS7-v0 --minigrid-obs pixels", "Hopper-v5 --total-timesteps 128"], ids=lambda x: x[:8]
)
@forked
def test_a_suite_s_task_is_the_same_in_workers(task):
    train("--gym-id", *task.split(), folder="here")
    train("--gym-id", *task.split(), "--env-workers=1", folder="there")
    assert same_weights("here", "there")


@forked
def test_maml_sets_its_tasks_in_the_workers():
    flags = "--gym-id PointGoal-v0 --num-tasks 2 --num-envs 2 --max-episode-steps 5 --total-timesteps 80"
    maml.main([*flags.split(), "--run-dir=here"])
    maml.main([*flags.split(), "--run-dir=there", "--env-workers=2"])
    assert same_weights("here", "there")


def test_each_environment_has_streams_of_its_own_and_leaves_the_process_s_alone():
    envs = [generators.OwnGenerators(worker_tasks.Noisy()) for _ in range(2)]

    def play(order):
        seen = [[env.reset(seed=seed)[0][1:]] for seed, env in enumerate(envs)]
        for index in order:
            seen[index].append(envs[index].step((envs[index].unwrapped.t + 1) % 3)[0][1:])
        return np.array(seen)

    def draw():
        return np.random.random(), random.random(), torch.rand(()).item()

    before = generators.shared_states()
    in_turn, one_by_one = map(generators.keeping_shared(play), ([0, 1, 0, 1], [1, 1, 0, 0]))
    after = draw()
    assert np.array_equal(in_turn, one_by_one) and len(np.unique(in_turn)) == in_turn.size
    generators.set_shared_states(before)
    assert draw() == after


@pytest.mark.parametrize(("fault", "kind", "words"), [("raises", KeyError, "valve"), ("awkward", RuntimeError, "pump")])
@forked
def test_an_exception_keeps_its_traceback(fault, kind, words):
    with pytest.raises(kind, match=words) as caught:
        train(*noisy(1, fault=fault, at=14))
    shown = "".join(traceback.format_exception(caught.value))
    assert "worker_tasks.py" in shown and "in fail" in shown
    assert read("summary")["status"] == "failed" and not multiprocessing.active_children()


@forked
def test_a_mistake_is_explained_as_without_workers():
    messages = set()
    for workers in (0, 1):
        with pytest.raises(SystemExit, match="old Gym API") as caught:
            train(*noisy(workers, fault="old", at=1), folder=str(workers))
        messages.add(str(caught.value))
    assert len(messages) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (noisy(1, colour=1), "--env-kwargs .* does not suit"),
        (["--gym-id=worker_tasks:TheOne-v0", "--env-workers=1"], "gives the same Noisy object"),
        (["--num-envs=1e5", "--total-timesteps=1e6", "--env-workers=1e5"], "needs at least 15,000.0 GB"),
        (["--env-workers=-1"], "--env-workers -1 is out of range"),
    ],
)
@forked
def test_what_cannot_be_built_is_refused(flags, message):
    with pytest.raises(SystemExit, match=message):
        train(*flags)
    assert not Path("run").exists() and not multiprocessing.active_children()


def test_a_script_with_actors_names_its_own_flag():
    with pytest.raises(SystemExit, match="--num-actors"):
        impala.main(["--num-actors=0", "--env-workers=2"])


@forked
def test_a_dead_worker_fails_the_run_and_its_checkpoint_goes_on():
    with pytest.raises(SystemExit, match=r"environment worker 0 died \(exit status 3\)"):
        train(*noisy(2, fault="dies", at=18))
    assert read("summary")["status"] == "failed" and checkpoint()["meters"]["global_step"] == 64
    assert not multiprocessing.active_children()
    resume("--env-workers=0")
    assert read("summary")["status"] == "finished"


def test_a_task_registered_at_run_time_is_sent_and_a_change_that_is_not_is_named(monkeypatch, capsys):
    monkeypatch.setitem(gym.registry, "Late-v0", gym.envs.registration.EnvSpec("Late-v0", worker_tasks.Noisy))
    monkeypatch.setattr(worker_tasks, "PAY", 2.0)
    monkeypatch.setattr(worker_tasks, "WIND", np.ones(2))
    train("--gym-id=Late-v0", "--env-workers=1")
    assert "differ from this process's: worker_tasks.PAY, worker_tasks.WIND" in capsys.readouterr().err


@forked
def test_what_constructors_share_is_kept_by_one_worker_and_named_for_two(monkeypatch, capsys):
    for workers in (0, 1, 2):
        monkeypatch.setattr(worker_tasks, "LEVELS", np.random.default_rng(0))
        train("--gym-id=worker_tasks:Levelled-v0", f"--env-workers={workers}", folder=str(workers))
        assert ("changes worker_tasks.LEVELS" in capsys.readouterr().err) == (workers == 2)
    assert same_weights("0", "1")


@on_linux
def test_ctrl_c_reaches_the_workers_too_and_the_run_still_saves():
    process = spawn(*noisy(2, seconds=0.01), "--total-timesteps=1e6", start_new_session=True)
    wait_for(lambda: Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size)
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "Traceback" not in errors
    assert checkpoint()["meters"]["global_step"] == read("summary")["global_step"] > 0
    assert pids("closed") == pids() and not any(map(is_running, pids()))


@on_linux
def test_no_worker_outlives_a_killed_run_even_in_a_call_that_holds_the_gil():
    process = spawn(*noisy(2, fault="holds the GIL", at=6))
    wait_for(Path("failing").exists)
    assert len(pids()) == 2 and all(map(is_running, pids()))
    process.kill()
    process.communicate(timeout=60)
    wait_for(lambda: not any(map(is_running, pids())))


def test_a_slow_task_is_told_of_the_flag_once_and_a_fast_one_is_not(capsys):
    train(*noisy(0, seconds=0.04), "--no-save-model", folder="slow")
    assert capsys.readouterr().out.count("--env-workers") == 1
    train("--env-backend=python", "--total-timesteps=800", folder="fast")
    assert "--env-workers" not in capsys.readouterr().out


def test_a_task_that_takes_up_torch_s_generator_late_is_noticed_and_leaves_the_agent_s_alone(monkeypatch):
    monkeypatch.setattr(generators, "WATCHED_STEPS", 2)
    task, drawn, notices = gym.make("CartPole-v1").unwrapped, [], []
    task.step = lambda draws: drawn.append(torch.rand(()).item()) if draws else None
    generators.keeping_shared((env := generators.OwnGenerators(task)).reset)(seed=0)
    step, before = generators.SparingStep(env.step, [env], lambda: notices.append(len(drawn))), torch.get_rng_state()
    for draws in (False, False, False, True, True, True):
        step(draws)
    assert notices == [1] and len(set(drawn)) == 3 and torch.equal(torch.get_rng_state(), before)
