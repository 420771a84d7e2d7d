"""An earlier version of rightnet as the speed benchmark's baseline: how it is found, and how it alone gets loaded."""

from __future__ import annotations

import importlib
import io
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from rightnet.stored.catalogue import ROOT

PACKAGES = ("rightnet", "fast", "envs", "cores")  # the names under which the project's files can be imported


def archive(commit: str) -> zipfile.ZipFile:
    command = ["git", "-C", str(ROOT), "archive", "--format=zip", "--end-of-options", commit]
    try:
        return zipfile.ZipFile(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
    except subprocess.CalledProcessError as error:
        cause = error.stderr.decode(errors="replace").strip()
    except OSError as error:
        cause = str(error)
    fix = "give a commit of this checkout, or a folder that holds that version"
    sys.exit(f"error: --earlier {commit} is no folder, and git cannot unpack it ({cause}): {fix}")


def check_version(root: Path, word: str) -> Path:
    if root == ROOT:
        sys.exit(f"error: --earlier {word} is this very checkout: give a commit, such as HEAD, or another folder")
    if not ((root / "ppo.py").is_file() and (root / "fast").is_dir()):
        sys.exit(f"error: --earlier {word} lacks ppo.py or fast/: give a whole version of rightnet")
    return root


@contextmanager
def unpacked(word: str) -> Iterator[Path]:
    """The folder of the version that --earlier names. A commit gets a temporary one."""
    if Path(word).is_dir():
        yield check_version(Path(word).resolve(), word)
        return
    with tempfile.TemporaryDirectory(prefix="rightnet-earlier-") as name:
        archive(word).extractall(name)
        yield check_version(Path(name).resolve(), word)


def project_modules() -> dict[str, ModuleType]:
    return {name: module for name, module in sys.modules.copy().items() if name.partition(".")[0] in PACKAGES}


def load_earlier(root: Path, script: str) -> ModuleType:
    """From now on `rightnet`, where a script looks for fast/, stands for that folder in this process."""
    for name in project_modules():
        del sys.modules[name]
    sys.modules["rightnet"] = ModuleType("rightnet")
    sys.modules["rightnet"].__path__ = [str(root)]
    return importlib.import_module(f"rightnet.{script}")


def loaded_files(root: Path) -> list[str]:
    """The project's files that this process has imported, relative to `root`. It is an error if any lies elsewhere.

    That can happen: where a folder lacks a module, an editable install supplies its own.
    """
    files = [getattr(module, "__file__", None) for module in project_modules().values()]
    paths = sorted(Path(file).resolve() for file in files if file)
    fix = "give --earlier a whole version of rightnet"
    if strays := [str(path) for path in paths if not path.is_relative_to(root)]:
        sys.exit(f"error: the earlier version loaded {', '.join(strays)} from outside {root}: {fix}")
    if not any(path.is_relative_to(root / "fast") for path in paths):
        sys.exit(f"error: the earlier version ran without its fast/: {fix}")
    return [path.relative_to(root).as_posix() for path in paths]
