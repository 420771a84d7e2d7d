"""Copy finished runs, without their checkpoints and with thinned curves, into a folder small enough to publish.

    python scripts/export.py runs/mine results/mine

The copy has all that a report reads. A run that is there already is never replaced.
"""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from rightnet.stored.runs import TUNING_FOLDER, LeftOut, Run, read_runs
from rightnet.stored.usage import UsageError, require
from rightnet.tools.sweep.jobs import read_json

from .document import printable
from .look_back_record import RECORD

COPIED = ("config.json", "summary.json")


def thinned_metrics(run: Run) -> str:
    """The curve as a report draws it, its success rate and median KL, and a last row that shows it to be whole."""
    rows = [
        {
            "global_step": round(step),
            "metrics/train_seconds": float(f"{seconds:.5g}"),
            "charts/episodic_return": float(f"{score:.5g}"),
        }
        for step, seconds, score in zip(*run.curve)
    ]
    if run.success_rate is not None:
        rows[-1]["charts/is_success"] = run.success_rate
    if run.update_kl is not None:
        rows[-1]["losses/approx_kl"] = run.update_kl
    if rows[-1]["global_step"] < run.summary.global_step:
        rows.append({"global_step": run.summary.global_step, "metrics/train_seconds": run.summary.train_seconds or 0})
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)


def copy_run(run: Run, folder: Path) -> None:
    """The folder appears whole or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (draft := Path(scratch, "run")).mkdir()
        for name in COPIED:
            shutil.copyfile(run.folder / name, draft / name)
        if (run.folder / RECORD).exists():
            shutil.copyfile(run.folder / RECORD, draft / RECORD)
        (draft / "metrics.jsonl").write_text(thinned_metrics(run))
        draft.rename(folder)


def copy_sweep_records(source: Path, target: Path) -> None:
    """Each sweep's sizes and rates, added to those that are there."""
    for path in source.rglob("sweep.json"):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(json.dumps(read_json(copy) | read_json(path), indent=1) + "\n")


def read_with_tuning(root: Path) -> tuple[list[Run], list[LeftOut]]:
    """The runs that chose the learning rates are part of the record too."""
    runs, left_out = read_runs(root)
    for tuning in [item for item in left_out if item.folder.name == TUNING_FOLDER and item.folder != root]:
        left_out.remove(tuning)
        more_runs, more_left_out = read_runs(tuning.folder)
        runs, left_out = runs + more_runs, left_out + more_left_out
    return runs, left_out


def export(source: Path, target: Path) -> int:
    """Returns the exit status: 1 if another run holds the place of one."""
    runs, left_out = read_with_tuning(source)
    require(runs, f"{source} holds no finished runs: name a sweep's --out")
    copied, clashes = 0, []
    for run in runs:
        folder = target / run.folder.relative_to(source)
        if not folder.exists():
            copy_run(run, folder)
            copied += 1
        elif any(read_json(folder / name) != read_json(run.folder / name) for name in COPIED):
            clashes.append(LeftOut(run.folder, f"{folder} holds something else: move that, or choose another folder"))
    copy_sweep_records(source, target)
    for folder, reason in left_out + clashes:
        print(printable(f"not copied: {folder}: {reason}"), file=sys.stderr)
    print(printable(f"Runs copied into {target}: {copied}. There already: {len(runs) - copied - len(clashes)}."))
    return int(bool(clashes))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", type=Path, metavar="DIR", help="a folder with run folders anywhere below it")
    parser.add_argument("target", type=Path, metavar="COPY", help="gets them, under the same names")
    options = parser.parse_args(argv)
    source, target = options.source, options.target
    try:
        inside = target.resolve().is_relative_to(source.resolve())
        require(not inside, f"{target} is within {source}, where a report would meet each run twice: go outside it")
        return export(source, target)
    except UsageError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {target} cannot be written ({error.strerror}): choose another folder")
