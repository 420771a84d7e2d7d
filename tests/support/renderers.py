"""Which OpenGL libraries can draw here with no display. MuJoCo is asked directly, not through our code."""

import os
import subprocess
import sys
from functools import cache

import pytest

PACKAGES = {"osmesa": "libosmesa6", "egl": "libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri"}
DRAW = "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8).close()"


@cache
def can_draw(backend):
    """Finding the library is not enough, since libEGL only passes calls on to a driver that may be missing."""
    variables = os.environ | {"MUJOCO_GL": backend, "PYOPENGL_PLATFORM": backend}
    return subprocess.run([sys.executable, "-c", DRAW], env=variables, capture_output=True).returncode == 0


def need_renderer(*backends):
    """Skip the test unless one of these can draw, by default any. CI installs them all, so there it fails instead."""
    backends = backends or tuple(PACKAGES)
    if sys.platform == "linux" and not any(map(can_draw, backends)):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"MuJoCo cannot draw with {' or '.join(backends)}: apt-get install {PACKAGES[backends[0]]}")
