"""Explanations that a script looks up through `diagnose`, and that a lone copy does without."""

from __future__ import annotations

import difflib

import gymnasium as gym


def suggest_task(name: str) -> str | None:
    """The registered id that was probably meant."""
    namesakes = [known for known, spec in gym.registry.items() if spec.name.lower() == name.split("-v")[0].lower()]
    namesakes.sort(key=lambda known: (known[-1], -len(known)), reverse=True)  # the newest, then the plainest
    nearest = namesakes or difflib.get_close_matches(name, gym.registry)
    return f"did you mean {nearest[0]}?" if nearest else None


def suggest_package(gym_id: str, error: Exception) -> str | None:
    cause = error.__cause__ or error
    name = (cause.name or "").split(".")[0] if isinstance(cause, ModuleNotFoundError) else ""
    if gym_id.startswith((f"{name}:", f"{name}.")):
        return f"run from the folder that holds {name}, or install it"
    return f"pip install {name.lower()}" if name else None
