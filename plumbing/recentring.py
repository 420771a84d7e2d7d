"""Keeps the rewards in a replay consistent while `centre` is still finding their constant part."""

from __future__ import annotations

from typing import Any

import numpy as np

from .rewards import centre

SCRIPTS = ("sac", "dreamer")


def reward_corrections(envs: Any) -> tuple[float, float] | None:
    """What to add to each reward stored before the last step, and on top to each that terminated an episode.

    It is as if they had all been centred by what is known now. None means that they are right as they are.
    """
    known = envs.centring
    if envs.args.norm_reward or not (known["offset"] or "stored" in known):  # scaled rewards have no fixed unit
        return None
    nothing, is_end = np.zeros(2), np.array([False, True])
    settled = known | {"rewards": range(2**31)}  # so many that `centre` learns nothing from this call
    anywhere, at_an_end = centre(nothing, is_end, nothing[:0], settled, envs.args).tolist()
    before, known["stored"] = known.get("stored", [0.0, 0.0]), [anywhere, at_an_end - anywhere]
    if before == known["stored"]:
        return None
    return known["stored"][0] - before[0], known["stored"][1] - before[1]
