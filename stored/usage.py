"""How the tools refuse bad input."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from .protocols import Script


class UsageError(ValueError):
    """Bad input. Its message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


@contextmanager
def translated_errors(script: Script) -> Iterator[None]:
    """Each script has a UsageError of its own. Callers get one kind."""
    try:
        yield
    except script.UsageError as error:
        raise UsageError(str(error)) from None


def count(word: str) -> int:
    """A whole number from 1 up, also written 1e3 or 1_000."""
    try:
        if (number := float(word)).is_integer() and number >= 1:
            return int(number)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{word} is out of range: give a whole number of at least 1")
