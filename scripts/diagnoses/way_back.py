"""Undoes the extension of a run."""

from __future__ import annotations

from ..protocols import Refusal, ScriptArgs


def step_to_return_to(refusal: Refusal, args: ScriptArgs) -> int | None:
    return None
