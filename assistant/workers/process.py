"""A worker: it holds some of a run's environments, and does to them what it is sent.

A message to it holds torch's modes, its threads and a list of requests, (environment's number, name of a method of
`Host`, arguments). It answers each in turn with (number, value, failure). It closes its environments and ends when the
connection closes.
"""

from __future__ import annotations

if not __package__:  # as pool.py starts it, in a process that may not know where `rightnet` is
    import runpy
    from pathlib import Path

    cli = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "cli.py"))
    raise SystemExit(cli["load"]("assistant.workers.process").serve(globals()["connection"]))

import ctypes
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import torch

from rightnet.assistant.tasks.api_checks import explain_failure
from rightnet.assistant.tasks.changing_actions import HeldSpace, held
from rightnet.assistant.tasks.loading import show_mujoco_warnings_once
from rightnet.plumbing.signals import heeded_stops, mute_closed_terminal
from rightnet.plumbing.surroundings import Surroundings, change_process
from rightnet.plumbing.task_seeds import seed_spaces

from .fingerprint import fingerprint
from .generators import OwnGenerators, keeping_shared, set_shared_states, shared_states

Request = tuple[int, str, tuple[Any, ...]]
REPORT_EVERY = 0.05  # seconds; a slow batch is answered in parts, so that the run can tell it from a hung one
PR_SET_PDEATHSIG, SIGKILL = 1, 9


class Failure(NamedTuple):
    error: Exception
    traceback: str
    explanation: str | None  # the mistake against Gymnasium's API that caused it


class Host:
    """What can be asked of a worker. Each method takes the number of an environment first."""

    def __init__(self) -> None:
        self.envs: dict[int, Any] = {}
        self.choices: dict[str, Any] = {}
        self.surroundings: dict[int, Surroundings] = defaultdict(lambda: Surroundings(self.choices))

    def load(self, index: int, gym_id: str, recipe: bytes) -> dict[str, str]:
        """Once, so that the environments here share what they would in the run's process. Gives the fingerprint."""
        if module := gym_id.rpartition(":")[0]:  # it may patch another package's task
            importlib.import_module(module)
        self.make = pickle.loads(recipe)
        return self.describe(index)

    def describe(self, index: int) -> dict[str, str]:
        return fingerprint(self.make.args[1])

    def build(self, index: int, kwargs: dict[str, Any]) -> dict[str, Any]:
        show_mujoco_warnings_once()
        env = held(self.make(kwargs))
        if not isinstance(env, HeldSpace):  # the run's checks cannot see a change from there
            env = HeldSpace(env, env.action_space, gives_masks=False)
        self.envs[index] = env
        return {name: getattr(env, name) for name in ("observation_space", "action_space", "metadata", "render_mode")}

    def separate(self, index: int) -> None:
        self.envs[index] = OwnGenerators(self.envs[index])

    def reset(self, index: int, seed: int | None, options: dict[str, Any] | None) -> Any:
        if seed is not None:
            seed_spaces(self.envs[index], seed)
        return self.envs[index].reset(seed=seed, options=options)

    def step(self, index: int, action: Any) -> Any:
        return self.envs[index].step(action)

    def ask(self, index: int, question: Callable[..., Any], *arguments: Any) -> Any:
        return question(self.envs[index], *arguments)

    def share(self, index: int, states: Any, name: str, *arguments: Any) -> Any:
        """Carry out another request with the run's global generators, and hand those back too."""
        set_shared_states(states)
        return getattr(self, name)(index, *arguments), shared_states()

    def close(self) -> None:
        with ExitStack() as closing:  # each is closed, whichever fails
            for index, env in self.envs.items():
                closing.callback(self.surroundings[index].call, env.close)

    def reply_to(self, index: int, name: str, arguments: tuple[Any, ...]) -> bytes:
        try:
            surroundings = (
                Surroundings(self.choices, is_environment=False) if name == "load" else self.surroundings[index]
            )
            return pack(index, surroundings.call(getattr(self, name), index, *arguments))
        except Exception as error:
            method = arguments[1] if name == "share" else name
            explanation = explain_failure(error, self.envs[index], method) if method in ("reset", "step") else None
            return pack(index, None, Failure(sendable_error(error), traceback.format_exc(), explanation))

    def answer(self, requests: list[Request], connection: Connection) -> None:
        replies, sent_at = [], time.monotonic()
        for number, request in enumerate(requests, 1):
            replies.append(self.reply_to(*request))
            if number == len(requests) or time.monotonic() > sent_at + REPORT_EVERY:
                connection.send(replies)
                replies, sent_at = [], time.monotonic()


def pack(index: int, value: Any, failure: Failure | None = None) -> bytes:
    try:
        return pickle.dumps((index, value, failure), pickle.HIGHEST_PROTOCOL)
    except Exception:  # a space may hold a lambda, and an info a socket or a lock
        return cloudpickle.dumps((index, sendable(value), failure))


def sendable(value: Any) -> Any:
    """The value, without those entries of its dicts that cannot be sent."""
    with suppress(Exception):
        cloudpickle.dumps(value)
        return value
    if isinstance(value, tuple):
        return tuple(map(sendable, value))
    if not isinstance(value, Mapping):
        return value
    kept = {}
    for key, entry in value.items():
        with suppress(Exception):
            cloudpickle.dumps(part := sendable(entry))
            kept[key] = part
    return kept


def sendable_error(error: Exception) -> Exception:
    """An error whose constructor takes arguments of its own does not survive pickling."""
    with suppress(Exception):
        if str(pickle.loads(cloudpickle.dumps(error))) == str(error):
            return error
    return RuntimeError(f"{type(error).__name__}: {error}")


def leave_stops_to_the_run() -> None:
    """A terminal's or a scheduler's signal reaches the workers too, but the run needs them until it has saved."""

    def set_handlers(handler: Any) -> None:
        for number in heeded_stops():
            signal.signal(number, handler)

    set_handlers(lambda *_: mute_closed_terminal())  # a program that the task starts would inherit SIG_IGN
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: set_handlers(signal.SIG_DFL))


def end_with_the_run() -> None:
    """A free worker notices the closed connection. This ends one that is in a task's call when its run is killed."""

    def wait_and_exit(run: Any) -> None:
        run.join()
        time.sleep(2)  # a free one closes its environments meanwhile
        os._exit(1)

    threading.Thread(target=wait_and_exit, args=[multiprocessing.parent_process()], daemon=True).start()


def die_with_the_run(number: int) -> None:
    """On Linux, have this signal sent when the run ends; 0 sends none. It ends even a task that holds the GIL."""
    if sys.platform == "linux":
        libc().prctl(PR_SET_PDEATHSIG, number)


@cache
def libc() -> Any:
    return ctypes.CDLL(None)


def serve(connection: Connection) -> None:
    leave_stops_to_the_run()
    end_with_the_run()
    host = Host()
    with ExitStack() as closing, suppress(EOFError, ConnectionError):
        closing.callback(host.close)
        while True:
            message = connection.recv_bytes()
            die_with_the_run(SIGKILL)
            is_inference, has_grad, threads, requests = pickle.loads(message)
            change_process({"threads": threads})
            with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):  # as the run would call the task
                keeping_shared(host.answer)(requests, connection)
            die_with_the_run(0)
