"""Keeps what a task does to its process apart from the run."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch


def working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return None


def move_to(directory: str | None) -> None:
    with suppress(OSError):
        os.chdir(directory or ".")


def default_device() -> torch.device | None:
    return torch.get_default_device() if torch._C._len_torch_function_stack() else None


# What a task may change for the whole process: how each is read, and how it is set.
PROCESS_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "directory": (working_directory, move_to),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "device": (default_device, torch.set_default_device),
    "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
    "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "determinism": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "threads": (torch.get_num_threads, torch.set_num_threads),
}
USUAL_DEFAULTS = {"dtype": torch.float32, "device": None, "gradients": True}


def change_process(wanted: dict[str, Any]) -> dict[str, Any]:
    """Apply these settings. Returns the earlier values of those that were otherwise."""
    earlier = {}
    for name, value in wanted.items():
        read, write = PROCESS_SETTINGS[name]
        if (found := read()) != value:
            earlier[name] = found
            write(value)
    return earlier


def seed_torch(seed: int) -> None:
    """The CPU's generator ignores the highest bit. No task sets that, so `Surroundings` can tell its seed from ours."""
    torch.manual_seed(seed)
    torch.default_generator.manual_seed(seed | 2**63)


class Surroundings:
    """Calls a task in the directory and with the defaults of torch that it has chosen, and then puts the caller's back.

    `shared` holds the choices of the task's module and its environments. Only a directory is an environment's own.
    """

    is_inside = False

    def __init__(self, shared: dict[str, Any], is_environment: bool = True) -> None:
        self.shared = shared
        self.own = {} if is_environment else shared

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if Surroundings.is_inside:
            return function(*arguments, **keywords)
        ours = {name: read() for name, (read, _) in PROCESS_SETTINGS.items()}
        generators = (torch.default_generator, *torch.cuda.default_generators)
        states = [(generator, generator.initial_seed(), generator.get_state()) for generator in generators]
        try:
            Surroundings.is_inside = True
            change_process(self.shared | self.own)
            return function(*arguments, **keywords)
        finally:
            Surroundings.is_inside = False
            self.remember(ours, change_process(ours))
            for generator, seed, state in states:
                if generator.initial_seed() != seed:  # or the agent would draw the same noise after each reset
                    generator.set_state(state)

    def remember(self, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
        theirs.pop("threads", None)  # they are too slow to start and stop at each step
        for name in (*theirs, *self.shared, *self.own):
            chosen = self.own if name == "directory" else self.shared
            chosen[name] = theirs.get(name, ours[name])


def in_one_call(step: Callable[[Any], Any], environments: list[Surroundings]) -> Callable[[Any], Any]:
    """A batch's `step`, which pays for one `call` instead of one each, until they have directories of their own."""
    first, *others = environments
    owns = [each.own for each in environments]

    def step_all(actions: Any) -> Any:
        if any(owns):
            return step(actions)
        result = first.call(step, actions)
        for other in others if first.own else ():  # any of them may be the one that moved
            other.own |= first.own
        return result

    return step_all
