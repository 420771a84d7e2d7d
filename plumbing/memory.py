"""Refuses a replay that the machine cannot hold."""

from __future__ import annotations

from typing import Any

from .companions import diagnose


def check_memory(args: Any, frame_bytes: int) -> None:
    diagnose("check_replay_size", args, frame_bytes)
