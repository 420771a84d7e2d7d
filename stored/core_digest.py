"""The user's own modules in an agent: a core's, an encoder's, and any that they or an edited script import.

They are found as a task's are, and digested as a script is.
"""

from __future__ import annotations

import sys
from pathlib import Path

from .protocols import Script, ScriptArgs, file_of
from .sources import digest_of, source_of, users_modules
from .task_digest import fingerprint, read_code, users_files

FOLDER = "code"  # in a run folder


def core_files(script: Script, args: ScriptArgs) -> dict[str, Path]:
    """By their labels. A core that is installed as a library has only its own file. It must have been imported."""
    imports = read_code(file_of(script)).imports if source_of(script).edited else ()
    files = users_files([*users_modules(args), *imports])
    for module in users_modules(args):
        library = getattr(sys.modules.get(module), "__file__", None)
        if library and Path(library).is_file() and Path(library) not in files.values():
            files[Path(library).name] = Path(library)
    return files


def core_digest(script: Script, args: ScriptArgs) -> str | None:
    """None if there is no such module. That of a single file is the file's own."""
    digests = [digest_of(path) for _, path in sorted(core_files(script, args).items())]
    return fingerprint(repr(digests)) if len(digests) > 1 else next(iter(digests), None)
