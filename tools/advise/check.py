"""Try `advise` on tasks whose answers are known, and count the right, open and wrong ones.

    python scripts/advise_check.py --out runs/known

The tasks are those of envs/known_answers.py. Stopped and run again, it goes on. The exit status is 1 if any is wrong.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections import Counter
from pathlib import Path

from rightnet.envs.known_answers import ANSWERS
from rightnet.stored.catalogue import ROOT
from rightnet.stored.protocols import Json
from rightnet.stored.runs import read_json
from rightnet.tools.sweep.options import positive, seed


def judge(advice: Json, memory: str, reward: bool) -> str:
    """Both answers must be right. Under an open one on memory, only a false need for the reward is wrong."""
    if advice["needs_memory"] not in (memory, "open") or (advice["needs_action_and_reward"] and not reward):
        return "wrong"
    if advice["needs_memory"] != memory:
        return "open"
    return "right" if advice["needs_action_and_reward"] == reward else "wrong"


def get_advice(name: str, first_seed: int, options: argparse.Namespace) -> Json:
    out = options.out / f"{name}-{first_seed}"
    if not (out / "report" / "advice.json").exists():
        task = f"--gym-id rightnet.envs.known_answers:Known{name}-v0 --minutes {options.minutes} --seed {first_seed}"
        command = [sys.executable, str(ROOT / "scripts" / "advise.py"), *task.split(), f"--out={out}"]
        subprocess.run(command, stdout=sys.stderr)
    if not (advice := read_json(out / "report" / "advice.json")):
        sys.exit(f"error: advise gave no answer in {out}")
    return advice


def main(argv: list[str] | None = None) -> int:
    answers = {task.__name__: known for task, known in ANSWERS.items()}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/known"), metavar="DIR", help="gets a folder for each try (runs/known)")
    add("--minutes", type=positive, default=5, metavar="M", help="for each try (5)")
    add("--seeds", nargs="+", type=seed, default=[1000, 2000], metavar="N", help="a try for each (1000 2000)")
    add("--tasks", nargs="+", choices=answers, default=[*answers], metavar="NAME", help=f"of {', '.join(answers)}")
    options = parser.parse_args(argv)
    counts: Counter[str] = Counter()
    print("| Task | Seed | Memory | Action and reward | Best | Converged | Minutes | Outcome |\n" + "|---" * 8 + "|")
    for first_seed in options.seeds:
        for name in options.tasks:
            advice = get_advice(name, first_seed, options)
            counts[outcome := judge(advice, *answers[name])] += 1
            cells = [advice[key] for key in ("needs_memory", "needs_action_and_reward", "best", "converged")]
            print("|", " | ".join(map(str, [name, first_seed, *cells, advice["minutes"], outcome])), "|", flush=True)
    print(f"\n{counts['right']} right, {counts['open']} open, {counts['wrong']} wrong")
    return int(counts["wrong"] > 0)
