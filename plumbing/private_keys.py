"""The parts of an observation that the actor must not see."""

from __future__ import annotations

from typing import Any

from gymnasium import spaces

from .errors import require
from .lesson import Args

PRIVILEGED_KEYS = ("critic", "privileged_state")  # Isaac Lab's and MuJoCo Playground's names


def private_keys(args: Args) -> set[str]:
    usual = PRIVILEGED_KEYS if args.hide_privileged else ()
    return {*usual, *getattr(args, "critic_keys", ())}


def keys_in(space: Any) -> list[str]:
    """Those of a Dict, and of the Dicts in it."""
    if not isinstance(space, spaces.Dict):
        return []
    return [name for key, part in space.items() for name in (key, *keys_in(part))]


def without_keys(space: Any, hidden: set[str]) -> Any:
    if hidden.isdisjoint(keys_in(space)):
        return space
    return spaces.Dict([(key, without_keys(part, hidden)) for key, part in space.items() if key not in hidden])


def actors_space(space: Any, args: Args) -> Any:
    shown = without_keys(space, private_keys(args))
    problem = f"all that {args.gym_id} shows is for the critic alone"
    require(shown is space or len(shown) > 0, f"{problem}: shorten --critic-keys, or give --no-hide-privileged")
    return shown


def find_privileged(observer: Any, vector: Any, first: Any) -> Any:
    """This script's critic sees what its actor does."""
    return None
