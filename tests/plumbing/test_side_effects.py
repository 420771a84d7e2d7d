"""A task may change its process, and draw from its spaces."""

import importlib
import os
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from meddling_tasks import write_task
from tiny_runs import TINY, checkpoint, lone_copy, make_envs, read, resume, same_weights, train

from rightnet import ppo_lstm
from rightnet.plumbing.surroundings import USUAL_DEFAULTS, change_process, seed_torch
from rightnet.plumbing.tasks import Task

PLACES = ["import", "constructor", "reset", "step"]
DEFAULTS = (
    "torch.set_default_dtype(torch.float64); torch.set_default_device('meta'); torch.set_grad_enabled(False); "
    "torch.set_num_threads(3); torch.manual_seed(1)"  # the run's own seed
)
HAS_TYPES = "torch.ones(1).dtype == torch.float64 and torch.ones(1).is_meta"
HAS_DEFAULTS = f"{HAS_TYPES} and not torch.is_grad_enabled()"  # in a step, gradients are off anyway
MOVE = "self.home = tempfile.mkdtemp(prefix='scratch', dir=IMPORTED_IN); os.chdir(self.home)"
HAS_MOVED = "os.getcwd() == self.home"


@pytest.fixture(autouse=True)
def usual_defaults():
    yield
    change_process(USUAL_DEFAULTS)


@pytest.mark.parametrize("is_alone", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_task_keeps_its_defaults_of_torch_and_the_run_is_the_same(place, is_alone, monkeypatch):
    if is_alone:
        lone_copy(monkeypatch)
    train("--gym-id", write_task(), folder="plain")
    train("--gym-id", write_task(place, DEFAULTS, HAS_TYPES if place == "step" else HAS_DEFAULTS))
    assert same_weights("plain", "run")
    assert torch.equal(checkpoint()["rng"]["cpu"], checkpoint("plain")["rng"]["cpu"])
    assert (read("config")["threads"], torch.get_num_threads()) == (1, 1)
    assert change_process(USUAL_DEFAULTS) == {}


def test_a_program_may_import_such_a_task_itself(monkeypatch):
    train("--gym-id", write_task(), folder="plain")
    task = write_task("import", DEFAULTS, HAS_DEFAULTS)
    monkeypatch.syspath_prepend(os.getcwd())
    importlib.import_module(task.partition(":")[0])
    ppo_lstm.train(ppo_lstm.parse_args([*TINY, "--gym-id", task, "--run-dir", "run"]))
    assert change_process(USUAL_DEFAULTS) == {
        "dtype": torch.float64,
        "device": torch.device("meta"),
        "gradients": False,
    }
    assert same_weights("plain", "run")


def test_the_mark_on_the_seed_changes_no_draw():
    torch.manual_seed(7)
    expected = torch.randn(100)
    seed_torch(7)
    assert torch.initial_seed() != 7
    assert torch.equal(torch.randn(100), expected)


@pytest.mark.parametrize("is_alone", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_task_keeps_its_directory_and_the_run_lands_where_it_was_asked_for(place, is_alone, monkeypatch, tmp_path):
    if is_alone:
        lone_copy(monkeypatch)
    # Which environment has moved in a step is not known until they have directories of their own.
    task = write_task(place, MOVE, "'scratch' in os.getcwd()" if place == "step" else HAS_MOVED)
    ppo_lstm.main([*TINY, "--gym-id", task])
    (folder,) = (tmp_path / "runs").iterdir()
    resume("--gym-id", task, "--total-timesteps", 32, folder=os.path.relpath(folder))
    assert read("summary", folder)["global_step"] == 32
    assert Path.cwd() == tmp_path
    assert not list(tmp_path.glob("scratch*/*"))


def test_scores_films_and_a_source_of_weights_are_where_the_command_was_given(tmp_path):
    task = write_task("constructor", MOVE, HAS_MOVED)
    train("--gym-id", task, folder="source")
    train("--gym-id", task, "--init-from", "source", "--eval-interval", 8, "--capture-video")
    assert (tmp_path / "run/best.pt").exists()
    assert list(tmp_path.glob("run/videos/*.mp4"))


def test_a_task_may_delete_its_directory(tmp_path):
    train("--gym-id", write_task("reset", f"{MOVE}; os.rmdir(self.home)"))
    assert read("summary", tmp_path / "run")["status"] == "finished"


@pytest.mark.parametrize("place", ["import", "constructor"])
def test_workers_keep_their_directories_and_defaults(place, forked_children):
    task = write_task(place, f"{MOVE}; {DEFAULTS}", f"{HAS_MOVED} and {HAS_DEFAULTS}")
    train("--gym-id", write_task(), "--num-envs", 4, folder="plain")
    train("--gym-id", task, "--num-envs", 4, "--env-workers", 2)
    assert same_weights("plain", "run")


DRAW = "self.observation_space.sample()[0]"
OWN_SPACE = "self.observation_space = gym.spaces.Box(-1, 1, (1,))"


@pytest.mark.parametrize("change", [OWN_SPACE, "pass"], ids=["own", "of the class"])
def test_draws_from_a_space_repeat_with_any_workers_and_after_a_resume(change, forked_children):
    task = write_task("constructor", change, draw=DRAW)
    train("--gym-id", task, "--num-envs", 4, folder="here")
    train("--gym-id", task, "--num-envs", 4, "--env-workers", 2)
    assert same_weights("here", "run")
    shutil.copytree("here", "again")
    for folder in ("here", "again"):
        resume("--gym-id", task, "--total-timesteps", 48, folder=folder)
    assert same_weights("here", "again")


@pytest.mark.parametrize("change", [OWN_SPACE, "pass"], ids=["own", "of the class"])
def test_each_environment_and_each_seed_draws_otherwise(change):
    task = write_task("constructor", change, draw=DRAW)
    drawn = [[env.obs[0] for env in make_envs("--gym-id", task, "--seed", seed).vector.envs] for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1]
    assert len({*drawn[0], *drawn[2]}) == 4


def test_the_spaces_of_each_wrapper_are_seeded_apart():
    def draws():
        inner = gym.make("Pendulum-v1")
        middle = gym.wrappers.RescaleAction(inner, np.float32(-2), np.float32(2))
        outer = gym.wrappers.RescaleAction(middle, np.float32(-2), np.float32(2))
        Task(outer).reset(seed=3)
        return [env.action_space.sample()[0] for env in (inner, middle, outer)]

    assert draws() == draws()
    assert len(set(draws())) == 3
