"""Ends a run whose task hangs, once it has been asked to stop.

A run stops between two updates, and a task that hangs never lets it get there. So after a signal to stop, a thread
times each call into the task. There are three remedies, each for when the one before has failed:

1. An exception is raised inside the task. The run then ends in the ordinary way, and closes what it has opened.
2. The task swallows that, or is in C code, or hangs again in `close`. The thread writes the summary and exits.
3. The task holds the GIL, so that no thread runs. A small process outside, deadline_process.py, kills the run.

Python's handler of a signal waits for the main thread. Its wake-up socket does not, so that is how signals are heard.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import gymnasium as gym

from rightnet.plumbing.signals import STOP_SIGNALS, heeded_stops

from . import deadline_process
from .deadline_process import ALIVE, CONCLUDING, SAVED, SAVING

SECONDS = 20.0  # in all, which is inside the 30 that job schedulers commonly allow before they kill
RAISE_AT, EXIT_AT, KILL_AT = 0.75, 0.85, 0.95  # the shares of that time at which the remedies come
TICK = 0.2  # seconds between two looks at the main thread
GYMNASIUM = str(Path(gym.__file__).parent) + os.sep


def set_deadline(run: Any, closing: ExitStack) -> None:
    if threading.current_thread() is not threading.main_thread():  # only that one takes signals
        return
    deadline = Deadline(run)
    for number in heeded_stops():  # the run itself puts back the handlers from before it
        signal.signal(number, deadline.on_signal)
    earlier = closing.pop_all()  # the deadline must outlast all of this, as a task may hang in `close`
    try:
        deadline.start(closing)
    finally:
        closing.push(earlier)
    closing.callback(deadline.tell, CONCLUDING)


class Deadline:
    """Watches the main thread from a stop signal to the run's end."""

    def __init__(self, run: Any) -> None:
        self.run, self.ended = run, threading.Event()
        self.folder = run.folder.absolute()
        self.stop_signal = 0
        self.is_announced = self.is_overdue = self.is_saving = False
        self.call: FrameType | None = None  # the call into the task that is being timed
        self.since = 0.0

    def start(self, closing: ExitStack) -> None:
        self.near, far = map(closing.enter_context, socket.socketpair())
        self.near.setblocking(False)
        # The process outside hears each signal first, and passes it back.
        self.inbox = self.near if closing.enter_context(process_outside(far, self.run.folder)) else far
        self.inbox.setblocking(False)
        deafen_forks()
        self.other_listener = signal.set_wakeup_fd(self.near.fileno(), warn_on_full_buffer=False)
        closing.callback(signal.set_wakeup_fd, self.other_listener)
        self.save, self.run.save = self.run.save, self.save_undisturbed
        closing.callback(delattr, self.run, "save")
        closing.push(self.leave)
        thread = threading.Thread(target=self.watch, name="rightnet-deadline", daemon=True)
        thread.start()
        closing.callback(thread.join)
        closing.callback(self.ended.set)

    def tell(self, news: int) -> None:
        with suppress(OSError):
            self.near.send(bytes([news]))

    def save_undisturbed(self) -> None:
        """A large replay may take minutes to write."""
        self.is_saving = True
        self.tell(SAVING)
        try:
            self.save()
        finally:
            self.since, self.is_saving = time.monotonic(), False
            self.tell(SAVED)

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.is_overdue and not self.is_saving and call_into_task(frame):
            raise SystemExit(128 + self.stop_signal)
        if not self.is_overdue:
            self.run.on_signal(number, frame)
            self.announce()

    def announce(self) -> None:
        if not self.is_announced:
            self.is_announced = True
            say(f"If the task hangs, the run ends within {SECONDS:.0f} s and keeps its last checkpoint.")

    def watch(self) -> None:
        while not self.ended.wait(TICK):
            self.listen()
            if self.stop_signal:
                self.tell(ALIVE)
                self.announce()
                self.time_the_task()

    def listen(self) -> None:
        heard = b""
        with suppress(OSError):
            heard = bytes(number for number in self.inbox.recv(4096) if number < signal.NSIG)
        if heard and self.other_listener >= 0:  # such as asyncio's loop
            with suppress(OSError):
                os.write(self.other_listener, heard)
        stops = [number for number in heard if number in STOP_SIGNALS]
        self.stop_signal = self.stop_signal or self.run.stop_signal or (stops[0] if stops else 0)

    def time_the_task(self) -> None:
        """The clock starts again with each call, so a task that is only slow may finish its update."""
        call = call_into_task(main_frame())
        if not self.is_overdue and (call is None or call is not self.call):
            self.call, self.since = call, time.monotonic()
        share = 0 if self.is_saving else (time.monotonic() - self.since) / SECONDS
        if share >= EXIT_AT and self.is_overdue:
            self.exit()
        elif share >= RAISE_AT and not self.is_overdue:
            self.interrupt()

    def interrupt(self) -> None:
        self.is_overdue = True
        self.run.stop_signal = self.stop_signal
        place = "".join(traceback.format_stack(main_frame(), limit=3))
        say(f"The task has not answered for {RAISE_AT * SECONDS:.0f} s, so the run ends without saving. It is at:")
        say(place.rstrip())
        raising = (self.on_signal, signal.default_int_handler)  # the second is back while the task is closed
        if hasattr(signal, "pthread_kill") and signal.getsignal(signal.SIGINT) in raising:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def exit(self) -> None:
        status = 128 + self.stop_signal
        try:
            self.run.folder = self.folder  # the task may hang in a directory of its own
            if not hasattr(self.run, "summary"):
                self.run.conclude(SystemExit, SystemExit(status), None)
        finally:
            os._exit(status)

    def leave(self, kind: type[BaseException] | None, *_: object) -> None:
        """On its way out, Python would wait for any hung thread or process of the task's."""
        threads = [thread for thread in threading.enumerate() if not thread.daemon]
        if self.is_overdue and (len(threads) > 1 or multiprocessing.active_children()):
            self.exit()
        if self.is_overdue and kind is KeyboardInterrupt:
            raise SystemExit(128 + self.stop_signal) from None


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def call_into_task(frame: FrameType | None) -> FrameType | None:
    """The call to one environment that this frame is part of, or else the call to a whole batch of them, or None."""
    frames = [caller for caller, _ in traceback.walk_stack(frame)][::-1] if frame else []
    to_one = [caller for caller in frames if caller.f_code.co_qualname.startswith("Task.")]
    to_batch = [caller for caller in frames if is_of_environments(caller)]
    return next(iter(to_one + to_batch), None)


def is_of_environments(frame: FrameType) -> bool:
    return frame.f_code.co_qualname.startswith("Envs.") or frame.f_code.co_filename.startswith(GYMNASIUM)


@contextmanager
def process_outside(line: socket.socket, folder: Path) -> Iterator[bool]:
    """Runs deadline_process.py during the block, and gives whether it could be started."""
    process = None
    if os.name == "posix" and sys.executable:
        facts = [str(os.getpid()), str(KILL_AT * SECONDS), str(folder.absolute())]
        command = [sys.executable, "-I", "-S", deadline_process.__file__, *facts]
        # It inherits this, and so outlives a signal to the whole group.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with suppress(OSError):
                process = subprocess.Popen(command, stdin=line.fileno(), stdout=subprocess.DEVNULL)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    try:
        yield process is not None
    finally:
        if process:
            process.kill()
            process.wait()


@cache
def deafen_forks() -> None:
    """A signal to a worker that the task has forked must not pass for one to the run."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def say(text: str) -> None:
    with suppress(OSError):  # without sys.stderr, whose lock the main thread may hold
        os.write(2, f"{text}\n".encode())
