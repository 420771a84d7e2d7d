"""Gymnasium's MuJoCo tasks."""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import suppress

from ..companions import diagnose


def quieten_mujoco() -> None:
    diagnose("show_mujoco_warnings_once")


def prepare_opengl(gym_id: str) -> None:
    diagnose("choose_opengl", gym_id)
    if os.environ.get("MUJOCO_GL", "").lower() in ("egl", "osmesa") and "OpenGL" not in sys.modules:
        with suppress(ImportError):  # torch imports Triton late, which crashes once Mesa has loaded its own LLVM
            importlib.import_module("triton")
