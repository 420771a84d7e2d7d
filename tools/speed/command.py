"""Time training end to end, beside other libraries and our own plain paths.

    python scripts/speed.py cartpole --only lstm mamba
    python scripts/speed.py jax --jax-python PYTHON --purejaxrl CHECKOUT
    python scripts/speed.py leanrl --leanrl CHECKOUT --device cuda

Each measurement has a process of its own, and the two sides take turns. Run it on an idle machine. The exit status is
1 if a measurement failed; a missed floor is only reported. tools/speed/cases.py holds the cases.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import math
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path

from rightnet.assistant.processes import handling_stops
from rightnet.stored.catalogue import load_script
from rightnet.stored.usage import UsageError, count, require, translated_errors

from .cases import GROUPS, JAX_FILE, JAX_PEER, LEANRL, LEANRL_FILE, POMDP_FILE, POMDP_PEER, Group, Job, jobs_of
from .launch import Setting, measure
from .report import Record, best_threads, describe, speed


def thread_counts(job: Job, earlier: list[Record]) -> list[int | None]:
    """Our scripts choose for themselves. A peer tries one thread and all cores, and from then on has the better."""
    if not job.peer:
        return [None]
    if job.peer == JAX_PEER:  # it is held to one core, as our small networks use one
        return [1]
    best = best_threads([record for record in earlier if record["name"] == job.name])
    return [best] if best else [*dict.fromkeys([1, load_script(job.script).usable_cores()])]


def measure_group(name: str, group: Group, options: argparse.Namespace) -> Iterator[Record]:
    setting = Setting(options.device, options.jax_python, options.purejaxrl, options.leanrl, options.pomdp_baselines)
    records: list[Record] = []
    for repeat in range(options.repeats or group.repeats):
        for job in jobs_of(group):
            if options.seconds is not None:
                job = replace(job, seconds=options.seconds, iterations=None)
            for threads in thread_counts(job, records):
                records.append({"group": name, "repeat": repeat} | measure(job, setting, threads))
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
        raise UsageError(f"--json {path} cannot be written ({error}): choose another file") from None


def select(names: list[str], only: list[str]) -> dict[str, Group]:
    """The named groups, cut down to the cases whose name holds one of the `only` substrings."""
    for name in names:
        require(name in GROUPS, f"there is no group {name}: choose from {', '.join(GROUPS)}")
    groups = {name: GROUPS[name] for name in names or GROUPS}
    known = dict.fromkeys(case.job.name for group in groups.values() for case in group.cases)
    for part in only:
        require(any(part in name for name in known), f"--only {part} matches no case: the cases are {'; '.join(known)}")
    for name, group in groups.items():
        cases = [case for case in group.cases if not only or any(part in case.job.name for part in only)]
        groups[name] = group._replace(cases=cases)
    return {name: group for name, group in groups.items() if group.cases}


def unmet_need(group: Group, options: argparse.Namespace) -> str | None:
    jobs = jobs_of(group)
    if any(job.peer == JAX_PEER for job in jobs):
        if not (options.jax_python and options.purejaxrl):
            return "--jax-python PATH and --purejaxrl DIR"
        if options.device != "cpu":
            return "--device cpu"
    if any(job.peer == LEANRL for job in jobs) and not options.leanrl:
        return "--leanrl DIR"
    if any(job.peer == POMDP_PEER for job in jobs) and not options.pomdp_baselines:
        return "--pomdp-baselines DIR"
    if any("--no-cuda-graphs" in job.flags for job in jobs) and not options.device.startswith("cuda"):
        return "--device cuda"
    return None


def keep_possible(groups: dict[str, Group], options: argparse.Namespace) -> dict[str, Group]:
    """A group that lacks something is left out, unless it was asked for by name or no other is left."""
    needs = {name: need for name, group in groups.items() if (need := unmet_need(group, options))}
    for name, need in needs.items():
        if options.groups or len(needs) == len(groups):
            raise UsageError(f"the group {name} needs {need}: give that, or choose another group")
        print(f"note: the group {name} is left out, as it needs {need}", file=sys.stderr)
    return {name: group for name, group in groups.items() if name not in needs}


def check_peers(groups: dict[str, Group]) -> None:
    jobs = [job for group in groups.values() for job in jobs_of(group)]
    if any(job.peer == LEANRL for job in jobs):
        require(importlib.util.find_spec("tensordict"), "LeanRL needs tensordict: pip install tensordict")
    peers = [job for job in jobs if job.peer not in (None, JAX_PEER, LEANRL, POMDP_PEER)]
    needed = {
        "stable_baselines3": bool(peers),
        "sb3_contrib": any(job.peer == "RecurrentPPO" for job in peers),
        "cv2": any("ALE/" in job.flags for job in peers),
    }
    missing = " and ".join(module for module, used in needed.items() if used and not importlib.util.find_spec(module))
    require(not missing, f"the peers need {missing}: in rightnet's checkout, pip install -e '.[speed]'")


def duration(word: str) -> float:
    with suppress(ValueError):
        if 0 <= float(word) < math.inf:
            return float(word)
    raise argparse.ArgumentTypeError(f"{word} is out of range: give a number of seconds, 0 or more")


def interpreter(word: str) -> str:
    if path := shutil.which(word):
        return str(Path(path).absolute())  # not resolved, as following its link would leave a virtual environment
    raise argparse.ArgumentTypeError(f"{word} is no program: give the python of an environment that has JAX")


def checkout(peer: str, file: str, word: str) -> str:
    if Path(word, file).is_file():
        return str(Path(word).resolve())
    raise argparse.ArgumentTypeError(f"{word} has no {file}: give the top folder of a checkout of {peer}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    record = Path("runs", f"speed-{datetime.now():%Y%m%d-%H%M%S}.json")
    add("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)} (all that can run)")
    add("--repeats", type=count, metavar="N", help="measurements of each case (mostly 3)")
    add("--seconds", type=duration, metavar="S", help="time whole iterations for S seconds, not each case's own length")
    add("--device", default="cpu", help="cpu, mps, cuda, cuda:N or auto, for both sides (cpu)")
    add("--only", nargs="+", default=[], metavar="SUBSTRING", help="keep the cases whose name holds one of these")
    add("--jax-python", type=interpreter, metavar="PATH", help="for the group jax: a Python that can run PureJaxRL")
    add("--purejaxrl", type=partial(checkout, JAX_PEER, JAX_FILE), metavar="DIR", help="for jax: your checkout of it")
    add("--leanrl", type=partial(checkout, LEANRL, LEANRL_FILE), metavar="DIR", help="for leanrl: your checkout of it")
    add("--pomdp-baselines", type=partial(checkout, POMDP_PEER, POMDP_FILE), metavar="DIR", help="for sac-core")
    add("--json", type=Path, default=record, metavar="FILE", help="gets each measurement as it ends (a file in runs/)")
    return parser


def run_benchmark(groups: dict[str, Group], options: argparse.Namespace) -> int:
    """Returns the exit status. What was measured is printed even after an interruption."""
    records: list[Record] = []
    is_new = not options.json.is_file()  # an earlier file stays until there is a figure to replace it with
    if is_new:
        save(options.json, records)
    try:
        for name, group in groups.items():
            for record in measure_group(name, group, options):
                records.append(record)
                is_new |= "error" not in record
                if is_new:
                    save(options.json, records)
                announce(record)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    finally:
        print(describe(groups, records))
        print(f"the measurements are in {options.json}" if is_new else f"{options.json} is as it was", file=sys.stderr)
    return int(any("error" in record for record in records))


def main(argv: list[str] | None = None) -> int:
    options = make_parser().parse_args(argv)
    try:
        groups = select(options.groups, options.only)
        with translated_errors(ppo := load_script("ppo")):
            options.device = str(ppo.pick_device(replace(ppo.Args(), device=options.device)))
        groups = keep_possible(groups, options)
        check_peers(groups)
        with handling_stops(signal.default_int_handler):  # each kind of stop must reach the code that ends the child
            return run_benchmark(groups, options)
    except UsageError as error:
        sys.exit(f"error: {error}")
