"""Finds the mistakes in a task as it is played."""

from __future__ import annotations

from typing import Any

from gymnasium import spaces

from ..protocols import Refusal


def guard(refusal: Refusal, envs: Any) -> None:
    if not isinstance(envs.action_space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        raise refusal(
            f"--gym-id {envs.args.gym_id} acts in {envs.action_space}: wrap it to take Discrete, MultiDiscrete, "
            "MultiBinary or Box actions"
        )


def check_masked_indices(refusal: Refusal, args: Any, size: int) -> None:
    fix = f"choose from 0 to {size - 1}" if size else "this task shows only images, so drop the flag"
    for index in args.masked_indices:
        if not 0 <= index < size:
            raise refusal(f"--masked-indices {index} is out of range: {fix}")
