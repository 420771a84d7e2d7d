"""The kernels' cache, when it is damaged, unwritable, or written by two at once."""

import errno
import runpy
from pathlib import Path

import numpy as np
import pytest

numba = pytest.importorskip("numba")

from rightnet.fast.kernels import disk_cache  # noqa: E402


@pytest.fixture(autouse=True)
def source(monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(Path("cache").absolute()))
    Path("tiny.py").write_text("def double(x):\n    return x + x\n")


def new_kernel():
    """As a new process would have it."""
    function = runpy.run_path(str(Path("tiny.py").absolute()), run_name=__name__)["double"]
    return disk_cache.kept_on_disk(numba.njit(function))


def compiles(x=3):
    kernel = new_kernel()
    assert kernel(x) == 2 * x
    return not kernel.stats.cache_hits


def flip_a_bit(contents):
    middle = len(contents) // 2
    return contents[:middle] + bytes([contents[middle] ^ 1]) + contents[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:200], lambda x: bytes(len(x)), flip_a_bit])
def test_a_damaged_file_is_compiled_again_and_mended(damage):
    assert [compiles(), compiles()] == [True, False]
    (path,) = Path("cache").rglob("*.nbc")
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_full_disk_only_loses_the_cache(monkeypatch):
    def fill(path, contents):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    assert [compiles(), compiles()] == [True, True]
    assert not [path for path in Path("cache").rglob("*") if path.is_file()]


def test_a_file_that_can_be_neither_read_nor_replaced_is_done_without():
    compiles()
    (path,) = Path("cache").rglob("*.nbc")
    path.unlink()
    path.mkdir()
    assert compiles()


def test_versions_that_are_saved_at_once_are_both_kept(monkeypatch):
    replace = disk_cache.os.replace

    def let_another_go_first(*paths):
        monkeypatch.setattr(disk_cache.os, "replace", replace)
        assert compiles(1.5)
        replace(*paths)

    monkeypatch.setattr(disk_cache.os, "replace", let_another_go_first)
    assert compiles(3)
    assert [compiles(3), compiles(1.5), compiles(np.float32(1.5))] == [False, False, True]


def test_an_edit_is_compiled():
    compiles()
    Path("tiny.py").write_text("def double(x):\n    return x + x  # edited\n")
    assert compiles()
