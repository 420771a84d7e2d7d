"""Python runs this at the start of each process that a test begins, since conftest.py puts its folder on PYTHONPATH.

Most of those processes import torch, train a few steps and end. Without this, they spend a third of their time
searching the libraries' objects for garbage: again and again while importing, and at the exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
