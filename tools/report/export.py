"""Pack finished runs, without their checkpoints and with thinned curves, into one file for each task.

    python scripts/export.py runs/mine results/mine
    python scripts/export.py results/mine runs/again --unpack

The copy has all that a report reads, and no credentials. A run that is there already is never replaced.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from rightnet.stored.files import write_together
from rightnet.stored.migrations.folders import public_names, renamed
from rightnet.stored.protocols import Json
from rightnet.stored.runs import (
    LOOK_BACK,
    PACKED,
    LeftOut,
    Line,
    Record,
    Run,
    read_json,
    read_runs,
    stays_inside,
    tuning_part,
)
from rightnet.stored.secrets import without_secrets
from rightnet.stored.settings import slug
from rightnet.stored.usage import UsageError, require

from .document import printable
from .groups import group_by


def record_of(run: Run) -> Record:
    """With five digits to each point of its curve, and without credentials."""
    assert run.record
    metrics = msgspec.structs.replace(
        run.record.metrics,
        steps=list(map(round, run.curve.steps)),
        seconds=[float(f"{x:.5g}") for x in run.curve.seconds],
        returns=[float(f"{x:.5g}") for x in run.curve.returns],
    )
    return msgspec.structs.replace(run.record, config=without_secrets(run.record.config), metrics=metrics)


def as_json(contents: Json) -> bytes:
    return (json.dumps(contents, indent=1) + "\n").encode()


def pack(records: dict[Path, Json], target: Path, part: Path, runs: dict[Path, Run]) -> None:
    """Add each run to its task's file, under the path that is its key."""
    for task, places in group_by(runs, lambda place: slug(runs[place].task)).items():
        path = target / f"{task}{PACKED}"
        lines = path.read_bytes().splitlines() if path.exists() else []
        for place in places:
            own_part = "/".join((part / runs[place].part).parts)
            line = Line(part=own_part, folder=place.as_posix(), run=record_of(runs[place]))
            lines.append(json.dumps(msgspec.to_builtins(line), separators=(",", ":")).encode())
        write_together({path: b"\n".join(lines) + b"\n"})
    add_records(target / "sweep.json", {(part / stem).as_posix(): entry for stem, entry in records.items()})


def unpack(records: dict[Path, Json], target: Path, part: Path, runs: dict[Path, Run]) -> None:
    """Each sweep gets its sweep.json back, two folders above its runs."""
    for place, run in runs.items():
        write_folder(run, target / place)
    stems = [stem for stem in records if stem.is_relative_to(part)]
    for out, own in group_by(stems, lambda stem: stem.relative_to(part).parent.parent).items():
        if any(place.parent.parent == out for place in runs):  # or else it is another part's
            add_records(target / out / "sweep.json", {"/".join(stem.parts[-2:]): records[stem] for stem in own})


def write_folder(run: Run, folder: Path) -> None:
    """The folder appears whole or not at all."""
    record = record_of(run)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "run")
        draft.mkdir()
        (draft / "config.json").write_bytes(as_json(record.config))
        (draft / "summary.json").write_bytes(as_json(record.summary))
        metrics = record.metrics.as_lines(run.summary.global_step, run.summary.train_seconds or 0)
        (draft / "metrics.jsonl").write_bytes(metrics)
        if record.look_back:
            (draft / LOOK_BACK).write_bytes(as_json(record.look_back))
        draft.rename(folder)


def sweep_records(source: Path, names: dict[str, str]) -> dict[Path, Json]:
    """The sizes and rates that each sweep chose, by how the paths of their runs begin."""
    return {
        renamed(path.parent.relative_to(source) / key, names): without_secrets(entry)
        for path in sorted(source.rglob("sweep.json"))
        for key, entry in read_json(path).items()
        if stays_inside(key)
    }


def add_records(path: Path, records: Json) -> None:
    if records:
        write_together({path: as_json(read_json(path) | records)})


def new_places(runs: list[Run], source: Path, part: Path, as_folders: bool) -> Iterator[tuple[Path, Run]]:
    """The runs to copy, each with its path in the copy. To unpack is to take one part, with its tuning."""
    for run in runs:
        path = run.folder.relative_to(source) if run.folder != source else Path(source.resolve().name)
        if not as_folders:
            yield part / path, run
        elif path.is_relative_to(part) and run.part == part / tuning_part(path.relative_to(part)):
            yield path.relative_to(part), run


def export(source: Path, target: Path, part: Path, as_folders: bool) -> int:
    """Returns the exit status: 1 if another run holds the place of one."""
    runs, left_out = read_runs(source, part=None)
    names = public_names(run.record.config for run in runs if run.record)
    places = {renamed(place, names): run for place, run in new_places(runs, source, part, as_folders)}
    require(places, f"{source / part if as_folders else source} holds no finished runs: name a sweep's --out")
    there = {run.folder: record_of(run) for run in read_runs(target, part=None)[0]}
    new, clashes = {}, []
    for place, run in places.items():
        folder, record = target / place, record_of(run)
        if folder not in there and not folder.exists():
            new[place] = run
        elif folder not in there or (there[folder].config, there[folder].summary) != (record.config, record.summary):
            clashes.append(LeftOut(run.folder, f"{folder} holds something else: move that, or choose another folder"))
    (unpack if as_folders else pack)(sweep_records(source, names), target, part, new)
    for folder, reason in left_out + clashes:
        print(printable(f"not copied: {folder}: {reason}"), file=sys.stderr)
    print(printable(f"Runs copied into {target}: {len(new)}. There already: {len(places) - len(new) - len(clashes)}."))
    return int(bool(clashes))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("source", type=Path, metavar="DIR", help="a folder with runs or exports anywhere below it")
    add("target", type=Path, metavar="COPY", help="the folder that gets them")
    add("--part", type=Path, default=Path(), metavar="NAME", help="store them apart; with --unpack, take that part")
    add("--unpack", action="store_true", help="write a folder for each run, from which a sweep can go on")
    options = parser.parse_args(argv)
    source, target = options.source, options.target
    try:
        inside = target.resolve().is_relative_to(source.resolve())
        require(not inside, f"{target} is within {source}, where a report would meet each run twice: go outside it")
        require(stays_inside(str(options.part)), f"--part {options.part} is no name: give a word, such as further")
        return export(source, target, options.part, options.unpack)
    except UsageError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {target} cannot be written ({error.strerror}): choose another folder")
