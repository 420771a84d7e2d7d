"""Read what a shell script hands to the sweep, so that a test can run it without starting one more Python."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def run_shell(script, *words, python=sys.executable):
    if sys.platform == "win32":
        pytest.skip("needs bash")
    done = subprocess.run(["bash", script, *words], env=os.environ | {"PYTHON": python}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sweep_words(script, *words):
    Path("echo").write_text("#!/bin/sh\nshift\nprintf '%s\\0' \"$@\"")
    Path("echo").chmod(0o755)
    return run_shell(script, *words, python="./echo").split("\0")[:-1]
