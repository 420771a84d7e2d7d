"""A task that hangs in many ways.

The task sends the stop signal itself, just as it begins to hang, so that no test depends on when a signal arrives.
"""

import ctypes
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import gymnasium as gym
import numpy as np


def in_c(library):
    """Lock a mutex twice. No signal wakes that. With PyDLL the call holds the GIL, and with CDLL it does not."""
    libc, mutex = library(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_init(mutex, None)
    libc.pthread_mutex_lock(mutex)
    # The signal comes from another process, and in the midst of the call.
    os.system(f"(sleep 0.3; kill -TERM {os.getpid()}) &")
    libc.pthread_mutex_lock(mutex)


def swallow():
    while True:
        with suppress(BaseException):
            time.sleep(600)


def end_a_worker():
    """As a pool does. The worker has inherited the run's handlers, so it lives on until it is killed."""
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    worker.start()
    time.sleep(0.1)
    worker.terminate()
    time.sleep(0.6)
    worker.kill()
    worker.join()


WAYS = {
    "sleep": lambda: time.sleep(600),
    "swallow": swallow,
    "thread": lambda: ThreadPoolExecutor().submit(time.sleep, 600).result(),
    "c": lambda: in_c(ctypes.CDLL),
    "gil": lambda: in_c(ctypes.PyDLL),
    "worker": end_a_worker,
    "none": lambda: None,
}


class Hanging(gym.Env):
    """The environment that first makes its tenth step is due, and hangs at its next call of the method `where`."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    has_signalled = False

    def __init__(self, way="sleep", where="step", stop="SIGTERM", step_seconds=0.0):
        self.way, self.where, self.stop, self.step_seconds = way, where, stop, step_seconds
        self.steps, self.is_due = 0, False
        Hanging.has_signalled = False

    def maybe_hang(self, where):
        if self.is_due and where == self.where:
            self.is_due = False
            WAYS[self.way]()

    def reset(self, *, seed=None, options=None):
        self.maybe_hang("reset")
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.steps == 10 and not Hanging.has_signalled:
            self.is_due = Hanging.has_signalled = True
            if self.stop:
                os.kill(os.getpid(), getattr(signal, self.stop))
        if Hanging.has_signalled:
            time.sleep(self.step_seconds)
        self.maybe_hang("step")
        return np.zeros(1, np.float32), 1.0, self.steps % 5 == 0, False, {}

    def close(self):
        self.maybe_hang("close")


gym.register("Hanging-v0", Hanging)
