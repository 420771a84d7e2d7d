"""Gymnasium's MuJoCo tasks."""

from __future__ import annotations

from ..companions import diagnose


def quieten_mujoco() -> None:
    """MuJoCo would repeat a warning for each environment, and also write it to a file in the working directory."""
    diagnose("show_mujoco_warnings_once")
