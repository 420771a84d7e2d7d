"""Train architectures on tasks with several seeds, and report which to use.

    python scripts/sweep.py --gym-id CartPole-v1 --out runs/mine -- --masked-indices 1,3 --total-timesteps 2e5

What follows -- goes to the scripts. Run again, it skips what is finished and resumes what was cut off.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path

import filelock

from rightnet.stored.architectures import ARCHITECTURES, KNOWN, is_known
from rightnet.stored.catalogue import ROOT, load_script
from rightnet.stored.protocols import CoreArgs
from rightnet.stored.task_digest import task_digest, task_files
from rightnet.stored.usage import UsageError, count, require
from rightnet.tools.play.look_back import measure_best
from rightnet.tools.report.command import publish

from .flags import as_words, quote
from .jobs import Job, Variant, find_job, read_json
from .local import LocalPool
from .plan import plan
from .queue import Pool, Queue, describe, explain_passed_over, say
from .rates import Tuning
from .ray import ray_pool
from .search import plan_search, undash_tuned

LOOK_BACK_SECONDS = 20  # at most, for all the tasks


def reported_jobs(variants: list[Variant], options: argparse.Namespace) -> list[Job]:
    """Seed by seed, so that a sweep that is cut short has compared all architectures."""
    return [find_job(variant, seed, options.out) for seed in options.seeds for variant in variants]


def print_commands(variants: list[Variant], tuning: Tuning, options: argparse.Namespace) -> None:
    jobs = [job for variant in variants for job in tuning.due(variant)]
    if jobs:
        say(f"These runs choose the {tuning.subject}. After them, the same --dry-run prints the runs to report.")
    ready = [tuning.choose(variant) for variant in variants]
    jobs += reported_jobs([variant for variant in ready if variant], options)
    explain_passed_over(jobs)
    for job in jobs:
        if job.state != "finished":
            name = KNOWN[job.variant.architecture].script
            script = [str(ROOT / f"{name}.py")] if (ROOT / "pyproject.toml").exists() else ["-m", f"rightnet.{name}"]
            print(" ".join(map(quote, [sys.executable, *script, *job.words()])))


def show_sizes(variants: list[Variant]) -> None:
    for task in dict.fromkeys(variant.task for variant in variants):
        say(task)
        for line in dict.fromkeys(describe_size(variant) for variant in variants if variant.task == task):
            say(line)


def describe_size(variant: Variant) -> str:
    sizes = " ".join(as_words(variant.sizes or {}))
    return f"  {variant.architecture:<13}{variant.parameters:>11,} parameters  {sizes}".rstrip()


def record(variants: list[Variant], tuning: Tuning, path: Path) -> None:
    """Add the sizes and settings of this sweep to those of earlier ones in the same folder."""
    records = read_json(path)
    for variant in variants:
        records[variant.stem] = {
            "task": variant.task,
            "architecture": variant.architecture,
            "parameters": variant.parameters,
            "target_parameters": variant.target,
            "sizes": variant.sizes,
            "learning_rate": variant.args.learning_rate,
        }
        records[variant.stem] |= tuning.record(variant)
    load_script("ppo").write_atomically(path, json.dumps(records, indent=1).encode())


def choose_rates(variants: list[Variant], tuning: Tuning, queue: Queue) -> list[Variant]:
    """The variants with their best settings. One whose settings could not be chosen is dropped."""
    if not (tuning.rates or tuning.searches):
        return variants
    if jobs := [job for variant in variants for job in tuning.due(variant)]:
        say(f"Choosing the {tuning.subject}, on seeds {' '.join(map(str, tuning.seeds))}")
        queue.run(jobs)
    tuned = []
    for variant in variants:
        chosen = tuning.choose(variant)
        tuned += [chosen] if chosen else []
        outcome = describe_choice(chosen, tuning) if chosen else "not run, for lack of tuning runs"
        say(f"{variant.architecture} on {variant.task}: {outcome}")
    return tuned


def describe_choice(chosen: Variant, tuning: Tuning) -> str:
    settings = {name: f"{x:g}" if isinstance(x, float) else x for name, x in tuning.chosen(chosen).items()}
    return " ".join(as_words(settings)) or "it has none of the flags to tune"


def candidates(variants: list[Variant], tuning: Tuning) -> list[Variant]:
    """All that may be trained, since the trials of --tune can differ in size."""
    return [trial.variant for variant in variants for trial in tuning.trials(variant)] if tuning.searches else variants


def local_task_files(variants: list[Variant]) -> list[Path]:
    """Those below the working directory. A Ray node needs them all to arrive at the same digests."""
    files = {path for variant in variants for path in task_files(variant.script, variant.args).values()}
    return sorted(path for path in files if path.is_relative_to(Path.cwd()))


def warn_of_edits(variants: list[Variant]) -> None:
    for variant in {variant.args.gym_id: variant for variant in variants}.values():
        then, now = variant.task_source, task_digest(variant.script, variant.args)
        if then and now and then.digest != now.digest:
            edit = f"{variant.args.gym_id} was edited during the sweep, in {then.changes(now)}"
            say(f"warning: {edit}: give the same command again to complete the runs of the new code")


@contextmanager
def claim(out: Path) -> Iterator[None]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(out / ".sweep-lock").acquire(timeout=0)
    except filelock.Timeout:
        raise UsageError(f"another sweep is running in {out}: wait for it, or choose another --out") from None
    except OSError as error:
        raise UsageError(f"--out {out} cannot be written ({error.strerror}): choose another folder") from None
    with lock:
        yield


def named_modules(variants: list[Variant]) -> tuple[set[str], set[str]]:
    """The tasks and the cores that the user has named, and that may therefore be imported."""
    return {x.args.gym_id for x in variants}, {x.args.core for x in variants if isinstance(x.args, CoreArgs)}


def sweep(variants: list[Variant], tuning: Tuning, options: argparse.Namespace) -> int:
    """Returns the exit status."""
    runs = max(len(tuning.jobs(variants)), len(reported_jobs(variants, options)))
    with ExitStack() as closing:
        pool: Pool
        if options.ray_address:
            options.ray_files = [*options.ray_files, *local_task_files(variants)]
            pool = closing.enter_context(ray_pool(candidates(variants, tuning), runs, options))
        else:
            pool = LocalPool(candidates(variants, tuning), runs, options.jobs)
        closing.enter_context(claim(options.out))
        queue = Queue(pool)
        tuned = choose_rates(variants, tuning, queue)
        record(tuned, tuning, options.out / "sweep.json")
        queue.run(reported_jobs(tuned, options))
        for job, cause in queue.failures:
            say(f"failed: {describe(job)}: {cause}\n  its log: {job.log}")
        if not options.ray_address:  # there, this machine may be unable to play
            measure_best(options.out, *named_modules(variants), LOOK_BACK_SECONDS)
        publish(options.out, options.pool_machines)
        warn_of_edits(variants)
    return int(bool(queue.failures) or len(tuned) < len(variants))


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
        if 0 <= (number := float(word)) <= 1:
            return number
    raise argparse.ArgumentTypeError(f"{word} is out of range: a run uses one GPU, so give 0, 1 or a fraction")


def architecture(name: str) -> str:
    if not is_known(name):
        choices = f"{', '.join(KNOWN)}, or your own core as my_module:MyCore"
        raise argparse.ArgumentTypeError(f"invalid choice: {name!r} (choose from {choices})")
    return name


def make_parser() -> argparse.ArgumentParser:
    usage = "%(prog)s --gym-id ID [ID ...] [options] [-- the scripts' flags]"
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], usage=usage, allow_abbrev=False)
    add = parser.add_argument_group("what to run").add_argument
    add("--gym-id", "--env-id", nargs="+", metavar="ID", help="the tasks; your own is my_module:MyEnv-v0")
    add("--task", action="append", default=[], metavar="'ID FLAGS'", help="a task with flags of its own; repeatable")
    add("--base-flags", action="append", default=[], metavar="'FLAGS'", help="for all tasks; their own override them")
    choices = f"{', '.join(KNOWN)}, or your own core as my_module:MyCore (the first 8)"
    add("--archs", nargs="+", type=architecture, default=[*ARCHITECTURES], metavar="NAME", help=choices)
    add("--seeds", nargs="+", type=seed, default=[1, 2, 3], metavar="N", help="the seeds to report (1 2 3)")
    add("--out", type=Path, default=Path("runs/sweep"), metavar="DIR", help="gets the runs and the report (runs/sweep)")
    add = parser.add_argument_group("a fair comparison").add_argument
    add("--params", type=count, metavar="N", help="size every architecture to N parameters, within 5%% (the LSTM's)")
    add("--no-match-params", dest="match_params", action="store_false", help="leave the sizes as they are")
    add("--learning-rates", nargs="+", type=positive, default=[], metavar="RATE", help="choose among these for each")
    searching = "choose among these values of the scripts' flags for each, as in ent-coef=0,0.01 hidden-dim=32,64"
    add("--tune", nargs="+", action="extend", default=[], metavar="FLAG=A,B", help=searching)
    add("--trials", type=count, metavar="N", help="try only N of --tune's combinations, the same for each (all)")
    add("--tuning-seeds", nargs="+", type=seed, metavar="N", help="the seeds that these are chosen on (1001 1002)")
    add = parser.add_argument_group("where to run").add_argument
    add("--jobs", type=count, metavar="N", help="runs at a time (all that the cores, the memory and the GPUs can hold)")
    add("--dry-run", action="store_true", help="print the commands that are still to run, one a line")
    add("--ray-address", metavar="ADDRESS", help="run on this Ray cluster: HOST:PORT or auto")
    add("--pool-machines", action="store_true", help="let the report average returns over hardware and backends")
    add("--cpus-per-run", type=count, metavar="N", help="on Ray (1, or one for each of --env-workers)")
    add("--gpus-per-run", type=gpus, metavar="N", help="on Ray; may be a fraction (1 if the runs suit a GPU)")
    add("--ray-files", nargs="+", type=Path, default=[], metavar="PATH", help="more for the nodes' working directory")
    return parser


def check_ray_options(options: argparse.Namespace) -> None:
    for name in ("cpus_per_run", "gpus_per_run", "ray_files"):
        needless = getattr(options, name) and not options.ray_address
        require(not needless, f"--{name.replace('_', '-')} is for Ray: add --ray-address, or share out with --jobs")


def parse_options(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The sweep's options, and the words for the scripts."""
    split = argv.index("--") if "--" in argv else len(argv)
    parser = make_parser()
    options, unknown = parser.parse_known_args(undash_tuned(argv[:split], set(parser._option_string_actions)))
    require(not unknown, f"the sweep has no {' '.join(unknown)}: a script's flags go after --, and --help lists ours")
    for name in ("archs", "seeds", "learning_rates", "tuning_seeds"):
        setattr(options, name, list(dict.fromkeys(getattr(options, name) or [])))
    require(options.tune or not options.trials, "--trials has nothing to sample: add --tune")
    require(options.match_params or not options.params, "--params contradicts --no-match-params: drop one")
    check_ray_options(options)
    return options, argv[split + 1 :]


def main(argv: list[str] | None = None) -> int:
    try:
        options, words = parse_options(sys.argv[1:] if argv is None else argv)
        with redirect_stdout(sys.stderr):  # what a task prints as it loads is no command
            searches = plan_search(options, words) if options.tune else []
            tuning = Tuning(options.learning_rates, options.tuning_seeds, options.seeds, options.out, searches)
            variants = [trials[0].variant for trials in searches] or plan(options, words)
        show_sizes(candidates(variants, tuning))
        if not options.dry_run:
            return sweep(variants, tuning, options)
        print_commands(variants, tuning, options)
    except UsageError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        return 130
    return 0
