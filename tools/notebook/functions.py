"""`sweep`, `advise` and `report` as functions. Each runs its command, so that it always meets the latest code."""

from __future__ import annotations

import csv
import html
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rightnet.stored.catalogue import ROOT
from rightnet.stored.protocols import Json
from rightnet.stored.runs import read_json
from rightnet.stored.usage import UsageError, require

from .modules import id_of, name_of

Folder = str | os.PathLike[str]
COUNTS = ("total_timesteps", "seeds", "parameters")  # the columns of whole numbers


def as_value(column: str, cell: str | float) -> str | float | None:
    if cell == "":
        return None
    return int(cell) if column in COUNTS else cell


class Report:
    """What a tool has written into `folder`. As the last line of a cell, it shows its page."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.advice: Json = read_json(folder / "advice.json")
        self.page = (folder / "index.html").read_text("utf-8")
        with (folder / "results.csv").open(encoding="utf-8", newline="") as file:
            rows = csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC)
            self.rows: list[Json] = [{name: as_value(name, x) for name, x in row.items()} for row in rows]

    def __repr__(self) -> str:
        return f"Report({str(self.folder)!r})"

    def _repr_html_(self) -> str:
        """In a frame, which keeps the page's style from the notebook's."""
        style = "width: 100%; height: 48rem; border: 0; background: white"
        return f'<iframe title="The report" style="{style}" srcdoc="{html.escape(self.page)}"></iframe>'


def as_word(value: Any) -> str:
    if isinstance(value, Mapping):
        return json.dumps(value)
    return name_of(value) if callable(value) else str(value)


def is_many(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, (str, Mapping))


def as_words(settings: Mapping[str, Any], is_script: bool = False) -> list[str]:
    """`total_timesteps=1e5` is --total-timesteps 1e5. A script takes a list with commas, and a tool with spaces."""
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words += [f"--{flag}"] if value else [f"--no-{flag}"] * (is_script or name == "match_params")
        elif is_many(value):
            parts = [*map(as_word, value)]
            words += [f"--{flag}", *([",".join(parts)] if is_script else parts)]
        elif value is not None:
            words.append(f"--{flag}={as_word(value)}")
    return words


def run_tool(name: str, words: list[str]) -> None:
    """Its output is shown as it comes. An interrupt is passed on, and the runs get the time to save."""
    command = [sys.executable, str(ROOT / "scripts" / f"{name}.py"), *words]
    paths = os.pathsep.join(map(os.path.abspath, sys.path))  # a cell may have added to them
    variables = os.environ | {
        "PYTHONPATH": paths,
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
        "MPLBACKEND": "agg",
    }
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=variables, encoding="utf-8", start_new_session=True, **streams) as process:
        assert process.stdout
        line = ""
        try:
            for line in process.stdout:
                print(line, end="", flush=True)
        except KeyboardInterrupt:
            process.send_signal(signal.SIGTERM)
            print(process.communicate()[0], end="")
            raise
    if process.returncode and not line.startswith("The report is"):  # runs that failed are named, and the rest stands
        raise UsageError(line.rpartition("error: ")[2].strip().replace("go after --", "go in flags={...}"))


def sweep(tasks: Any, *, out: Folder = "runs/sweep", flags: Mapping[str, Any] | None = None, **options: Any) -> Report:
    """Train architectures on tasks with several seeds, and compare them.

    Args:
        tasks: an id or a class of Gymnasium's, or a list of them. The cells may have defined them.
        out: the folder for the runs. Called again, the sweep skips what is finished there.
        flags: for the scripts, as in {"total_timesteps": 1e5}.
        options: those of the command, as in archs=["gru", MyCore], seeds=range(10) or baseline=my_policy.
    """
    require(not isinstance(options.get("seeds"), int), "seeds are a list: give range(5) for five, or [5] for that one")
    ids = [id_of(task) for task in (tasks if is_many(tasks) else [tasks])]
    run_tool("sweep", [*as_words({"gym_id": ids, "out": out} | options), "--", *as_words(flags or {}, True)])
    return Report(Path(out, "report"))


def advise(task: Any, *, out: Folder = "runs/advice", flags: Mapping[str, Any] | None = None, **options: Any) -> Report:
    """Find out which network suits one task, within `minutes`. The arguments are as for `sweep`."""
    run_tool("advise", [*as_words({"gym_id": id_of(task), "out": out} | options), "--", *as_words(flags or {}, True)])
    return Report(Path(out, "report"))


def report(folder: Folder, **options: Any) -> Report:
    """Compare the finished runs in a folder. The options are those of the command, as in paper=True."""
    run_tool("report", [*as_words(options), "--", os.fspath(folder)])
    return Report(Path(folder, "report", options.get("part") or ""))
