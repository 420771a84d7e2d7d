"""Turn a tree of run folders into a report on which network to use.

    python scripts/report.py runs/mine

Writes index.html, results.md, results.csv and the figures into report/ in that folder.
"""

from __future__ import annotations

import argparse
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from rightnet.stored.files import write_together
from rightnet.stored.migrations.folders import public_names, renamed
from rightnet.stored.runs import LeftOut, Unusable, decode, find_runs, read_json, read_runs
from rightnet.stored.secrets import without_secrets
from rightnet.stored.settings import slug
from rightnet.stored.usage import UsageError, require

from .across import across_section, horizon_section
from .advice import UNKNOWN, Advice, Answer, advise
from .caveats import cautions
from .document import Block, Code, Figure, Heading, Paragraph, Table, as_csv, as_html, as_markdown, printable
from .figures import drawing
from .groups import Comparison, compare
from .paper import FOLDER, files_for_a_paper
from .task import CSV_COLUMNS, SUCCESS_COLUMNS, csv_rows, task_section

METHOD = [
    "A run's final return is the mean of its last 100 training episodes. Intervals and bands are Student's 95% "
    "intervals of the mean over seeds. Where the seeds of any row split into two groups, those of all rows are widened "
    "to allow for a group that their seeds have missed.",
    "The recommendations rest on tests, and take three seeds or more: the lowest row is dropped for as long as those "
    "left differ at the 5% level. A gap counts as none if it is small both beside what training gained and beside the "
    "spread of one agent's episodes.",
    "Runs are averaged only if their settings, hardware and backend agree, unless a note says otherwise. Times are "
    "those of the training runs themselves, and include any slowing by runs beside them.",
]
OUR_NAMES: tuple[str, ...] = ("task-*-curves", "task-*-returns", "task-*-cost", "task-*-look-back")
OUR_NAMES += ("across-tasks", "improvement", "memory-horizon")
OUR_KINDS = ("figures/{}.png", "paper/{}.pdf", "paper/{}.svg", "paper/{}.tex")
OUR_FILES = [kind.format(name) for kind in OUR_KINDS for name in OUR_NAMES]


class StoredAdvice(msgspec.Struct):
    """As much of report/advice.json as the page shows."""

    sentences: list[str]
    command: str | None = None
    needs_memory: str = ""
    best: str | None = None
    cheapest: str | None = None
    finals: list[str] = []  # the folders of the runs that it rests on


def advice_on(comparison: Comparison, root: Path) -> Advice:
    """Where `advise` has judged these very runs, with its trials to go by too, the report gives no second opinion."""
    with suppress(Unusable):
        stored = decode(root / "report" / "advice.json", StoredAdvice)
        if {root / folder for folder in stored.finals} == {run.folder for run in comparison.runs}:
            return Advice(*(Answer(word or UNKNOWN) for word in (stored.needs_memory, stored.best, stored.cheapest)))
    return advise(comparison)


def stored_lead(folder: Path) -> list[Block]:
    """What `advise` concluded, so that writing the report again does not lose it."""
    if not (path := folder / "advice.json").exists():
        return []
    try:
        advice = decode(path, StoredAdvice)
    except Unusable as reason:
        return [Paragraph(f"The stored advice is not shown ({reason}): run advise again.", "note")]
    lead: list[Block] = [Paragraph(sentence, "advice") for sentence in advice.sentences]
    return [*lead, Code(without_secrets(advice.command))] if advice.command else lead


def count_runs(comparisons: list[Comparison], left_out: list[LeftOut]) -> str:
    used = f"Finished runs: {sum(len(comparison.runs) for comparison in comparisons)}."
    return f"{used} Folders left out, and listed with the reason: {len(left_out)}." if left_out else used


def left_out_table(root: Path, left_out: list[LeftOut]) -> Table:
    names = public_names(read_json(folder / "config.json") for folder, _ in left_out)
    shown = [(renamed(folder.relative_to(root), names), why) for folder, why in sorted(left_out)]
    return Table([{"Folder": folder.as_posix(), "Why": why} for folder, why in shown])


