"""Frees observations from odd units under --no-norm-obs, which is the default of the scripts that keep a replay."""

from __future__ import annotations

import numpy as np

from .ranges import FeatureStats

SCRIPTS = ("dqn_atari", "apex_dqn", "sac")


def standardise(stats: FeatureStats, x: np.ndarray, wanted: bool) -> np.ndarray:
    return stats.scale(x - stats.mean) if wanted else stats.tame(x) if stats.exact else x
