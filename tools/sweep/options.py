"""The sweep's command line. `advise` shares its kinds of values, and the options that say where to run."""

from __future__ import annotations

import argparse
import itertools
import math
import re
from contextlib import suppress
from pathlib import Path

from rightnet.stored.architectures import ARCHITECTURES, KNOWN, base_of, is_known, is_script, is_variant, short_name
from rightnet.stored.usage import count, require
from rightnet.tools.play import baseline

SUMMARY = "Train architectures on tasks with several seeds, and report which to use."
OWN = "your own core as my_module:MyCore, an edited script as my_variant.py, or flags as 'NAME=gru --ent-coef 0'"
CHOICES = f"{', '.join(KNOWN)}, {OWN}"


def seed(word: str) -> int:
    if word.isdecimal() and int(word) < 2**63:
        return int(word)
    raise argparse.ArgumentTypeError(f"{word} is no seed: give whole numbers from 0 up, with spaces between them")


def positive(word: str) -> float:
    with suppress(ValueError):
        if 0 < float(word) < math.inf:
            return float(word)
    raise argparse.ArgumentTypeError(f"{word} is out of range: give a number above 0")


def gpus(word: str) -> float:
    with suppress(ValueError):
        if 0 <= float(word) <= 1:
            return float(word)
    raise argparse.ArgumentTypeError(f"{word} is out of range: a run uses one GPU, so give 0, 1 or a fraction")


def architecture(name: str) -> str:
    with suppress(ValueError):  # of quotes that do not close
        if is_known(name):
            return name
    raise argparse.ArgumentTypeError(f"invalid choice: {name!r} (choose from {CHOICES})")


def parse_with_places(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The parser's options and those that say where to run; and the words after --, which are for the scripts."""
    add = parser.add_argument_group("where to run").add_argument
    add("--jobs", type=count, metavar="N", help="runs at a time (all that the cores, the memory and the GPUs can hold)")
    add("--ray-address", metavar="ADDRESS", help="run on this Ray cluster: HOST:PORT or auto")
    add("--cpus-per-run", type=count, metavar="N", help="on Ray (1, or one for each of --env-workers)")
    add("--gpus-per-run", type=gpus, metavar="N", help="on Ray; may be a fraction (1 if the runs suit a GPU)")
    add("--ray-files", nargs="+", type=Path, default=[], metavar="PATH", help="more for the nodes' working directory")
    split = argv.index("--") if "--" in argv else len(argv)
    options, unknown = parser.parse_known_args(undash_tuned(argv[:split], set(parser._option_string_actions)))
    require(not unknown, f"this tool has no {' '.join(unknown)}: a script's flags go after --, and --help lists ours")
    check_variants(options)
    for name in ("cpus_per_run", "gpus_per_run", "ray_files"):
        needless = getattr(options, name) and not options.ray_address
        require(not needless, f"--{name.replace('_', '-')} is for Ray: add --ray-address, or share out with --jobs")
    return options, argv[split + 1 :]


def check_variants(options: argparse.Namespace) -> None:
    for name in filter(is_variant, options.archs):
        twins = {other for other in options.archs if short_name(other).lower() == short_name(name).lower()}
        require(len(twins) == 1, f"--archs has two that would both be called {short_name(name)}: rename one")
        is_edit = is_script(base_of(name))
        require(not (is_edit and options.ray_address), f"--archs {name} cannot run on Ray: use --dry-run and Slurm")


def undash_tuned(argv: list[str], ours: set[str]) -> list[str]:
    """`--tune --ent-coef=0,0.01` without the dashes that would end the list. `ours` are the tool's own options."""
    words, in_list = [], False
    for word in argv:
        if (name := word.partition("=")[0]) in ours:
            in_list = word == "--tune"
        elif in_list and re.match(r"--?[a-z]", name):
            word = word.lstrip("-") + "=" * (name == word)
        words.append(word)
    return words


def make_parser() -> argparse.ArgumentParser:
    usage = "%(prog)s --gym-id ID [ID ...] [options] [-- the scripts' flags]"
    parser = argparse.ArgumentParser(description=SUMMARY, usage=usage, allow_abbrev=False)
    add = parser.add_argument_group("what to run").add_argument
    add("--gym-id", "--env-id", nargs="+", metavar="ID", help="the tasks; your own is my_module:MyEnv-v0")
    add("--task", action="append", default=[], metavar="'ID FLAGS'", help="a task with flags of its own; repeatable")
    add("--base-flags", action="append", default=[], metavar="'FLAGS'", help="for all tasks; their own override them")
    choices = f"{CHOICES} (the first 8)"
    add("--archs", nargs="+", type=architecture, default=[*ARCHITECTURES], metavar="NAME", help=choices)
    add("--seeds", nargs="+", type=seed, metavar="N", help="the seeds to report (1 to 5)")
    add("--out", type=Path, default=Path("runs/sweep"), metavar="DIR", help="gets the runs and the report (runs/sweep)")
    add("--baseline", type=baseline.score_or_policy, metavar="POLICY", help=baseline.HELP)
    add("--dry-run", action="store_true", help="print the commands that are still to run, one a line")
    add = parser.add_argument_group("a fair comparison").add_argument
    add("--params", type=count, metavar="N", help="size every architecture to N parameters, within 5%% (the LSTM's)")
    add("--no-match-params", dest="match_params", action="store_false", help="leave the sizes as they are")
    add("--learning-rates", nargs="+", type=positive, default=[], metavar="RATE", help="choose among these for each")
    searching = "choose among these values of the scripts' flags for each, as in ent-coef=0,0.01 hidden-dim=32,64"
    add("--tune", nargs="+", action="extend", default=[], metavar="FLAG=A,B", help=searching)
    add("--trials", type=count, metavar="N", help="try only N of --tune's combinations, the same for each (all)")
    add("--tuning-seeds", nargs="+", type=seed, metavar="N", help="the seeds that these are chosen on (1001 1002)")
    add("--pool-machines", action="store_true", help="let the report average returns over hardware and backends")
    return parser


def parse_options(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The sweep's options, and the words for the scripts."""
    options, words = parse_with_places(make_parser(), argv)
    options.has_default_seeds = not options.seeds
    options.seeds = options.seeds or [1, 2, 3, 4, 5]
    for name in ("archs", "seeds", "learning_rates", "tuning_seeds"):
        setattr(options, name, list(dict.fromkeys(getattr(options, name) or [])))
    require(options.tune or not options.trials, "--trials has nothing to sample: add --tune")
    require(options.match_params or not options.params, "--params contradicts --no-match-params: drop one")
    tunes = options.learning_rates or options.tune
    require(tunes or not options.tuning_seeds, "--tuning-seeds has nothing to tune: add --learning-rates or --tune")
    for number in options.tuning_seeds:
        require(number not in options.seeds, f"--tuning-seeds {number} is in --seeds too: tune on seeds that are not")
    unreported = (number for number in itertools.count(1001) if number not in options.seeds)
    options.tuning_seeds = options.tuning_seeds or list(itertools.islice(unreported, 2))
    return options, words
