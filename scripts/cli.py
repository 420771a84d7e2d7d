"""The `rightnet` command, which runs any training script or tool by its name.

A tool is a file in this folder with a `main(argv)`. To run as `python scripts/NAME.py` too, where relative imports
would fail, it has these lines above them:

    if not __package__:
        import cli

        cli.run_file(__file__)

That is why this module imports nothing but the standard library.
"""

import ast
import difflib
import importlib
import importlib.metadata
import io
import re
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn, cast

if TYPE_CHECKING:
    from .protocols import Script

ROOT = Path(__file__).resolve().parent.parent
NOT_COMMANDS = ("cli", "sync", "speed_turns")  # these are for a checkout


def find_programs(folder: Path) -> dict[str, Path]:
    """The folder's files that have a `main`, by name. None is imported, as that takes seconds."""
    paths = sorted(path for path in folder.glob("[!._]*.py") if path.stem not in NOT_COMMANDS)
    return {path.stem: path for path in paths if re.search(rb"^def main\(", path.read_bytes(), re.MULTILINE)}


def find_scripts() -> dict[str, Path]:
    return find_programs(ROOT)


def find_tools() -> dict[str, Path]:
    return find_programs(ROOT / "scripts")


def import_file(path: Path) -> ModuleType:
    """Import one of the project's files as a part of `rightnet`, which stands for the checkout if not installed."""
    if "rightnet" not in sys.modules:
        sys.modules["rightnet"] = ModuleType("rightnet")
        sys.modules["rightnet"].__path__ = [str(ROOT)]
    return importlib.import_module(".".join(["rightnet", *path.relative_to(ROOT).with_suffix("").parts]))


@cache
def load_script(name: str) -> "Script":
    return cast("Script", import_file(find_scripts()[name]))


def write_utf8() -> None:
    """On Windows, a pipe would refuse the γ of a help text."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def run_file(file: str) -> NoReturn:
    """Run a tool that was started as a file, this time as a member of its package."""
    write_utf8()
    sys.exit(import_file(Path(file).resolve()).main(sys.argv[1:]))


def headline(path: Path) -> str:
    return (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]


def usage() -> str:
    lines = ["usage: rightnet COMMAND [FLAGS]"]
    for title, programs in (("training scripts", find_scripts()), ("tools", find_tools())):
        lines += ["", f"{title}:", *(f"  {name:<14}{headline(path)}" for name, path in programs.items())]
    return "\n".join([*lines, "", "`rightnet COMMAND --help` lists a command's flags."])


def version() -> str:
    try:
        return f"rightnet {importlib.metadata.version('rightnet')} in {ROOT}"
    except importlib.metadata.PackageNotFoundError:
        return f"rightnet (not installed) in {ROOT}"


def find_command(word: str) -> Path:
    commands = find_scripts() | find_tools()
    name = word.removesuffix(".py").replace("-", "_")
    if name not in commands:
        nearest = difflib.get_close_matches(name, commands, n=1)
        fix = f"did you mean {nearest[0]}?" if nearest else f"begin with one of {', '.join(commands)}"
        sys.exit(f"error: rightnet has no command {word}: {fix}")
    return commands[name]


def main(argv: list[str] | None = None) -> int | None:
    write_utf8()
    word, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if word in ("-h", "--help", "--version"):
        print(version() if word == "--version" else usage())
        return None
    path = find_command(word)
    if argv is None:
        sys.argv[:] = [f"rightnet {path.stem}", *flags]  # argument parsers name the program by this
    return import_file(path).main(flags)


if __name__ == "__main__":
    sys.exit(main())
