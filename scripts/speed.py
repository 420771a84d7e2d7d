"""Time training end to end, beside Stable-Baselines3 and beside our own plain paths.

    python scripts/speed.py cartpole --only lstm mamba

Each measurement has a process of its own, and the two sides take turns. Run it on an idle machine. The exit status is
1 if a measurement failed; a missed floor is only reported. speed_cases.py holds the cases.
"""

from __future__ import annotations

if not __package__:
    import cli

    cli.run_file(__file__)

import argparse
import importlib.util
import json
import math
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path

from .cli import load_script
from .processes import Child, describe_exit, handling_stops
from .protocols import Json
from .speed_cases import GROUPS, Group, Job, jobs_of
from .speed_report import Record, best_threads, describe, speed
from .usage import count

CHILD = Path(__file__).resolve().with_name("speed_child.py")


def resolve_args(job: Job) -> Json:
    """All the settings that the job's script would train with."""
    return asdict(load_script(job.script).parse_args(job.flags.split()))


def run_child(folder: Path) -> int:
    """Returns its exit status. However this ends, the child is gone, with any workers that it started."""
    child = Child(CHILD, [], folder / "log", cwd=folder)
    try:
        return child.process.wait()
    finally:
        child.kill()


def describe_failure(status: int, log: str) -> Record:
    lines = [line.strip("│ ") for line in log.splitlines() if any(map(str.isalnum, line))]
    causes = [line for line in lines if line.startswith("Unrecognized")] or lines[-1:]  # tyro ends on a mere hint
    cause = causes[-1] if causes and status > 0 else describe_exit(status)
    return {"error": cause, "log": log[-4000:]}


def measure(job: Job, device: str, threads: int | None = None) -> Record:
    order = asdict(job) | {"device": device, "threads": threads, "args": resolve_args(job) if job.peer else None}
    with tempfile.TemporaryDirectory(prefix="rightnet-speed-") as name:
        folder = Path(name)
        (folder / "order.json").write_text(json.dumps(order | {"launched": time.monotonic()}))
        if status := run_child(folder):
            return order | describe_failure(status, (folder / "log").read_text("utf-8", "replace"))
        return order | json.loads((folder / "result.json").read_text())


def thread_counts(job: Job, earlier: list[Record]) -> list[int | None]:
    """Our scripts choose for themselves. A peer tries one thread and all cores, and from then on has the better."""
    if not job.peer:
        return [None]
    best = best_threads([record for record in earlier if record["name"] == job.name])
    return [best] if best else [*dict.fromkeys([1, load_script(job.script).usable_cores()])]


def measure_group(name: str, group: Group, options: argparse.Namespace) -> Iterator[Record]:
    records: list[Record] = []
    for repeat in range(options.repeats or group.repeats):
        for job in jobs_of(group):
            timed = job if options.seconds is None else replace(job, seconds=options.seconds)
            for threads in thread_counts(job, records):
                records.append({"group": name, "repeat": repeat} | measure(timed, options.device, threads))
                yield records[-1]


def announce(record: Record) -> None:
    outcome = f"failed: {record['error']}" if "error" in record else f"{speed(record):,.0f} steps/s"
    threads = f", threads {record['threads']}" if record["peer"] else ""
    print(f"{record['group']}, repeat {record['repeat'] + 1}, {record['name']}{threads}: {outcome}", file=sys.stderr)


def save(path: Path, records: list[Record]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        load_script("ppo").write_atomically(path, json.dumps({"records": records}, indent=1).encode())
    except (OSError, ValueError) as error:
        sys.exit(f"error: --json {path} cannot be written ({error}): choose another file")


def select(names: list[str], only: list[str] | None) -> dict[str, Group]:
    """The named groups, cut down to the cases whose name holds one of the `only` substrings."""
    for name in names:
        if name not in GROUPS:
            sys.exit(f"error: there is no group {name}: choose from {', '.join(GROUPS)}")
    groups = {name: GROUPS[name] for name in names or GROUPS}
    known = dict.fromkeys(case.job.name for group in groups.values() for case in group.cases)
    for part in only or []:
        if not any(part in name for name in known):
            sys.exit(f"error: --only {part} matches no case: the cases are {'; '.join(known)}")
    for name, group in groups.items():
        cases = [case for case in group.cases if not only or any(part in case.job.name for part in only)]
        groups[name] = group._replace(cases=cases)
    return {name: group for name, group in groups.items() if group.cases}


def check_peers(groups: dict[str, Group]) -> None:
    peers = [job for group in groups.values() for job in jobs_of(group) if job.peer]
    needed = {
        "stable_baselines3": bool(peers),
        "sb3_contrib": any(job.peer == "RecurrentPPO" for job in peers),
        "cv2": any("ALE/" in job.flags for job in peers),
    }
    if missing := [module for module, used in needed.items() if used and not importlib.util.find_spec(module)]:
        fix = "in rightnet's checkout, pip install -e '.[speed]'"
        sys.exit(f"error: the peers need {' and '.join(missing)}: {fix}")


def resolve_device(name: str) -> str:
    ppo = load_script("ppo")
    try:
        return str(ppo.pick_device(replace(ppo.Args(), device=name)))
    except ppo.UsageError as error:
        sys.exit(f"error: {error}")


def duration(word: str) -> float:
    with suppress(ValueError):
        if 0 <= float(word) < math.inf:
            return float(word)
    raise argparse.ArgumentTypeError(f"{word} is out of range: give a number of seconds, 0 or more")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add, record = parser.add_argument, Path("runs", f"speed-{datetime.now():%Y%m%d-%H%M%S}.json")
    add("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)} (all)")
    add("--repeats", type=count, metavar="N", help="measurements of each case (3; for growth 1)")
    add("--seconds", type=duration, metavar="S", help="time whole iterations until S seconds have passed (mostly 3)")
    add("--device", default="cpu", help="cpu, mps, cuda, cuda:N or auto, for both sides (cpu)")
    add("--only", nargs="+", metavar="SUBSTRING", help="keep the cases whose name holds one of these")
    add("--json", type=Path, default=record, metavar="FILE", help="gets each measurement as it ends (a file in runs/)")
    return parser


def run_benchmark(groups: dict[str, Group], options: argparse.Namespace) -> int:
    """Returns the exit status. What was measured is printed even after an interruption."""
    records: list[Record] = []
    save(options.json, records)
    try:
        for name, group in groups.items():
            for record in measure_group(name, group, options):
                records.append(record)
                save(options.json, records)
                announce(record)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    finally:
        print(describe(groups, records))
        print(f"the measurements are in {options.json}", file=sys.stderr)
    return int(any("error" in record for record in records))


def main(argv: list[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    groups = select(options.groups, options.only)
    check_peers(groups)
    options.device = resolve_device(options.device)
    # The child is out of the terminal's reach, so each way of being asked to stop must lead to the code that ends it.
    with handling_stops(signal.default_int_handler):
        return run_benchmark(groups, options)


if __name__ == "__main__":
    sys.exit(main())
