"""Every architecture trains, exactly, on every suite; and every script does so alone."""

import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from architectures import ARCHITECTURES, ONE_PER_SCRIPT
from platforms import needs
from tiny_runs import ALONE, ROOT, TASKS, TINY, make_envs, read, spawn, train

SHORT_EPISODES = ["--max-episode-steps", "3"]  # so that they end inside rollouts and reach across them


def assert_trained(folder="run"):
    summary = read("summary", folder)
    assert (summary["status"], summary["global_step"], summary["episodes"]) == ("finished", 16, 4)
    assert summary["max_logprob_drift"] < 1e-3


@pytest.mark.parametrize("gym_id", TASKS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_on_every_suite(name, gym_id):
    script, flags = ARCHITECTURES[name]
    train("--gym-id", gym_id, *SHORT_EPISODES, *flags, script=script)
    assert_trained()


@pytest.mark.parametrize("name", ONE_PER_SCRIPT)
def test_a_script_trains_alone_beside_a_users_envs_package(name):
    script = Path(shutil.copy(ARCHITECTURES[name][0].__file__, ".")).name
    Path("envs").mkdir()
    Path("envs/__init__.py").write_text("raise RuntimeError('this package is not for rightnet to import')")
    usual = TASKS if name == "lstm" else TASKS[-1:]  # the scripts have the same plumbing and the same encoder
    tasks = " ".join([*usual, "TMaze-v0"])
    _, err = spawn(*TINY, *SHORT_EPISODES, program=[sys.executable, "-c", ALONE, script, tasks]).communicate()
    assert err.endswith("rightnet's own tasks need its envs/ folder\n"), err
    for number in range(len(usual)):
        assert_trained(str(number))
        assert read("config", str(number))["backend"]["network"] == "torch"


def test_a_users_envs_package_and_ours_work_together():
    Path("envs").mkdir()
    Path("envs/__init__.py").write_text("import gymnasium\ngymnasium.register('Mine-v0', 'toy_envs:Counter')")
    code = ALONE.replace('sys.modules["rightnet"] = None', "")
    program = [sys.executable, "-c", code, ROOT / "ppo.py", "TMaze-v0 envs:Mine-v0"]
    process = spawn(*TINY, *SHORT_EPISODES, program=program)
    _, err = process.communicate()
    assert process.returncode == 0, err
    assert_trained("0")
    assert_trained("1")


@pytest.mark.parametrize(
    "gym_id",
    [
        pytest.param("popgym-RepeatPreviousEasy-v0", marks=needs("popgym")),
        pytest.param("popgym-BattleshipEasy-v0", marks=needs("popgym")),
        pytest.param("VizdoomBasic-v1", marks=needs("vizdoom")),
        pytest.param("dm_control/reacher-easy-v0", marks=needs("dm_control")),
    ],
)
def test_an_extra_trains_from_its_id_alone(gym_id):
    script, flags = ARCHITECTURES["gtrxl"]
    train("--gym-id", gym_id, *SHORT_EPISODES, *flags, script=script)
    assert read("summary")["episodes"] >= 4 and read("summary")["max_logprob_drift"] < 1e-3


@needs("vizdoom")
def test_doom_is_seen_small_and_four_tics_at_a_time():
    envs = make_envs("--gym-id", "VizdoomBasic-v1", "--no-norm-reward", "--num-envs", 1)
    with closing(envs.vector):
        assert envs.shapes["image0"] == (60, 80, 1)
        assert envs.step(torch.zeros(1, 1))[0].item() == -4  # standing still costs 1 a tic


def test_mujoco_warns_once_for_all_environments_and_leaves_no_log():
    process = spawn("--gym-id", "HalfCheetah-v5", *SHORT_EPISODES)
    _, err = process.communicate()
    assert process.returncode == 0 and err.count("settotalmass") == 1, err
    assert not Path("MUJOCO_LOG.TXT").exists()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium_robotics", None)
    with pytest.raises(SystemExit, match="pip install gymnasium_robotics"):
        train("--gym-id", "PointMaze_UMaze-v3")
