"""Keeps a tool's play from moving the counters in a task's classes and modules, such as that of a curriculum."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rightnet.stored.protocols import Script, ScriptArgs
from rightnet.stored.task_digest import modules_of_task, task_files

from .instances import is_stock

NUMBERS = (int, float, np.number)


class Counters:
    """The numbers in the task's own modules, in their classes and in the dicts that either holds, as they are now.

    Anything else may stand for a connection or a cache, which must not go back in time. So may a boolean.
    """

    def __init__(self, script: Script, args: ScriptArgs) -> None:
        holders = [] if is_stock(script, args) else list(holders_in(script, args))
        self.numbers = [(holder, name, x) for holder in holders for name, x in entries(holder).items() if is_number(x)]

    def restore(self) -> None:
        for holder, name, number in self.numbers:
            if entries(holder).get(name) is number:
                continue
            if isinstance(holder, dict):
                holder[name] = number
            else:
                setattr(holder, name, number)


@contextmanager
def keeping_counters(script: Script, args: ScriptArgs) -> Iterator[Counters]:
    counters = Counters(script, args)
    try:
        yield counters
    finally:
        counters.restore()


def holders_in(script: Script, args: ScriptArgs) -> Iterator[Any]:
    files = [label.removesuffix(".py").removesuffix("/__init__") for label in task_files(script, args)]
    names = {*modules_of_task(args.gym_id), *(file.replace("/", ".") for file in files)}
    for name in names & sys.modules.keys():
        module = sys.modules[name]
        classes = [x for x in vars(module).values() if isinstance(x, type) and x.__module__ == name]
        for holder in (module, *classes):
            yield holder
            yield from (x for key, x in vars(holder).items() if isinstance(x, dict) and not key.startswith("__"))


def entries(holder: Any) -> Any:
    return holder if isinstance(holder, dict) else vars(holder)


def is_number(value: object) -> bool:
    return isinstance(value, NUMBERS) and not isinstance(value, bool)
