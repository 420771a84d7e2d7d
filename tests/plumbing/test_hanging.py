"""A run that is asked to stop ends even if its task hangs. The deadline is shortened here, from 20 s to 1 or 2."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from tiny_runs import TINY, checkpoint, read, spawn, train

from rightnet import ppo, ppo_lstm
from rightnet.assistant.runs import deadline

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the task signals itself")


def hanging(**kwargs):
    """An update has four steps of each environment, so the tenth is in the third update, and 16 steps are saved."""
    task = ["--gym-id", "hanging:Hanging-v0", "--env-kwargs", json.dumps(kwargs)]
    return [*task, "--total-timesteps=32", "--save-interval=1"]


@pytest.fixture
def short_deadline(monkeypatch):
    """Only the first remedy comes in time here, as the others would end pytest."""
    for name, value in {"SECONDS": 0.6, "TICK": 0.02, "EXIT_AT": 100, "KILL_AT": 100}.items():
        monkeypatch.setattr(deadline, name, value)


def stopped(*flags):
    with pytest.raises(SystemExit) as ending:
        train(*flags, script=ppo)
    return ending.value.code, read("summary")["status"], checkpoint()["meters"]["global_step"]


@pytest.mark.parametrize(("where", "stop", "status"), [("step", "SIGTERM", 143), ("reset", "SIGINT", 130)])
def test_a_hung_task_is_interrupted_and_shown(short_deadline, capfd, where, stop, status):
    assert stopped(*hanging(where=where, stop=stop)) == (status, "interrupted", 16)
    said = capfd.readouterr().err
    assert "the run ends within" in said and "hanging.py" in said and "To go on from the checkpoint at step 16" in said


def test_a_task_that_hangs_in_close_is_interrupted_after_the_save(short_deadline):
    assert stopped(*hanging(where="close")) == (143, "interrupted", 24)


def test_a_slow_task_finishes_its_update(short_deadline):
    """Its last six steps take longer than the deadline together, but none does alone."""
    assert stopped(*hanging(way="none", step_seconds=0.12)) == (143, "interrupted", 24)


@pytest.mark.parametrize("slow", ["update", "write_atomically"])
def test_a_slow_update_or_save_is_waited_for(short_deadline, monkeypatch, slow):
    usual, delays = getattr(ppo, slow), [0.8]

    def slowly(*args):
        if sys.modules["hanging"].Hanging.has_signalled and delays:
            time.sleep(delays.pop())
        return usual(*args)

    monkeypatch.setattr(ppo, slow, slowly)
    assert stopped(*hanging(way="none")) == (143, "interrupted", 24) and not delays


def test_a_signal_to_a_worker_of_the_task_is_none_to_the_run(short_deadline):
    train(*hanging(way="worker", stop=None), script=ppo)
    assert read("summary")["status"] == "finished"


def test_nothing_is_left_behind(monkeypatch):
    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **kw: started.append(popen(*args, **kw)) or started[-1])
    handlers = [signal.getsignal(number) for number in deadline.STOP_SIGNALS]
    listener, other_end = socket.socketpair()
    with listener, other_end:
        listener.setblocking(False)
        before = signal.set_wakeup_fd(listener.fileno())
        train()
        assert signal.set_wakeup_fd(before) == listener.fileno()
    assert handlers == [signal.getsignal(number) for number in deadline.STOP_SIGNALS]
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    assert "rightnet-deadline" not in [thread.name for thread in threading.enumerate()]
    (outside,) = [process for process in started if "deadline_process" in str(process.args)]
    assert outside.returncode is not None


def test_a_run_in_another_thread_has_no_deadline():
    thread = threading.Thread(target=ppo_lstm.main, args=([*TINY, "--run-dir", "run"],))
    thread.start()
    thread.join()
    assert read("summary")["status"] == "finished"


def test_the_deadline_does_without_the_process_outside(short_deadline, monkeypatch):
    monkeypatch.setattr(sys, "executable", "no-such-python")
    assert stopped(*hanging()) == (143, "interrupted", 16)


def test_the_process_outside_spares_a_run_that_is_saving():
    near, far = socket.socketpair()
    Path("metrics.jsonl").write_text('{"global_step": 8, "x": 1}\n')
    # The stand-in for a run starts that process, and then blocks.
    code = "import os, subprocess, sys; subprocess.run([sys.executable, sys.argv[1], str(os.getpid()), '0.25', '.'])"
    with (
        near,
        far,
        subprocess.Popen([sys.executable, "-c", code, deadline.deadline_process.__file__], stdin=far) as run,
    ):
        near.send(bytes([deadline.SAVING, signal.SIGTERM]))
        assert near.recv(9) == bytes([signal.SIGTERM])
        with pytest.raises(subprocess.TimeoutExpired):
            run.wait(0.8)
        near.send(bytes([deadline.SAVED]))
        assert run.wait(60) == -signal.SIGKILL
    assert read("summary", ".") == {"status": "interrupted", "global_step": 8}


WITH_A_SHORT_DEADLINE = """
from rightnet import ppo
from rightnet.assistant.runs import deadline
deadline.SECONDS = 2.0
ppo.main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it calls libc")
def test_a_task_that_no_exception_can_reach_ends_too():
    cases = {way: hanging(way=way) for way in ("swallow", "thread")}
    cases |= {way: hanging(way=way, stop=None) for way in ("c", "gil")}  # these have another process send the signal
    cases["close"] = hanging(way="swallow", where="close")
    program = [sys.executable, "-c", WITH_A_SHORT_DEADLINE, *TINY]
    runs = {name: spawn(*flags, "--run-dir", name, program=program) for name, flags in cases.items()}
    try:
        errors = {name: run.communicate(timeout=90)[1] for name, run in runs.items()}
    finally:
        for run in runs.values():
            run.kill()
    assert {name: run.returncode for name, run in runs.items()} == dict.fromkeys(cases, 143) | {"gil": -signal.SIGKILL}
    for name in cases:
        step = 24 if name == "close" else 16
        assert (read("summary", name)["status"], read("summary", name)["global_step"]) == ("interrupted", step)
        assert checkpoint(name)["meters"]["global_step"] == step
    assert "blocked Python" in errors["gil"]
    ppo.main(["--resume", "gil", "--total-timesteps", "24"])
    assert read("summary", "gil")["status"] == "finished"
