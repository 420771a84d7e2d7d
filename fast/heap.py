"""glibc hands freed memory back to the system, and then faults every page of it in again in the next update."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4  # the numbers of mallopt's settings


@cache
def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_large_blocks(wanted: bool = True) -> None:
    """Those over 32 MB. The holes between them can double a run's peak."""
    if libc := glibc():
        libc.mallopt(MMAP_THRESHOLD, 2**25)  # the most that it allows
        libc.mallopt(TRIM_THRESHOLD, -1 if wanted else 2**28)
        libc.mallopt(MMAP_MAX, 0 if wanted else 2**16)


def stop_growing() -> None:
    """The heap stays as it is. A large block that fits none of its holes is borrowed from the system again."""
    if libc := glibc():
        libc.mallopt(MMAP_MAX, 2**16)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    keep_large_blocks(False)
    try:
        yield
    finally:  # the program may go on, as a notebook does
        keep_large_blocks(False)
        if libc := glibc():
            libc.malloc_trim(0)
