"""Keeps the rewards in a replay consistent while `centre` is still finding their constant part."""

from __future__ import annotations

from typing import Any

SCRIPTS = ("sac", "dreamer", "dqn_atari", "apex_dqn")


def reward_corrections(envs: Any) -> tuple[float, float] | None:
    """What `centre`'s last step adds to each reward stored before it, and on top to each that terminated an episode."""
    known = envs.centring
    taken = [known["offset"], known["bonus"]]
    before = known.get("taken", [0.0, 0.0])
    known["taken"] = taken
    if before == taken or envs.args.norm_reward:  # scaled rewards have no fixed unit
        return None
    return before[0] - taken[0], before[1] - taken[1]
