"""Whole sweeps on this machine, with real processes and real signals."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from made_up_runs import markdown, results
from platforms import needs_signals
from sweeps import finish, held, is_alive, run_folders, start, sweep_command, wait_until
from tiny_runs import contents, logged, read

pytestmark = needs_signals


def test_a_failing_run_stops_no_other_and_finished_runs_are_skipped():
    command = sweep_command("--archs ppo-1 trxl --seeds 1 2 --jobs 2", broken_seed=1)
    output = finish(start(command), status=1)
    logs = re.findall(r"seed 1: RuntimeError: the simulator blew up\n  its log: (.*)", output)
    assert ["Traceback" in Path(log).read_text() for log in logs] == [True, True]
    assert [(row["architecture"], row["seeds"]) for row in results()] == [("ppo-1", "1"), ("trxl", "1")]
    assert markdown().count("failed at step 0") == 2
    for name, record in read("sweep", "runs").items():
        assert read("summary", f"runs/{name}-seed-2")["parameters"] == record["parameters"]
        assert abs(record["parameters"] / record["target_parameters"] - 1) <= 0.05

    before = [contents(folder) for folder in run_folders()]
    assert "2 runs: 2 finished" in finish(start(sweep_command("--archs ppo-1 trxl --seeds 2", broken_seed=1)))
    assert [contents(folder) for folder in run_folders()] == before


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_stopped_sweep_leaves_no_orphans_and_goes_on(name):
    number = signal.Signals[name]
    Path("hold").touch()
    command = sweep_command("--seeds 1 2 3 --jobs 2" if number == signal.SIGINT else "--seeds 1 2 --jobs 2")
    process = start(command)
    try:
        wait_until(lambda: len(held()) == 2)
        os.killpg(process.pid, number)
        finish(process, status=130 if number == signal.SIGINT else -number)
        wait_until(lambda: not any(map(is_alive, held())), seconds=0 if number == signal.SIGINT else 60)
    finally:
        process.kill()
    assert [read("summary", folder)["status"] for folder in run_folders()] == ["interrupted"] * 2
    if number == signal.SIGINT:
        Path("hold").unlink()
        assert "0 finished, 2 to resume, 1 new" in finish(start(command))
        assert [logged("global_step", folder) for folder in run_folders()] == [list(range(8, 401, 8))] * 3
        assert results()[0]["seeds"] == "3"


def test_a_second_ctrl_c_does_not_wait_and_a_second_sweep_is_refused():
    Path("hold").touch()
    command = sweep_command("--seeds 1", "--num-steps 1000 --total-timesteps 1e4")  # an update would take minutes
    process = start(command)
    try:
        wait_until(held)
        assert "another sweep is running" in finish(start(command), status=1)
        process.send_signal(signal.SIGINT)
        assert any("Stopping" in line for line in process.stdout)
        process.send_signal(signal.SIGINT)
        finish(process, status=130)
    finally:
        process.kill()
    assert not is_alive(held()[0])


def test_tuning_runs_choose_the_rate_and_stay_out_of_the_report():
    output = finish(start(sweep_command("--seeds 1 --learning-rates 1e18 1e-3 --tuning-seeds 7")), status=1)
    assert "non-finite" in output
    (reported,) = run_folders()
    assert [read("config", reported)["args"][name] for name in ("learning_rate", "seed")] == [1e-3, 1]
    assert [read("config", folder)["args"]["seed"] for folder in run_folders("runs/rate-tuning")] == [7, 7]
    (record,) = read("sweep", "runs").values()
    assert (record["learning_rate"], record["tuning_scores"]["1e+18"]) == (1e-3, None)
    assert results()[0]["seeds"] == "1"


def test_a_shell_can_run_the_dry_runs_lines():
    name = "it's $(touch${IFS}gotcha);\n*"
    command = [*sweep_command("--seeds 1 --dry-run"), "--exp-name", name]
    (line,) = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    subprocess.run(["bash", "-c", line], check=True)
    assert read("config", run_folders()[0])["args"]["exp_name"] == name
    assert not Path("gotcha").exists()
    assert subprocess.run(command, capture_output=True, check=True).stdout == b""
