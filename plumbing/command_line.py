"""Reads the flags, and starts or resumes the run."""

from __future__ import annotations

import errno
import io
import json
import math
import re
import sys
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import tyro

from .consent import check_consent
from .errors import UsageError, require
from .files import load_checkpoint
from .lesson import ALIASES, Args, train
from .registry import find_task
from .seam import assistant
from .settings import MOVABLE, SCRIPT
from .source import check_source


def respell(argv: list[str]) -> list[str]:
    """Rewrite what people type (--cuda False, 1e7, 1,3, other names for a flag) into the forms that tyro takes."""
    kinds = {field.name.replace("_", "-"): str(field.type) for field in fields(Args)}
    words: list[str] = []
    flag = ""  # the latest
    for word in argv:
        if word.startswith("--"):
            flag, has_value, word = word[2:].partition("=")
            flag = flag.replace("_", "-")
            flag = ALIASES.get(flag, flag)
            words.append(f"--{flag}")
            if not has_value:
                continue
        kind = kinds.get(flag, "")
        if word == "-h":
            words.append(word)
        elif kind == "bool":
            words[-1] = f"--{flag}" if is_yes(flag, word) else f"--no-{flag}"
        elif kind.startswith(("int", "Count")) and re.fullmatch(r"-?[\d_]*\d(\.\d*)?(e\+?\d\d?)?", word, re.I):
            is_whole_float = re.search("[.eE]", word) and float(word).is_integer()
            words.append(str(int(float(word))) if is_whole_float else word)
        elif kind.startswith("tuple"):
            words += word.strip("[]()").replace(",", " ").split()
        elif words[-1:] == [f"--{flag}"]:
            words[-1] += f"={word}"  # so that a value may begin with a dash
        else:
            words.append(word)
    return words


def is_yes(flag: str, word: str) -> bool:
    yes = word.lower() in ("true", "yes", "on", "1")
    no = word.lower() in ("false", "no", "off", "0")
    require(yes or no, f"--{flag} {word} is not understood: give true or false")
    return yes


def parse_args(argv: list[str]) -> Args:
    """Flags override the defaults, which are the suite's preset or, with --resume, the run's own settings."""
    argv = respell(argv)
    flags = [word for word in argv if word not in ("-h", "--help")]
    first = tyro.cli(Args, args=flags)
    if first.resume is None:
        suite = find_task(first.gym_id)[1]
        first = tyro.cli(Args, args=flags, default=first.defaults(suite))  # a preset may switch on another
        return leave_open(tyro.cli(Args, args=argv, default=first.defaults(suite)), flags, suite)
    checkpoint = load_checkpoint(Path(first.resume))
    check_source(checkpoint, Path(first.resume))
    script = checkpoint["script"]
    require(script == SCRIPT.stem, f"--resume {first.resume} is a run of {script}.py: use that script")
    saved = saved_args(checkpoint)
    args = tyro.cli(Args, args=argv, default=saved)
    check_consent(Path(first.resume), asdict(args), given=asdict(first))
    step = assistant().step_to_return_to(args) or checkpoint["meters"]["global_step"]
    check_resumable(args, saved, step)
    return args


def leave_open(args: Args, flags: list[str], suite: str) -> Args:
    """This script has no defaults that wait for a look at the task."""
    return args


def saved_args(checkpoint: dict[str, Any]) -> Args:
    unknown = ", ".join(sorted(checkpoint["args"].keys() - {field.name for field in fields(Args)}))
    require(not unknown, f"the run has settings that this script lacks ({unknown}): use the script that made it")
    return Args(**checkpoint["args"])


def check_resumable(args: Args, saved: Args, step: float = math.inf) -> None:
    """A run has one set of settings. Only where it runs, what it records and how long it lasts may change."""
    free = {*MOVABLE, "resume", "eval_episodes"}
    if not saved.track:
        free |= {"wandb_project_name", "wandb_entity"}
    if args.total_timesteps >= min(step, saved.total_timesteps):
        free.add("total_timesteps")
    if args.run_dir and Path(args.run_dir).resolve() == Path(str(args.resume)).resolve():
        free.add("run_dir")
    for name, value in asdict(args).items():
        before = getattr(saved, name)
        problem = f"--{name.replace('_', '-')} {value} contradicts the run in {args.resume}, which has {before}"
        require(name in free or value == before, f"{problem}: drop the flag, or start a new run")


def is_finished(args: Args) -> bool:
    with suppress(OSError, ValueError, LookupError):
        folder = Path(str(args.resume))
        summary = json.loads((folder / "summary.json").read_text())
        config = json.loads((folder / "config.json").read_text())
        return summary["status"] == "finished" and config["args"]["total_timesteps"] == args.total_timesteps
    return False


def main(argv: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # on Windows, a pipe would refuse the γ of --help
    try:
        args = parse_args(sys.argv[1:] if argv is None else argv)
        if args.resume and (assistant().return_to_finished(args) or is_finished(args)):
            print(f"{args.resume} is finished. A larger --total-timesteps would extend it.")
        else:
            train(args)
    except UsageError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            sys.exit(f"error: cannot write ({error.strerror}): make room on the disk. The last checkpoint is unharmed.")
        raise
