"""Try `advise` on tasks whose answers are known, and count the right, open and wrong ones.

    python scripts/advise_check.py --out runs/known
    python scripts/advise_check.py --outside --out runs/outside

The first takes the tasks of envs/known_answers.py. The second takes other people's, and finds their answers by runs
twenty times as long as the finals. Stopped and run again, it goes on. The exit status is 1 if any answer is wrong.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from rightnet.envs.known_answers import ANSWERS
from rightnet.stored.architectures import ARCHITECTURES
from rightnet.stored.catalogue import ROOT
from rightnet.stored.protocols import Json
from rightnet.stored.runs import read_json
from rightnet.tools.report.document import number
from rightnet.tools.sweep.options import architecture, positive, seed

from .truth import final_steps, find_truth

KNOWN = {task.__name__: answers for task, answers in ANSWERS.items()}
OUTSIDE = {  # Shape no rule on these. The first six are fully observed.
    "CartPole": "CartPole-v1",
    "Acrobot": "Acrobot-v1",
    "Pendulum": "Pendulum-v1",
    "FrozenLake": "FrozenLake-v1",
    "Taxi": "Taxi-v4",
    "InvertedPendulum": "InvertedPendulum-v5",
    "MaskedPendulum": "Pendulum-v1 --masked-indices 2",
    "NoisyCartPole": "popgym-NoisyPositionOnlyCartPoleEasy-v0",
    "RepeatFirst": "popgym-RepeatFirstEasy-v0",
    "Bandit": "popgym-MultiarmedBanditEasy-v0",
    "HigherLower": "popgym-HigherLowerEasy-v0",
    "MineSweeper": "popgym-MineSweeperEasy-v0",
}
RIVALS = [*list(ARCHITECTURES)[1:], "seeing=gru --observe-action --observe-reward"]

Row = dict[str, object]


def judge(advice: Json, memory: str, reward: bool) -> str:
    """Both answers must be right. Under an open one on memory, only a false need for the reward is wrong."""
    if advice["needs_memory"] not in (memory, "open") or (advice["needs_action_and_reward"] and not reward):
        return "wrong"
    if advice["needs_memory"] != memory:
        return "open"
    return "right" if advice["needs_action_and_reward"] == reward else "wrong"


def get_advice(task: str, minutes: float, first_seed: int, out: Path) -> Json:
    if not (out / "report" / "advice.json").exists():
        gym_id, *flags = task.split()
        options = [f"--gym-id={gym_id}", f"--minutes={minutes}", f"--seed={first_seed}", f"--out={out}"]
        subprocess.run([sys.executable, str(ROOT / "scripts" / "advise.py"), *options, "--", *flags], stdout=sys.stderr)
    if not (advice := read_json(out / "report" / "advice.json")):
        sys.exit(f"error: advise gave no answer in {out}")
    return advice


def try_known(name: str, first_seed: int, options: argparse.Namespace) -> Row:
    task = f"rightnet.envs.known_answers:Known{name}-v0"
    advice = get_advice(task, options.minutes, first_seed, options.out / f"{name}-{first_seed}")
    return {
        "Memory": advice["needs_memory"],
        "Action and reward": advice["needs_action_and_reward"],
        "Best": advice["best"],
        "Converged": advice["converged"],
        "Minutes": advice["minutes"],
        "Outcome": judge(advice, *KNOWN[name]),
    }


def try_outside(name: str, first_seed: int, options: argparse.Namespace) -> Row:
    out = options.out / f"{name}-{first_seed}"
    advice = get_advice(OUTSIDE[name], options.minutes, first_seed, out)
    truth = find_truth(OUTSIDE[name], advice, options.rivals, options.truth_seeds, out.with_name(f"{out.name}-truth"))
    memory = "yes" if truth.needs_memory() else "no"
    best = truth.best()
    advised = truth.advised
    return {
        "Finals' steps": f"{final_steps(advice):,}",
        "Memory": f"{advice['needs_memory']} ({advice['reason']})",
        "Truth": memory,
        "ppo-1": number(truth.mean("ppo-1")),
        "Best": f"{best} {number(truth.mean(best))}",
        "Advised": advised and f"{advice['best']} {number(truth.mean(advised))}",
        "Within 5%": bool(advised and truth.is_close_to_the_best(advised)),
        "Outcome": judge(advice, memory, advice["needs_action_and_reward"]),
    }


def parse_options(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/known"), metavar="DIR", help="gets a folder for each try (runs/known)")
    add("--minutes", type=positive, default=5, metavar="M", help="for each try (5)")
    add("--seeds", nargs="+", type=seed, default=[1000, 2000], metavar="N", help="a try for each (1000 2000)")
    add("--tasks", nargs="+", metavar="NAME", help=f"of {', '.join(KNOWN)}; or with --outside, of {', '.join(OUTSIDE)}")
    add("--outside", action="store_true", help="take other people's tasks, and the truth from long runs")
    add("--rivals", nargs="+", type=architecture, default=RIVALS, metavar="NAME", help="of ppo-1 in those (all)")
    add("--truth-seeds", nargs="+", type=seed, default=[501, 502, 503], metavar="N", help="of those (501 502 503)")
    options = parser.parse_args(argv)
    names = [*(OUTSIDE if options.outside else KNOWN)]
    options.tasks = options.tasks or names
    if unknown := [name for name in options.tasks if name not in names]:
        parser.error(f"--tasks {unknown[0]} is not among {', '.join(names)}")
    return options


def main(argv: list[str] | None = None) -> int:
    options = parse_options(argv)
    try_task: Callable[[str, int, argparse.Namespace], Row] = try_outside if options.outside else try_known
    counts: Counter[object] = Counter()
    for first_seed in options.seeds:
        for name in options.tasks:
            row: Row = {"Task": name, "Seed": first_seed, **try_task(name, first_seed, options)}
            if not counts:
                print("|", " | ".join(row), "|\n" + "|---" * len(row) + "|")
            print("|", " | ".join(map(str, row.values())), "|", flush=True)
            counts[row["Outcome"]] += 1
    print(f"\n{counts['right']} right, {counts['open']} open, {counts['wrong']} wrong")
    return int(counts["wrong"] > 0)
