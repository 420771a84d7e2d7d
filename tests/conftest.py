"""Every test runs on one thread, offline, from one seed, in an empty working folder."""

import gc
import multiprocessing.util
import os
import signal
import subprocess
import sys
from collections import defaultdict

import forking
import pytest
import torch
from parsing import remember_parses
from start_up import python_path

from rightnet.fast import ledger

QUICK_TESTS_PER_FILE = 5

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ["PYTHONPATH"] = python_path(*filter(None, [os.environ.get("PYTHONPATH")]))
torch.set_num_threads(1)
gc.set_threshold(100_000)  # as child_site/sitecustomize.py does for the processes that tests begin
remember_parses()

# A shell starts its background jobs with Ctrl-C ignored. Every child process would inherit that, and the tests that
# press Ctrl-C would wait in vain. A handler is not inherited, so with one the children start as from a terminal.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # before -m chooses by the marks
def pytest_collection_modifyitems(items):
    """`make test-quick` runs the first case of each file's first few tests that are not long."""
    chosen = defaultdict(set)  # the tests' names, by file
    for item in items:
        names = chosen[item.path]
        if item.originalname in names or len(names) == QUICK_TESTS_PER_FILE or item.get_closest_marker("long"):
            item.add_marker("slow")
        else:
            names.add(item.originalname)


def pytest_collection_finish():
    gc.freeze()  # or every collection of garbage walks through all that the test files imported


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    torch.set_num_threads(1)  # again, since training on images raises it
    ledger.begin_run()  # or a line that one test's run has said would be missing from the next
    torch.manual_seed(0)  # or its draws would depend on the process, and on the tests before it


@pytest.fixture
def forked_children(monkeypatch):
    """Every Python process that this one starts, also by the code under test, is a fork. See support/forking.py."""
    if sys.platform == "linux":
        monkeypatch.setattr(subprocess, "Popen", forking.Popen)
        monkeypatch.setattr(multiprocessing.util, "spawnv_passfds", forking.spawn_for_multiprocessing)