def compose(root: Path, comparisons: list[Comparison], advice: list[Advice], left_out: list[LeftOut]) -> list[Block]:
    blocks: list[Block] = [Paragraph(count_runs(comparisons, left_out))]
    if comparisons:
        columns = ("Task", "Needs memory", "Best", "Cheapest that is not clearly worse")
        cells = [[c.title, *(answer.short for answer in answers)] for c, answers in zip(comparisons, advice)]
        blocks.append(Table([dict(zip(columns, row)) for row in cells]))
    names: set[str] = set()
    for comparison, answers in zip(comparisons, advice):
        name = f"task-{slug(comparison.task)}-{comparison.steps}"
        if name.lower() in names:
            name += f"-{len(names)}"
        names.add(name.lower())
        blocks += task_section(comparison, answers, name)
    blocks += [*across_section(comparisons), *horizon_section(comparisons)]
    if left_out:
        blocks += [Heading(2, "Left out"), left_out_table(root, left_out)]
    return [*blocks, Heading(2, "Method"), *map(Paragraph, METHOD)]


def write(folder: Path, contents: dict[str, bytes]) -> None:
    """Figures of an earlier report go, once the new one is whole. Any other file in the folder stays."""
    files = {folder / name: data for name, data in contents.items()}
    write_together(files)
    for path in [path for pattern in OUR_FILES for path in folder.glob(pattern)]:
        is_new = any(path.samefile(new) for new in files)  # some systems ignore a name's case
        if not is_new:
            path.unlink()


def print_advice(comparison: Comparison, advice: Advice) -> None:
    lines = [answer.long for answer in advice if answer.long] + [f"Note: {words}" for words in cautions(comparison)]
    print("\n  ".join(map(printable, [comparison.title, *lines])))


def publish(
    root: Path, pool_machines: bool = False, *, part: Path = Path(), quiet: bool = False, paper: bool = False
) -> None:
    """Write the report on the runs under `root`, and print its recommendations unless `quiet`.

    Files for a paper are renewed once they have been asked for, so that they never show older runs than the page.
    """
    runs, left_out = read_runs(root, part)
    comparisons = compare(runs, pool_machines, left_out)
    advice = [advice_on(comparison, root) for comparison in comparisons]
    folder = root / "report" / part
    with drawing():
        blocks = [*stored_lead(folder), *compose(root, comparisons, advice, left_out)]
        files = files_for_a_paper(blocks) if paper or (folder / FOLDER).is_dir() else {}
    files |= {block.path: block.png for block in blocks if isinstance(block, Figure)}
    title = f"Which network: {Path(root.resolve().name, part).as_posix()}"
    rows = [row for comparison in comparisons for row in csv_rows(comparison)]
    optional = (*SUCCESS_COLUMNS, "task_code", "baseline")
    columns = CSV_COLUMNS + [name for name in optional if any(name in row for row in rows)]
    texts = {
        "index.html": as_html(title, blocks),
        "results.md": as_markdown(title, blocks),
        "results.csv": as_csv(columns, rows),
    }
    try:
        write(folder, files | {name: text.encode() for name, text in texts.items()})
    except OSError as error:
        raise UsageError(f"{folder} cannot be written ({error.strerror}): link the runs into another folder") from None
    if quiet:
        return
    for comparison, answers in zip(comparisons, advice):
        print_advice(comparison, answers)
    print(printable(f"The report is {folder / 'index.html'}. {count_runs(comparisons, left_out)}"))


def check_tree(root: Path, part: Path) -> None:
    require(root.is_dir(), f"{root} is no folder: name the one that holds the runs, such as runs")
    damaged: list[LeftOut] = []
    parts = {found.part for found in find_runs(root, damaged)}
    require(parts or damaged, f"{root} holds no run folders: name a sweep's --out")
    names = ", ".join(sorted(other.as_posix() for other in parts - {Path()})) or "none"
    require(part in {Path(), *parts}, printable(f"{root} has no part {part}. Its parts are: {names}"))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("root", type=Path, metavar="DIR", help="a folder with runs or exports anywhere below it")
    pooling = "average returns over hardware and backends, and say so; settings are never pooled"
    parser.add_argument("--pool-machines", action="store_true", help=pooling)
    only = "report only this part, such as rate-tuning, into report/NAME/"
    parser.add_argument("--part", type=Path, default=Path(), metavar="NAME", help=only)
    for_a_paper = "also write the figures as PDF and SVG, and the tables as LaTeX, into report/paper/"
    parser.add_argument("--paper", action="store_true", help=for_a_paper)
    options = parser.parse_args(argv)
    try:
        check_tree(options.root, options.part)
        publish(options.root, options.pool_machines, part=options.part, paper=options.paper)
    except UsageError as error:
        sys.exit(f"error: {error}")
