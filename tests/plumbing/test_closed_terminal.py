"""Closing a real terminal, after which every write to it fails."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import forking
import pytest
from meddling_tasks import write_task
from sweeps import sweep_command, wait_until
from tiny_runs import FORGET_RIGHTNET, ROOT, TINY, checkpoint, logged, read

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's terminals")

TAKE_TERMINAL = "import fcntl, runpy, signal, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)"
RUN = "del sys.argv[0]; sys.path[0] = sys.argv[0].rpartition('/')[0]; runpy.run_path(sys.argv[0], None, '__main__')"
ALONE = f"{FORGET_RIGHTNET}sys.modules['rightnet'] = None"
ENDLESS = [ROOT / "ppo_lstm.py", *TINY, "--total-timesteps=1e9", "--save-interval=1e9", "--run-dir=run"]


@contextmanager
def in_terminal(words, is_ready, prelude="signal.signal(signal.SIGHUP, signal.SIG_DFL)"):
    """Starts the program in a terminal, and closes that once it is ready."""
    ours, theirs = os.openpty()
    command = [sys.executable, "-c", "\n".join([TAKE_TERMINAL, prelude, RUN]), *map(str, words)]
    process = forking.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)
    os.close(theirs)
    os.set_blocking(ours, False)

    def read_and_ask():
        with suppress(OSError):
            os.read(ours, 2**16)
        assert process.poll() is None
        return is_ready()

    try:
        wait_until(read_and_ask)
        yield process, lambda: os.close(ours)
    finally:
        process.kill()
        process.wait()


def steps():
    with suppress(OSError, ValueError, IndexError):
        return logged("global_step")[-1]
    return 0


@pytest.mark.parametrize(("prelude", "flags"), [("", []), (ALONE, []), ("", ["--env-workers=2"])])
def test_the_run_saves_though_its_task_prints(prelude, flags):
    # The task waits for the terminal to close, so that no `print` comes between that and the signal.
    pause = "open('waiting', 'w').close(), __import__('time').sleep(0.5), print('a step', flush=True)"
    task = write_task("step", f"os.path.exists('wait') and ({pause})")

    def is_waiting():
        if steps():
            Path("wait").touch()
        return Path("waiting").exists()

    with in_terminal([*ENDLESS, "--gym-id", task, *flags], is_waiting, prelude) as (process, close):
        close()
        os.killpg(process.pid, signal.SIGHUP)  # as the shell passes it on
        Path("wait").unlink()
        assert process.wait(60) == 129
    assert read("summary")["status"] == "interrupted"
    assert checkpoint()["meters"]["global_step"] == steps() > 0


def test_an_ignored_hangup_stays_ignored():
    with in_terminal(ENDLESS, steps, "signal.signal(signal.SIGHUP, signal.SIG_IGN)") as (process, close):
        close()
        before = steps()
        wait_until(lambda: steps() > before + 800)
        process.terminate()
        assert process.wait(60) == 143


@pytest.mark.long
def test_a_sweep_has_its_runs_saved_and_goes_on_later():
    Path("hold").touch()
    command = sweep_command("--seeds 1")
    with in_terminal(command[1:], lambda: list(Path().glob("held-*"))) as (process, close):
        close()
        assert process.wait(60) == 129
    (folder,) = (path.parent for path in Path("runs").rglob("checkpoint.pt"))
    assert read("summary", folder)["status"] == "interrupted"
    Path("hold").unlink()
    subprocess.run(command, check=True)
    assert read("summary", folder)["status"] == "finished"
