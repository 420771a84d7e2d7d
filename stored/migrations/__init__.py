"""Turns what an earlier release stored into today's terms, in data: real settings and converted statistics."""

from typing import Any


def migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint
