"""Whole sweeps on this machine, with real processes and real signals."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from made_up_runs import markdown, results
from platforms import needs_signals
from sweeps import finish, held, is_alive, run_folders, start, sweep_command, sweep_words, train_here, wait_until
from tiny_runs import contents, logged, read

from rightnet.tools.sweep import command as sweep
from rightnet.tools.sweep.warm import WarmPool

pytestmark = [needs_signals, pytest.mark.usefixtures("forked_children")]


@pytest.fixture(autouse=True)
def forget_the_users_task(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)
    gym.registry.pop("Task-v0", None)


def test_a_failing_run_stops_no_other_and_finished_runs_are_skipped(capsys):
    assert sweep.main(sweep_words("--seeds 1 2 --jobs 1", broken_seed=1)) == 1
    (log,) = re.findall(r"seed 1: RuntimeError: the simulator blew up\n  its log: (.*)", capsys.readouterr().err)
    assert "Traceback" in Path(log).read_text()
    assert [(row["architecture"], row["seeds"]) for row in results()] == [("ppo-1", "1")]
    assert markdown().count("failed at step 0") == 1
    ((name, record),) = read("sweep", "runs").items()
    assert read("summary", f"runs/{name}-seed-2")["parameters"] == record["parameters"]
    assert abs(record["parameters"] / record["target_parameters"] - 1) <= 0.05

    before = [contents(folder) for folder in run_folders()]
    assert sweep.main(sweep_words("--seeds 2", broken_seed=1)) == 0
    assert "1 runs: 1 finished" in capsys.readouterr().err
    assert [contents(folder) for folder in run_folders()] == before


def test_a_stopped_sweep_leaves_no_orphans_and_goes_on(monkeypatch, capsys):
    Path("hold").touch()
    process = start(sweep_command("--seeds 1 2 3 --jobs 2"))
    try:
        wait_until(lambda: len(held()) == 2)
        os.killpg(process.pid, signal.SIGINT)
        finish(process, status=130)
    finally:
        process.kill()
    assert not any(map(is_alive, held()))
    assert [read("summary", folder)["status"] for folder in run_folders()] == ["interrupted"] * 2

    Path("hold").unlink()
    monkeypatch.setattr(WarmPool, "start", train_here)
    assert sweep.main(sweep_words("--seeds 1 2 3")) == 0
    assert "0 finished, 2 to resume, 1 new" in capsys.readouterr().err
    assert [logged("global_step", folder) for folder in run_folders()] == [list(range(8, 401, 8))] * 3
    assert results()[0]["seeds"] == "3"


def test_the_run_of_a_killed_sweep_saves_and_ends():
    Path("hold").touch()
    process = start(sweep_command("--seeds 1"))
    try:
        wait_until(held)
    finally:
        process.kill()
    finish(process, status=-signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, held())), seconds=60)
    assert [read("summary", folder)["status"] for folder in run_folders()] == ["interrupted"]


def test_a_second_ctrl_c_does_not_wait_and_a_second_sweep_is_refused():
    Path("hold").touch()
    words = "--seeds 1", "--num-steps 1000 --total-timesteps 1e4"  # an update would take minutes
    process = start(sweep_command(*words))
    try:
        wait_until(held)
        with pytest.raises(SystemExit, match="another sweep is running"):
            sweep.main(sweep_words(*words))
        process.send_signal(signal.SIGINT)
        assert any("Stopping" in line for line in process.stdout)
        process.send_signal(signal.SIGINT)
        finish(process, status=130)
    finally:
        process.kill()
    assert not is_alive(held()[0])


def test_tuning_runs_choose_the_rate_and_stay_out_of_the_report(monkeypatch, capsys):
    monkeypatch.setattr(WarmPool, "start", train_here)
    assert sweep.main(sweep_words("--seeds 1 --learning-rates 1e18 1e-3 --tuning-seeds 7")) == 1
    assert re.search("failed: .* seed 7: .*non-finite", capsys.readouterr().err)
    (reported,) = run_folders()
    assert [read("config", reported)["args"][name] for name in ("learning_rate", "seed")] == [1e-3, 1]
    assert [read("config", folder)["args"]["seed"] for folder in run_folders("runs/rate-tuning")] == [7, 7]
    (record,) = read("sweep", "runs").values()
    assert (record["learning_rate"], record["tuning_scores"]["1e+18"]) == (1e-3, None)
    assert results()[0]["seeds"] == "1"


def test_a_shell_can_run_the_dry_runs_lines(capsys):
    name = "it's $(touch${IFS}gotcha);\n*"
    words = [*sweep_words("--seeds 1 --dry-run"), "--exp-name", name]
    assert sweep.main(words) == 0
    (line,) = capsys.readouterr().out.splitlines()
    subprocess.run(["bash", "-c", line], check=True)
    assert read("config", run_folders()[0])["args"]["exp_name"] == name
    assert not Path("gotcha").exists()
    assert sweep.main(words) == 0
    assert capsys.readouterr().out == ""
