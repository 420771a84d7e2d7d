"""Shorten the start and the end of the processes that tests begin, by child_site/sitecustomize.py."""

import os
from pathlib import Path


def python_path(*folders):
    """A value for PYTHONPATH."""
    return os.pathsep.join(map(str, [*folders, Path(__file__).resolve().parent / "child_site"]))
