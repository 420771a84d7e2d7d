"""Train architectures on tasks with several seeds, and report which to use.

    python scripts/sweep.py --gym-id CartPole-v1 --out runs/mine -- --masked-indices 1,3 --total-timesteps 2e5

What follows -- goes to the scripts. Run again, it skips what is finished and resumes what was cut off.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

import filelock

from rightnet.stored.architectures import short_name
from rightnet.stored.runs import Baseline, read_json
from rightnet.stored.sources import users_classes
from rightnet.stored.usage import UsageError, require
from rightnet.tools.play.baseline import measure_baseline
from rightnet.tools.play.look_back import measure_best
from rightnet.tools.report.command import publish

from .flags import as_words, shell_command
from .jobs import Job, Variant, find_job, note_baseline, write_json
from .options import parse_options
from .plan import plan
from .queue import Pool, Queue, explain_passed_over, say
from .ray import ray_pool
from .search import plan_search
from .tuning import Contest, Trial
from .warm import WarmPool, likely_seconds

LOOK_BACK_SECONDS = 20  # at most, for all the tasks


def plan_contests(options: argparse.Namespace, words: list[str]) -> list[Contest]:
    def at_each_rate(variant: Variant) -> list[Trial]:
        points = [{"learning_rate": rate} for rate in options.learning_rates] or [{}]
        return [Trial(point, variant.with_settings(**point)) for point in points]

    fields = plan_search(options, words) if options.tune else map(at_each_rate, plan(options, words))
    return [Contest(trials, options.tuning_seeds, options.out) for trials in fields]


def candidates(contests: list[Contest]) -> list[Variant]:
    """All that may be trained."""
    return [trial.variant for contest in contests for trial in contest.trials]


def reported_jobs(winners: Iterable[Variant | None], options: argparse.Namespace) -> list[Job]:
    """Seed by seed, so that a sweep that is cut short has compared all architectures."""
    known = list(filter(None, winners))
    return [find_job(variant, seed, options.out) for seed in options.seeds for variant in known]


def print_commands(contests: list[Contest], options: argparse.Namespace) -> None:
    jobs = [job for contest in contests for job in contest.due()]
    if jobs:
        say("These runs choose the settings. After them, the same --dry-run prints the runs to report.")
    jobs += reported_jobs(map(Contest.winner, contests), options)
    explain_passed_over(jobs)
    for job in jobs:
        if job.state != "finished":
            print(shell_command(job.variant.architecture, job.words()))


def show_sizes(variants: list[Variant]) -> None:
    for task in dict.fromkeys(variant.task for variant in variants):
        say(task)
        for line in dict.fromkeys(describe_size(variant) for variant in variants if variant.task == task):
            say(line)


def describe_size(variant: Variant) -> str:
    sizes = " ".join(as_words(variant.sizes or {}))
    return f"  {short_name(variant.architecture):<13}{variant.parameters:>11,} parameters  {sizes}".rstrip()


def tune(contests: list[Contest], queue: Queue, options: argparse.Namespace) -> list[Variant | None]:
    """The winner of each contest. They join those of earlier sweeps in sweep.json."""
    if jobs := [job for contest in contests for job in contest.due()]:
        say(f"Choosing the settings, on seeds {' '.join(map(str, options.tuning_seeds))}")
        queue.run(jobs)
    winners = [contest.winner() for contest in contests]
    records = read_json(options.out / "sweep.json")
    for contest, winner in zip(contests, winners):
        if options.learning_rates or options.tune:
            say(f"{contest.trials[0].variant.label}: {describe_choice(contest, winner)}")
        if winner:
            records[winner.stem] = contest.record(winner, options.learning_rates, with_trials=bool(options.tune))
    write_json(options.out / "sweep.json", records)
    return winners


def describe_choice(contest: Contest, winner: Variant | None) -> str:
    if not winner:
        return "not run, for lack of tuning runs"
    settings = {name: f"{x:g}" if isinstance(x, float) else x for name, x in contest.choice(winner).items()}
    return " ".join(as_words(settings)) or "it has none of the flags to tune"


def warn_of_edits(variants: list[Variant]) -> None:
    for gym_id, variant in {variant.args.gym_id: variant for variant in variants}.items():
        if files := variant.edited_files():
            fix = "give the same command again to complete the runs of the new code"
            say(f"warning: {gym_id} was edited during the sweep, in {files}: {fix}")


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
    """The tasks, and the cores and encoders, that the user has named, and that may therefore be imported."""
    return {x.args.gym_id for x in variants}, {name for x in variants for name in users_classes(x.args)}


def score_baseline(variants: list[Variant], given: float | str | None) -> Baseline | None:
    if given is None:
        return None
    require(len({variant.task for variant in variants}) == 1, "--baseline is for one task: sweep each by itself")
    with redirect_stdout(sys.stderr):
        return measure_baseline(given, variants[0].script, variants[0].args)


def sweep(contests: list[Contest], options: argparse.Namespace) -> int:
    """Returns the exit status."""
    variants = candidates(contests)
    runs = max(sum(len(contest.jobs()) for contest in contests), len(contests) * len(options.seeds))
    baseline = score_baseline(variants, options.baseline)
    with ExitStack() as closing:
        pool: Pool
        if options.ray_address:
            pool = closing.enter_context(ray_pool(variants, runs, options))
        else:
            pool = WarmPool(variants, options.jobs, likely_seconds, runs)
            closing.callback(pool.close)
        closing.enter_context(claim(options.out))
        queue = Queue(pool)
        winners = tune(contests, queue, options)
        queue.run(jobs := reported_jobs(winners, options))
        if baseline:
            note_baseline(jobs, baseline)
        for job, cause in queue.failures:
            say(f"failed: {job.label}: {cause}\n  its log: {job.log}")
        if not options.ray_address:  # there, this machine may be unable to play
            measure_best(options.out, *named_modules(variants), LOOK_BACK_SECONDS)
        publish(options.out, options.pool_machines)
        warn_of_edits(variants)
    return int(bool(queue.failures) or not all(winners))


def main(argv: list[str] | None = None) -> int:
    try:
        options, words = parse_options(sys.argv[1:] if argv is None else argv)
        with redirect_stdout(sys.stderr):  # what a task prints as it loads is no command
            contests = plan_contests(options, words)
        show_sizes(candidates(contests))
        if not options.dry_run:
            return sweep(contests, options)
        print_commands(contests, options)
    except UsageError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        return 130
    return 0
