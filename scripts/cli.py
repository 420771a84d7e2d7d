"""The `rightnet` command, which runs any training script or tool by its name.

The other commands in this folder, and the tools' child processes, start through `run`. It works in a checkout that is
not installed, which is why this module imports nothing but the standard library.
"""

import ast
import difflib
import importlib
import importlib.metadata
import io
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent
TOOLS = {
    "advise": "tools.advise.command",
    "advise_check": "tools.advise.check",
    "collect": "tools.play.collect",
    "deploy": "tools.deploy.command",
    "evaluate": "tools.play.evaluate",
    "export": "tools.report.export",
    "report": "tools.report.command",
    "speed": "tools.speed.command",
    "sweep": "tools.sweep.command",
}


def load(name: str) -> ModuleType:
    """Import `rightnet.<name>`, where `rightnet` is the folder that holds this file, installed or not."""
    if "rightnet" not in sys.modules:
        sys.modules["rightnet"] = ModuleType("rightnet")
        sys.modules["rightnet"].__path__ = [str(ROOT)]
    return importlib.import_module(f"rightnet.{name}")


def programs_in(folder: Path) -> list[str]:
    """The folder's files that define a `main`. None is imported, as that takes seconds."""
    paths = sorted(folder.glob("[!._]*.py"))
    return [path.stem for path in paths if re.search(rb"^def main\(", path.read_bytes(), re.MULTILINE)]


def find_scripts() -> dict[str, str]:
    """The module of each, by its command."""
    return {name: name for name in programs_in(ROOT)}


def find_tools() -> dict[str, str]:
    """Ours, and any that a user has put in this folder."""
    return TOOLS | {name: f"scripts.{name}" for name in programs_in(ROOT / "scripts") if name != "cli"}


def write_utf8() -> None:
    """On Windows, a pipe would refuse the γ of a help text."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def run(name: str) -> NoReturn:
    """Run the `main` of the module `rightnet.<name>`, in place of the file that Python was given."""
    write_utf8()
    sys.exit(load(name).main(sys.argv[1:]))


def headline(module: str) -> str:
    source = ROOT.joinpath(*module.split(".")).with_suffix(".py").read_bytes()
    return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]


def usage() -> str:
    lines = ["usage: rightnet COMMAND [FLAGS]"]
    for title, programs in (("training scripts", find_scripts()), ("tools", find_tools())):
        lines += ["", f"{title}:", *(f"  {name:<14}{headline(module)}" for name, module in programs.items())]
    return "\n".join([*lines, "", "`rightnet COMMAND --help` lists a command's flags."])


def version() -> str:
    try:
        return f"rightnet {importlib.metadata.version('rightnet')} in {ROOT}"
    except importlib.metadata.PackageNotFoundError:
        return f"rightnet (not installed) in {ROOT}"


def find_command(word: str) -> tuple[str, str]:
    """Its name and its module."""
    commands = find_scripts() | find_tools()
    name = word.removesuffix(".py").replace("-", "_")
    if name not in commands:
        nearest = difflib.get_close_matches(name, commands, n=1)
        fix = f"did you mean {nearest[0]}?" if nearest else f"begin with one of {', '.join(commands)}"
        sys.exit(f"error: rightnet has no command {word}: {fix}")
    return name, commands[name]


def main(argv: list[str] | None = None) -> int | None:
    write_utf8()
    word, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if word in ("-h", "--help", "--version"):
        print(version() if word == "--version" else usage())
        return None
    name, module = find_command(word)
    if argv is None:
        sys.argv[:] = [f"rightnet {name}", *flags]  # argument parsers name the program by this
    return load(module).main(flags)


if __name__ == "__main__":
    sys.exit(main())
