"""Child processes that leave nothing behind.

Run as a file, this is the child's side: it runs a program, and asks it to stop once the standard input closes. That
happens when the parent says so, and also when the parent dies, however it dies.
"""

from __future__ import annotations

import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

GRACE_SECONDS = 600  # to end the update and save
CLI = Path(__file__).resolve().parents[1] / "scripts" / "cli.py"  # it finds `rightnet`, installed or not


class Child:
    """A program that runs out of the terminal's reach, with its output added to a log.

    The program is the path of a script, or the name of a module of rightnet that has a `main`, as "tools.speed.child".
    """

    def __init__(
        self, program: Path | str, flags: list[str], log: Path, python: str = sys.executable, **options: Any
    ) -> None:
        command = [python, "-P", __file__, str(program), *flags]  # -P keeps this folder off the import path
        with log.open("ab") as output:
            streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
            self.process = subprocess.Popen(command, start_new_session=True, **streams | options)

    def poll(self, patience: float | None = 0) -> int | None:
        """The exit status, if it has ended or does so within `patience` seconds."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
            self.kill()
        return self.process.returncode

    def stop(self) -> None:
        """Ask it to save and end."""
        if self.process.stdin:
            self.process.stdin.close()

    def kill(self) -> None:
        """End it now, with any workers that it started."""
        with suppress(OSError):
            if hasattr(os, "killpg"):
                os.killpg(self.process.pid, signal.SIGKILL)
            else:
                self.process.kill()
        self.stop()
        self.process.wait()


@contextmanager
def handling_stops(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Send each way of being asked to stop to `handler`, but for those that are ignored, as under nohup."""
    from rightnet.plumbing.signals import STOP_SIGNALS, mute_closed_terminal  # the child's side has no rightnet yet

    def handle(number: int, frame: FrameType | None) -> None:
        mute_closed_terminal()
        handler(number, frame)

    stops = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handle) for number in stops}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def describe_exit(status: int) -> str:
    return f"killed by signal {-status}" if status < 0 else f"exit status {status}"


def follow_parent(pipe: int) -> None:
    while os.read(pipe, 1):
        pass
    signal.raise_signal(signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(128 + signal.SIGTERM)


if __name__ == "__main__":
    pipe = os.dup(0)  # on Windows, a thread that reads descriptor 0 blocks importing NumPy and starting a process
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=follow_parent, args=[pipe], daemon=True).start()
    del sys.argv[0]
    if sys.argv[0].endswith(".py"):
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        runpy.run_path(str(CLI))["run"](sys.argv[0])
