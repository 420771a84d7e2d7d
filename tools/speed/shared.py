"""Time runs that share this machine, with their default threads and with --threads 1.

    python scripts/speed_shared.py
    python scripts/speed_shared.py --script dqn_atari.py --flags="--gym-id ALE/Pong-v5 --learning-starts 500"

The clock starts when every run has logged twice. Run it on an idle machine.
"""

from __future__ import annotations

import argparse
import json
import shlex
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from rightnet.assistant.processes import Child

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 120  # seconds, for a run's next row


def rows_of(folder: Path) -> list[dict[str, float]]:
    with suppress(FileNotFoundError):
        return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().split("\n")[:-1]]
    return []


def wait_for_rows(runs: dict[Path, Child], wanted: list[int]) -> list[int]:
    """Returns how many rows each run has by then."""
    deadline = time.monotonic() + PATIENCE
    while True:
        counts = [len(rows_of(folder)) for folder in runs]
        if all(count >= least for count, least in zip(counts, wanted)):
            return counts
        for folder, child in runs.items():
            if child.poll() is not None:
                raise SystemExit(f"error: a run has ended:\n{folder.with_suffix('.log').read_text()}")
        if time.monotonic() > deadline:
            raise SystemExit(f"error: a run has logged nothing for {PATIENCE} seconds")
        time.sleep(0.25)


def steps_per_second(script: Path, flags: list[str], count: int, seconds: float) -> float:
    """Of `count` runs together."""
    with ExitStack() as closing:
        scratch = Path(closing.enter_context(tempfile.TemporaryDirectory(prefix="rightnet-speed-")))
        runs = {}
        for folder in (scratch / str(number) for number in range(count)):
            runs[folder] = Child(script, [*flags, "--run-dir", str(folder)], folder.with_suffix(".log"))
            closing.callback(runs[folder].kill)
        firsts = wait_for_rows(runs, [2] * count)
        time.sleep(seconds)
        wait_for_rows(runs, [first + 1 for first in firsts])
        return sum(rate(rows_of(folder)[first - 1 :]) for folder, first in zip(runs, firsts))


def rate(rows: list[dict[str, float]]) -> float:
    steps, seconds = (rows[-1][tag] - rows[0][tag] for tag in ("global_step", "metrics/train_seconds"))
    return steps / seconds


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--script", type=Path, default=ROOT / "ppo.py", help="the training script's file")
    parser.add_argument("--flags", default="--gym-id ALE/Pong-v5", help="its flags")
    parser.add_argument("--runs", type=int, default=4, help="how many share the machine")
    parser.add_argument("--seconds", type=float, default=15, help="of each measurement")
    parser.add_argument("--against", type=Path, help="another version of the script, to time alone too")
    options = parser.parse_args(argv)
    flags = [*shlex.split(options.flags), "--device", "cpu", "--no-save-model"]

    def measure(label: str, script: Path, count: int, *more: str) -> float:
        speed = steps_per_second(script.resolve(), [*flags, *more], count, options.seconds)
        print(f"{label}: {speed:,.0f} steps/s", flush=True)
        return speed

    if options.against:
        measure(f"{options.against} alone", options.against, 1)
    measure("one run alone", options.script, 1)
    single = measure(f"{options.runs} runs with --threads 1", options.script, options.runs, "--threads", "1")
    usual = measure(f"{options.runs} runs with the default threads", options.script, options.runs)
    print(f"The default threads reach {usual / single:.0%} of --threads 1.")
    return 0
