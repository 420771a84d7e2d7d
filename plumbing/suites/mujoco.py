"""Gymnasium's MuJoCo tasks."""

from __future__ import annotations

from ..companions import diagnose


def quieten_mujoco() -> None:
    diagnose("show_mujoco_warnings_once")


def prepare_opengl(gym_id: str) -> None:
    diagnose("choose_opengl", gym_id)  # a lone copy draws nothing
