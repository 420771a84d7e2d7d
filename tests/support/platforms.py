"""Skips for what some machines lack. docs/installing.md says where the packages have no wheel."""

import importlib.util
import sys

import pytest


def needs(package):
    """The package is not imported, since dm_control chooses its renderer when it is."""
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs {package}")


def not_on_windows(reason):
    return pytest.mark.skipif(sys.platform == "win32", reason=reason)


needs_bash = not_on_windows("needs bash")
needs_links = not_on_windows("Windows lets few users make symbolic links")
needs_memory_size = not_on_windows("Windows has no sysconf to tell the size of the memory")
needs_peak_memory = not_on_windows("Windows has no meter of a process's peak memory")
needs_signals = not_on_windows("needs POSIX signals")
