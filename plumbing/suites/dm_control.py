"""The DeepMind Control suite, through Shimmy, for the script that learns from its pixels."""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import suppress
from ctypes.util import find_library
from typing import Any

import torch
from gymnasium.envs.registration import EnvSpec

SCRIPTS = ("dreamer",)


def prepare_opengl(gym_id: str) -> None:
    """dm_control chooses its renderer when it is imported, and without a display it chooses one that cannot draw."""
    if gym_id.startswith("dm_control/") and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        libraries = ("EGL", "OSMesa") if torch.cuda.is_available() else ("OSMesa", "EGL")
        os.environ.setdefault("MUJOCO_GL", next(filter(find_library, libraries), "disable").lower())
        os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")  # that thread fails loudly at an early exit
    if os.environ.get("MUJOCO_GL", "").lower() in ("egl", "osmesa") and "OpenGL" not in sys.modules:
        with suppress(ImportError):  # torch imports Triton late, which crashes once Mesa has loaded its own LLVM
            importlib.import_module("triton")


def camera_settings(spec: EnvSpec, side: int) -> dict[str, Any]:
    """For square pictures, from the camera that Dreamer's paper uses."""
    return {"render_kwargs": {"height": side, "width": side, "camera_id": 2 if "quadruped" in spec.name else 0}}
