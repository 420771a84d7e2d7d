"""The bounds of a Box action, for the scripts whose policies are squashed to [-1, 1]."""

from __future__ import annotations

from typing import Any

import numpy as np

from .errors import require

SCRIPTS = ("sac", "sac_core", "cql", "dreamer")

IS_SQUASHED = True


def bounds_for_step(envs: Any) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest actions to give `envs.step`: ±1 if that stretches them itself, and else the task's."""
    space = envs.action_space
    if envs.args.rescale_actions:
        return -np.ones(space.shape), np.ones(space.shape)
    problem = f"--no-rescale-actions would spread the policy over {space}, which has no end"
    require(bool(envs.ranges.radius.max() < 1e29), f"{problem}: drop the flag")
    return space.low, space.high
