"""Errors that are the user's to mend."""

from __future__ import annotations


class UsageError(Exception):
    """Bad input or a non-finite number. Its message names the cause and the fix, and is shown without a traceback."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(message)
