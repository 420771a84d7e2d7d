"""Gymnasium's MuJoCo tasks."""

from __future__ import annotations

import sys
from functools import cache


def quieten_mujoco() -> None:
    """MuJoCo would repeat a warning for each environment, and also write it to a file in the working directory."""
    mujoco = sys.modules["mujoco"]
    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(cache(lambda text: print(f"warning: MuJoCo: {text}", file=sys.stderr)))
