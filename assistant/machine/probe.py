"""Learns a task's shapes, and the memory that one environment takes, without building any in this process.

A forked process builds them and ends. So the task's counters, caches and generators here stay as they were.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import gymnasium as gym
import torch

from rightnet.assistant.batches.registry import is_batched
from rightnet.stored.settings import portable

from .limits import PROC, host_limits, read_size

PATIENCE = 8.0  # seconds, after which the estimate does without the task
LEAST_FOOTPRINT = 1000  # bytes: even an empty environment has its wrappers, spaces and spec
MANY_ENVS = 64  # fewer are not worth measuring
USUAL_VIEW = 7  # MiniGrid's
NOISE = 2**18  # bytes that the allocator may take ahead of need
PR_SET_THP_DISABLE = 41


class Part(NamedTuple):
    shape: tuple[int, ...]
    itemsize: int


class Profile(NamedTuple):
    parts: dict[str, Part]  # of one frame
    action_spaces: list[gym.Space]  # the task's, or else those to try
    footprint: float = LEAST_FOOTPRINT
    cell_entries: int = 0  # MiniGrid: what each further cell in view adds to the vector

    def observed(self, args: Any) -> dict[str, Part]:
        """The parts as the agent sees them under these settings."""
        cells = (args.agent_view_size or USUAL_VIEW) ** 2 - USUAL_VIEW**2
        parts = {}
        for name, ((*sides, last), itemsize) in self.parts.items():
            last += self.cell_entries * cells if name == "vector" else 0
            parts[name] = Part((*sides, last * args.frame_stack), itemsize)
        return parts


def smallest_task() -> Profile:
    """No task needs less than this one."""
    return Profile({"vector": Part((1,), 4)}, [gym.spaces.Discrete(1), gym.spaces.Box(-1, 1, (1,))])


def large_task() -> Profile:
    """Few tasks need more than this one, which shows four Atari frames as floats."""
    return smallest_task()._replace(parts={"vector": Part((4 * 84 * 84,), 4)}, footprint=1e7, cell_entries=100)


def profile_task(script: Any, args: Any, count: int) -> Profile:
    """A task that fails here fails again in the run, which explains it."""
    profile = smallest_task()
    if sys.platform != "linux":  # elsewhere a fork is unsafe or impossible
        return profile
    if is_batched(script, args):  # its library has threads or a GPU, which no fork inherits
        return profile
    reader, writer = multiprocessing.Pipe(duplex=False)
    with ExitStack() as closing, suppress(OSError, EOFError):
        closing.enter_context(reader)
        with writer, warnings.catch_warnings(action="ignore"):  # a fork beside threads may hang, hence the PATIENCE
            if not (child := os.fork()):
                probe_and_exit(script, args, count, writer)
        closing.callback(end_probe, child)
        deadline = time.monotonic() + PATIENCE
        while reader.poll(max(0, deadline - time.monotonic())) and (news := reader.recv()):
            profile = news
    return profile


def end_probe(child: int) -> None:
    """With any simulator that it has started and not closed."""
    for kill in (os.kill, os.killpg):
        with suppress(OSError):
            kill(child, signal.SIGKILL)
    os.waitpid(child, 0)


def probe_and_exit(script: Any, args: Any, count: int, parent: Connection) -> None:
    try:
        os.setsid()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(2 * int(PATIENCE) + 1)  # in case the parent is killed first
        silence = open(os.devnull, "r+")  # noqa: SIM115
        sys.stdout = sys.stderr = silence
        for stream in (0, 1, 2):
            os.dup2(silence.fileno(), stream)
        torch.set_num_threads(1)
        probe(script, portable(args, num_envs=1, frame_stack=1, threads=1), count, parent)
        parent.send(None)
    finally:
        os._exit(0)


def probe(script: Any, args: Any, count: int, parent: Connection) -> None:
    """Sends a better profile each time that it has learned more."""
    profile = look_at(script, replace(args, agent_view_size=args.agent_view_size and USUAL_VIEW))
    if args.agent_view_size and "vector" in profile.parts:  # too wide a view could not even be built
        narrower = look_at(script, replace(args, agent_view_size=USUAL_VIEW - 2))
        entries = profile.parts["vector"].shape[0] - narrower.parts["vector"].shape[0]
        profile = profile._replace(cell_entries=entries // (USUAL_VIEW**2 - (USUAL_VIEW - 2) ** 2))
    parent.send(profile)
    if count > MANY_ENVS:
        for footprint in footprints(script, replace(args, agent_view_size=None), count):
            parent.send(profile._replace(footprint=footprint))


def look_at(script: Any, args: Any) -> Profile:
    envs = script.Envs(args, torch.device("cpu"))
    envs.vector.close()
    return profile_of(envs)


def profile_of(envs: Any) -> Profile:
    parts = {}
    for name, (*sides, last) in envs.shapes.items():
        parts[name] = Part((*sides, last // envs.args.frame_stack), envs.observer.stacks[name].itemsize)
    return Profile(parts, [envs.action_space])


def footprints(script: Any, args: Any, count: int) -> Iterator[float]:
    """Builds ever larger batches, until two tell the footprint, or one shows that `count` of them are no matter."""
    size, began, room = 1, time.monotonic(), min(host_limits()).size
    least = 0.0
    count_pages_exactly()
    with ExitStack() as closing:
        while size <= count // 4 and time.monotonic() < began + PATIENCE / 3:
            before = resident_bytes()
            closing.callback(script.make_vector_env(replace(args, num_envs=size)).close)
            growth = resident_bytes() - before
            earlier, least = least, (growth - NOISE) / size
            yield max(LEAST_FOOTPRINT, min(earlier, least))  # what only one batch has taken may have been a cache
            if earlier * size > 16 * NOISE or (growth + NOISE) / size * count < room / 4:
                return
            size *= 2


def count_pages_exactly() -> None:
    """Huge pages would show growth that is none, and free pages that are used again would hide some."""
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
    with suppress(AttributeError):  # only glibc has this
        libc.malloc_trim(0)


def resident_bytes() -> int:
    return read_size(PROC / "self/status", "RssAnon")
