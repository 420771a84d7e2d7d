"""Gymnasium's MuJoCo tasks."""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import suppress


def prepare_opengl(gym_id: str) -> None:
    if os.environ.get("MUJOCO_GL", "").lower() in ("egl", "osmesa") and "OpenGL" not in sys.modules:
        with suppress(ImportError):  # torch imports Triton late, which crashes once Mesa has loaded its own LLVM
            importlib.import_module("triton")
