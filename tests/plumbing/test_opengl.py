"""DeepMind Control with no display, on machines with OSMesa, with EGL alone and with neither.

Each run is a process of its own: a process chooses its OpenGL library once, and the fault to fear is a crash. Mesa
and Triton each bring an LLVM. If torch imports Triton after Mesa is loaded, the process dies of a segmentation fault.
A fork has Triton already, so each library, and each way of choosing one, is tried once in a fresh process.
"""

import sys

import pytest
from platforms import needs
from renderers import need_renderer
from tiny_runs import FORGET_RIGHTNET, ROOT, logged, read, spawn

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="elsewhere MuJoCo needs no choice of library"),
    needs("dm_control"),
]

FLAGS = """
--gym-id dm_control/cheetah-run-v0 --max-episode-steps 20 --total-timesteps 24 --learning-starts 8 --train-frequency 4
--deter-dim 5 --stoch-dim 2 --hidden-dim 6 --num-layers 1 --cnn-depth 1 --horizon 3 --batch-size 2 --batch-length 4
--buffer-size 100 --open-loop-steps 2 --device cpu --threads 1 --run-dir run
"""
# Runs a script that cannot find the hidden libraries, and then prints the backend that it chose.
HIDING = f"""{FORGET_RIGHTNET}
import ctypes.util, os, runpy, sys
hidden, *sys.argv = sys.argv[1:]
find_library = ctypes.util.find_library
ctypes.util.find_library = lambda name: None if name in hidden.split() else find_library(name)
runpy.run_path(sys.argv[0], run_name="__main__")
print(os.environ["MUJOCO_GL"])
"""


@pytest.fixture(autouse=True)
def headless(monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM", "DISABLE_RENDER_THREAD_OFFLOADING"):
        monkeypatch.delenv(name, raising=False)


def dream(*flags, hidden="", fresh=False):
    """The exit status, the output and the errors of a tiny run of dreamer.py."""
    program = [sys.executable, "-c", HIDING, hidden, ROOT / "dreamer.py"]
    process = spawn(*FLAGS.split(), *flags, program=program, fresh=fresh)
    out, err = process.communicate()
    return process.returncode, out, err


def assert_trained(result, backend):
    status, out, err = result
    assert status == 0, f"exit status {status}: {err}"
    assert "Traceback" not in err and "GLFW" not in err, err
    assert out.split()[-1] == backend
    assert (read("summary")["status"], read("summary")["global_step"]) == ("finished", 24)


def assert_saw_moving_pixels():
    assert logged("losses/observation_loss")[0] > 100
    assert logged("charts/last_frame_error")[0] > 1e-4


@pytest.mark.parametrize("backend, hidden", [("osmesa", "EGL"), ("egl", "OSMesa")], ids=["osmesa", "egl"])
def test_the_only_library_is_chosen(backend, hidden):
    need_renderer(backend)
    assert_trained(dream(hidden=hidden, fresh=backend == "osmesa"), backend)
    assert_saw_moving_pixels()


@pytest.mark.parametrize("backend", ["osmesa", "egl"])
def test_the_library_that_the_user_names_is_used(backend, monkeypatch):
    need_renderer(backend)
    monkeypatch.setenv("MUJOCO_GL", backend)
    assert_trained(dream(fresh=backend == "egl"), backend)
    assert_saw_moving_pixels()


def test_with_neither_pixels_are_refused_in_one_line(tmp_path):
    task = "dm_control/cartpole-swingup-v0"  # MuJoCo warns of cheetah
    status, _, err = dream("--gym-id", task, hidden="OSMesa EGL")
    assert status == 1
    assert len(err.splitlines()) == 1, err
    assert "--obs-type state" in err and "libosmesa6" in err
    assert not (tmp_path / "run").exists()


def test_with_neither_the_state_still_trains():
    assert_trained(dream("--obs-type", "state", hidden="OSMesa EGL"), "disable")
