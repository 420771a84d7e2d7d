"""Every test runs on one thread, offline, from one seed, in an empty working folder."""

import os
import signal

import pytest
import torch
from slow_tests import is_slow

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
torch.set_num_threads(1)

# A shell starts its background jobs with Ctrl-C ignored. Every child process would inherit that, and the tests that
# press Ctrl-C would wait in vain. A handler is not inherited, so with one the children start as from a terminal.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # before -m chooses by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if is_slow(item.nodeid):
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    torch.set_num_threads(1)  # again, since training on images raises it
    torch.manual_seed(0)  # or its draws would depend on the process, and on the tests before it
