"""Which of a sweep's flags go to which script, and how a command is written for a shell."""

from __future__ import annotations

import difflib
import shlex
import sys
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

from rightnet.stored.architectures import KNOWN, is_script
from rightnet.stored.catalogue import ROOT, load_script
from rightnet.stored.usage import UsageError, require

RESERVED = {"gym-id": "--gym-id", "env-id": "--gym-id", "seed": "--seeds", "run-dir": "--out", "resume": "--out"}


class Flag(NamedTuple):
    name: str  # with dashes, and without any "no-"
    words: list[str]  # as typed, with its values


def split_flags(words: list[str]) -> list[Flag]:
    flags: list[Flag] = []
    for word in words:
        if word.startswith("--"):
            flags.append(Flag(word[2:].partition("=")[0].replace("_", "-").removeprefix("no-"), []))
        require(flags, f"{word} belongs to no flag: the scripts' flags begin with two dashes")
        flags[-1].words.append(word)
    return flags


def split_text(text: str, option: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{option} {text!r} cannot be split into words ({error}): mend its quotes") from None


def flag_names(script: str) -> set[str]:
    module = load_script(script)
    return {field.name.replace("_", "-") for field in fields(module.Args())} | set(module.ALIASES)


def check_flags(flags: Iterable[Flag], architectures: Iterable[str]) -> None:
    """Each flag must be one that some of these architectures take, and that the sweep does not set itself."""
    known = set().union(*(flag_names(KNOWN[name].script) for name in architectures))
    for name, (typed, *_) in flags:
        require(name not in RESERVED, f"the sweep sets {typed} for each run: use its {RESERVED.get(name)}, before --")
        if name not in known:
            takers = [other for other, architecture in KNOWN.items() if name in flag_names(architecture.script)]
            fixes = [f"it is for {', '.join(takers)}, so drop it or add to --archs"] if takers else []
            fixes += [f"did you mean --{near}?" for near in difflib.get_close_matches(name, known, cutoff=0.75)]
            fixes += ["the sweep's own flags go before --, and `python ppo.py --help` lists a script's"]
            raise UsageError(f"no script of this sweep takes {typed}: {fixes[0]}")


def words_for(script: str, flags: Iterable[Flag]) -> list[str]:
    """The flags that this script takes."""
    names = flag_names(script)
    return [word for flag in flags if flag.name in names for word in flag.words]


def as_words(settings: Mapping[str, object]) -> list[str]:
    return [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def quote(word: str) -> str:
    """For a shell, on one line."""
    if len(f"{word}.".splitlines()) == 1:
        return shlex.quote(word)
    escaped = (chr(byte) if 32 <= byte < 127 and chr(byte) not in "\\'" else f"\\x{byte:02x}" for byte in word.encode())
    return f"$'{''.join(escaped)}'"


def shell_command(architecture: str, words: list[str]) -> str:
    name = KNOWN[architecture].script
    program = [str(ROOT / f"{name}.py")] if (ROOT / "pyproject.toml").exists() else ["-m", f"rightnet.{name}"]
    if is_script(name):
        program = [str(Path(name).absolute())]
    return " ".join(map(quote, [sys.executable, *program, *words]))
