"""Keeps Numba's machine code on disk, in a way that no state of the disk and no other process can upset.

Numba's own cache has an index that numbers a function's versions. Two processes that compile different versions can
take the same number, and a later one then runs code that is for other types. Here a version's file is named after it.
"""

import hashlib
import os
import pickle
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

DIGEST_BYTES = 32


class Files:
    """In place of Numba's IndexDataCacheFile. A file begins with the digest of the rest, as LLVM trusts its input."""

    def __init__(self, folder: str, name: str, source_stamp: Any) -> None:
        self.folder = Path(folder)
        self.name = name
        self.source_stamp = source_stamp

    def path(self, key: Any) -> Path:
        version = hashlib.sha256(repr((key, numba.__version__)).encode()).hexdigest()[:16]
        return self.folder / f"{self.name}.{version}.nbc"

    def load(self, key: Any) -> Any:
        contents = self.path(key).read_bytes()
        digest, pickled = contents[:DIGEST_BYTES], contents[DIGEST_BYTES:]
        if hashlib.sha256(pickled).digest() != digest:
            return None
        made_for, code = pickle.loads(pickled)
        return code if made_for == (key, self.source_stamp) else None

    def save(self, key: Any, code: Any) -> None:
        pickled = dumps(((key, self.source_stamp), code))
        temporary = self.folder / f"{uuid.uuid4().hex}.tmp"
        try:
            temporary.write_bytes(hashlib.sha256(pickled).digest() + pickled)
            os.replace(temporary, self.path(key))
        finally:
            temporary.unlink(missing_ok=True)


class Cache(FunctionCache):
    """What cannot be read is compiled again, and what cannot be written is not kept."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self.files = Files(self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp())
        self._cache_file = self.files

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with suppress(Exception):
            return super().load_overload(sig, target_context)
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


def kept_on_disk(dispatcher: Any) -> Any:
    """What `cache=True` would do for this function of `numba.njit`."""
    with suppress(RuntimeError, OSError, AttributeError):  # there is no folder to write to, or NUMBA_DISABLE_JIT is set
        dispatcher._cache = Cache(dispatcher.py_func)
    return dispatcher
