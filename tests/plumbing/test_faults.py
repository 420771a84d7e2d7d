"""Signals, full disks and broken environments. None may cost more than the steps since the last checkpoint."""

import shlex
import signal
import sys
from pathlib import Path

import pytest
from tiny_runs import TINY, checkpoint, contents, faulty, logged, plotted, read, resume, spawn, train
from toy_envs import Counter, register

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


def saved_step():
    return checkpoint()["meters"]["global_step"]


def assert_whole(folder="run"):
    assert read("summary", folder)["status"] == "finished" and not list(Path(folder).glob("*.tmp"))
    steps = [8, 16, 24, 32, 40, 48]
    assert logged("global_step", folder) == [step for step, _ in plotted("charts/SPS", folder)] == steps


def spawn_waiting(update, *flags):
    """A real run that is held inside `update` until its standard input closes."""
    process = spawn(*faulty("wait", update), *flags)
    assert "waiting\n" in process.stdout, process.stderr.read()
    return process


def spawn_after(code, *flags):
    """A real process that runs `code`, and then the script with these flags."""
    script = f"import os, resource, signal\nfrom rightnet import ppo_lstm\n{code}\nppo_lstm.main()"
    return spawn(*flags, program=[sys.executable, "-B", "-c", script])


def test_sigterm_saves_and_prints_a_command_that_resumes_from_anywhere():
    process = spawn_waiting(3, "--run-dir", folder := "it's a run")
    process.terminate()
    _, err = process.communicate()
    assert process.returncode == 143 and "Traceback" not in err
    assert (read("summary", folder)["status"], read("summary", folder)["global_step"]) == ("interrupted", 24)
    Path("elsewhere").mkdir()
    Path("elsewhere/struck").touch()
    out, _ = spawn(program=shlex.split(err.splitlines()[-1]), cwd="elsewhere").communicate()
    assert "from step 24" in out
    assert_whole(folder)


def test_ctrl_c_saves_though_it_also_ends_the_reader_of_the_output():
    process = spawn_waiting(1)
    process.stdout.close()
    process.send_signal(signal.SIGINT)
    _, err = process.communicate()
    assert process.returncode and "--resume" in err and "Traceback" not in err
    assert read("summary")["status"] == "interrupted" and saved_step() == 8


@pytest.mark.parametrize(
    "signals, code, step", [("SIGINT", 130, 24), ("SIGTERM SIGTERM", 143, 24), ("SIGINT SIGINT", 130, 16)]
)
def test_only_a_second_ctrl_c_stops_without_saving(signals, code, step):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit) as stop:
        train(*faulty(signals, 3))
    assert (stop.value.code, read("summary")["status"], saved_step()) == (code, "interrupted", step)
    assert signal.getsignal(signal.SIGINT) is handler
    resume()
    assert_whole()


def test_a_signal_during_the_last_update():
    with pytest.raises(SystemExit):
        train(*faulty("SIGTERM", 6))
    resume()
    assert_whole()


def test_a_folder_is_held_by_one_process_until_that_is_killed():
    process = spawn_waiting(4)
    try:
        before = contents()
        with pytest.raises(SystemExit, match="another process is training in run"):
            resume()
        with pytest.raises(SystemExit, match="--run-dir run is not empty"):
            train()
        assert contents() == before
    finally:
        process.kill()
        process.communicate()
    assert saved_step() == 16 and "summary.json" not in contents()
    resume()
    assert_whole()


KILL_DURING_A_SAVE = """
def fsync(file, fsync=os.fsync):
    if os.path.exists("run/checkpoint.pt.tmp") and os.path.exists("struck"):
        os.ftruncate(file, 100)
        signal.raise_signal(signal.SIGKILL)
    fsync(file)
os.fsync = fsync
"""


def test_kill_9_during_a_save():
    process = spawn_after(KILL_DURING_A_SAVE, *TINY, "--run-dir=run", *faulty("", 3))
    process.communicate()
    assert process.returncode == -signal.SIGKILL and len(contents()["checkpoint.pt.tmp"]) == 100
    assert saved_step() == 16 and logged("global_step")[-1] == 32
    resume()
    assert_whole()


def test_a_full_disk_is_reported_and_leaves_the_checkpoint_whole():
    wide = ["--hidden-dim", "128"]  # so that the checkpoint is larger than the stored script
    train(*wide, "--total-timesteps", 8, folder="sizing")
    limit = Path("sizing/checkpoint.pt").stat().st_size // 2 + 2000  # enough until Adam's moments triple its size
    code = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    process = spawn_after(code, *TINY, *wide, "--run-dir=run", *faulty("", 1))
    _, err = process.communicate()
    assert process.returncode == 1 and "Traceback" not in err and "make room on the disk" in err.splitlines()[-1]
    assert (read("summary")["status"], read("summary")["global_step"], saved_step()) == ("failed", 16, 0)
    resume()
    assert_whole()


@pytest.mark.parametrize(
    "fault, message",
    [
        ("observation", r"environment 0 returned a non-finite observation: nan at index \[1\]"),
        ("reward", "environment 0 returned a non-finite reward: inf"),
        ("huge reward", "non-finite loss .*losses/value_loss = "),
    ],
)
def test_a_non_finite_number_fails_the_run_and_keeps_the_last_good_checkpoint(fault, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        train(*faulty(fault, 4), "--no-norm-reward")
    assert read("summary")["status"] == "failed" and "non-finite" in read("summary")["error"]
    assert saved_step() == 16 and logged("global_step") == [8, 16, 24]
    resume()
    assert_whole()


def test_an_exception_in_an_environment_keeps_its_traceback():
    with pytest.raises(FloatingPointError, match="the simulator blew up") as caught:
        train(*faulty("exception", 4))
    assert (caught.traceback[-1].path.name, caught.traceback[-1].name) == ("toy_envs.py", "step")
    assert (read("summary")["status"], saved_step()) == ("failed", 16)


def test_a_failed_reset_is_recorded_and_the_environments_are_closed(monkeypatch):
    closed = []

    class Unplugged(Counter):
        def reset(self, *, seed=None, options=None):
            if Path("run").exists():  # not in the first look at the task, which comes before there is a run
                raise ConnectionError("no robot")
            return super().reset(seed=seed)

        def close(self):
            closed.append(self)

    with pytest.raises(ConnectionError):
        train("--gym-id", register(monkeypatch, Unplugged))
    assert read("summary")["error"] == "ConnectionError: no robot" and len(closed) == 2
