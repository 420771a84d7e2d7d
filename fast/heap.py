"""glibc hands freed memory back to the system, and then faults every page of it in again in the next update."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4  # the numbers of mallopt's settings


@contextmanager
def keeping_freed_memory(large_blocks: bool) -> Iterator[None]:
    """Blocks over 32 MB are kept only if that is asked for: a replay's should be taken up no sooner than it fills."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(MMAP_THRESHOLD, 2**25)  # the most that it allows
    libc.mallopt(TRIM_THRESHOLD, -1 if large_blocks else 2**28)
    libc.mallopt(MMAP_MAX, 0 if large_blocks else 2**16)
    try:
        yield
    finally:  # the program may go on, as a notebook does
        libc.mallopt(TRIM_THRESHOLD, 2**28)
        libc.mallopt(MMAP_MAX, 2**16)
        libc.malloc_trim(0)
