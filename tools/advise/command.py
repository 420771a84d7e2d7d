"""Find out which network suits a task, within a given time, and say so in a few sentences.

    python scripts/advise.py --gym-id my_module:MyEnv-v0 --minutes 30 --out runs/mine

It chooses the budgets, the rates and the seeds. What follows -- goes to the scripts. Run again, it goes on where it was
stopped; with more --minutes, it adds to what it has. docs/advise.md explains the stages and the rules.
"""

from __future__ import annotations

import argparse
import math
import sys
import time
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path

from rightnet.plumbing.registry import search_here_first
from rightnet.plumbing.spans import LONGEST_ROLLOUT, choose_spans, fewer_envs, longest_rollout
from rightnet.stored.architectures import ARCHITECTURES, has_core, is_variant, named_flags
from rightnet.stored.catalogue import load_script
from rightnet.stored.core_digest import core_digest
from rightnet.stored.migrations import RELEASES
from rightnet.stored.protocols import Json
from rightnet.stored.sources import source_of, users_modules
from rightnet.stored.task_digest import task_digest
from rightnet.stored.usage import UsageError, require, translated_errors
from rightnet.tools.play.baseline import HELP as BASELINE_HELP
from rightnet.tools.play.baseline import score_or_policy
from rightnet.tools.sweep import options as sweep
from rightnet.tools.sweep.command import claim, score_baseline
from rightnet.tools.sweep.flags import as_words, check_flags, split_flags
from rightnet.tools.sweep.jobs import Variant, begun_in, note_baseline
from rightnet.tools.sweep.plan import Task, is_ppo, plan_task, resolve
from rightnet.tools.sweep.queue import Failure, Pool, say
from rightnet.tools.sweep.ray import ray_pool
from rightnet.tools.sweep.warm import WarmPool, can_keep_warm

from .clock import GRU_SECONDS, IMAGE_SECONDS, Clock, Costs, TimedQueue
from .record import Record, gather, is_enough, stages_of, was_asked
from .report import conclude
from .slow import advise_on_slow_task, is_too_slow_for_ppo
from .stages import TRIALS_FOLDER, Field, Round
from .survey import Survey, describe_spans, survey
from .verdict import decide

LOADING = 3.0  # seconds that Python has taken to get this far, about
ASKED_BY_ADVICE = ("observe-action", "observe-reward", "frame-stack", "obs-stack")
USEFUL_ROLLOUTS, RUNS_IN_ALL = 25, 40  # the shortest finals that tell much, and the whole in runs of that length
WORTH_A_ROUND = 0.15  # less new time than this share of the whole is not worth starting on


def read_task(options: argparse.Namespace, words: list[str]) -> Task:
    """With an earlier release's defaults, if that began this very advice."""
    flags = split_flags(words)
    for flag in flags:
        require(flag.name not in ASKED_BY_ADVICE, f"advise tries {flag.words[0]} itself: drop it, or use the sweep")
        require(flag.name != "seed", "--seed goes before --")
    check_flags(flags, options.archs)
    task = Task(options.gym_id, flags, options.archs)
    roots = (options.out, options.out / TRIALS_FOLDER)
    for release in (None, *RELEASES) if (options.out / "advise.json").exists() else ():
        if was_asked(options.out, what_is_asked(options, then := task._replace(release=release))):
            if release:
                say(f"note: {release.note}")
            return then._replace(begun=tuple(x for root in roots for x in begun_in(root, task.gym_id)))
    return task


def first_variant(task: Task) -> Variant:
    """ppo-1 as the flags leave it, for looking at the task."""
    with translated_errors(script := load_script("ppo")):
        variant = resolve(task, "ppo-1")
        script.check_args(variant.args)
    return variant


def code_of(variant: Variant) -> str | None:
    """Of the user's modules in its agent."""
    for module in users_modules(variant.args):
        search_here_first(module)
    return core_digest(variant.script, variant.args)


def what_is_asked(options: argparse.Namespace, task: Task) -> Json:
    """All that makes it another question. Where the runs compute does not."""
    first = first_variant(task)
    variants = [resolve(task, name) for name in options.archs]
    cores = {variant.architecture: code for variant in variants if (code := code_of(variant))}
    return ({"cores": cores} if cores else {}) | {
        "settings": {variant.architecture: variant.settings for variant in variants},
        "edits": {variant.architecture: source_of(variant.script).edit for variant in variants},
        "task": source.digest if (source := task_digest(first.script, first.args)) else None,
        "seed": options.seed,
    }


def look_at_task(first: Variant, plan: Json, clock: Clock) -> Survey:
    """Once; but a look that was too short to see an episode is taken again, if no finals have been built on it."""
    is_poor = "survey" in plan and not plan["survey"]["episodes"] and not plan.get("has_finals")
    if "survey" not in plan or (is_poor and clock.total > plan["looked_with"]):
        plan["survey"] = survey(first.script, first.args, min(60, max(1, clock.total / 100)))._asdict()
        plan.update(looked_with=clock.total, rounds=[])
    return Survey(**plan["survey"])


def spans_of(first: Variant, seen: Survey, longest: int) -> dict[str, int]:
    return choose_spans(seen.long_length, seen.lengths_vary, first.args, longest)


def fit_rollout(first: Variant, seen: Survey, plan: Json, clock: Clock, slots: int) -> int:
    """No longer than leaves a final run enough updates. Three times the time may afford more, and then starts anew."""
    plan.setdefault("rollout", LONGEST_ROLLOUT)
    if not plan["rounds"] or clock.total >= 3 * plan.get("fitted_with", math.inf):
        step_seconds = seen.step_seconds + (IMAGE_SECONDS if first.sees_images else GRU_SECONDS)
        batch = clock.total * slots / step_seconds / RUNS_IN_ALL / USEFUL_ROLLOUTS
        rollout = spans_of(first, seen, longest_rollout(first.args, batch))["num_steps"]
        plan["fitted_with"] = clock.total
        if not plan["rounds"]:
            plan["rollout"] = rollout
        elif rollout > plan["rollout"]:
            say("There is now time for longer rollouts, so the advice starts afresh. Old runs stay.")
            plan.update(rollout=rollout, rounds=[], has_finals=False)
    return int(plan["rollout"])


def lay_out(options: argparse.Namespace, task: Task, first: Variant, seen: Survey, rollout: int) -> Field:
    """Every architecture at the same size, with a rollout and a window that suit the episodes."""
    spans = spans_of(first, seen, rollout)
    count = fewer_envs(first.args, spans["num_steps"])
    if "num_steps" not in task.given and count < first.args.num_envs:
        spans["num_envs"] = count
    spans = {name: value for name, value in spans.items() if name not in task.given}
    if not {"trxl", "gtrxl"} & {*options.archs}:
        spans.pop("trxl_memory_length", None)
    sweeps, _ = sweep.parse_options(["--gym-id", options.gym_id, "--archs", *options.archs, "--out", str(options.out)])
    sweeps.ray_address = options.ray_address
    spanned = task._replace(flags=task.flags + split_flags(as_words(spans)))
    variants = {variant.architecture: variant for variant in plan_task(spanned, sweeps)}
    settings: Json = {name: x for variant in variants.values() for name, x in vars(variant.args).items()}
    say(describe_spans(seen, settings["num_steps"], settings.get("trxl_memory_length")))
    steps = first.args.total_timesteps if "total_timesteps" in task.given else None
    return Field(variants, seen, options.out, options.seed, steps, tunes_rate="learning_rate" not in task.given)


def is_unfinished(rounds: list[Json]) -> bool:
    return bool(rounds) and not rounds[-1].get("finals", {}).get("is_over")


def has_work(rounds: list[Json], clock: Clock) -> bool:
    return not rounds or is_unfinished(rounds) or clock.left() > WORTH_A_ROUND * clock.total


def carry_over(field: Field, rounds: list[Json], new: Round, clock: Clock) -> None:
    """A little more time goes to the finalists: to longer runs if those are needed and fit, or else to seeds.

    With three times as much, all the stages are played again, since longer trials may favour others.
    """
    before = rounds[-2]
    verdict = decide(gather(field, rounds[:-1]))
    is_settled = verdict.converged and verdict.reason != "rising"
    if verdict.reason == "too short" or (not is_settled and clock.total >= 3 * before["seconds"]):
        return
    new.record["finalists"] = before["finalists"]
    finals = stages_of(before)["finals"]
    longer = new.plan_finals(new.ranking())
    if is_settled or longer.steps < 1.5 * finals.steps:
        new.record["finals"] = new.with_spare_seeds(finals, len(finals.seeds))._asdict()


def open_pool(field: Field, options: argparse.Namespace, costs: Costs, stack: ExitStack) -> Pool:
    variants = list(field.variants.values())
    if options.ray_address:
        cluster = stack.enter_context(ray_pool(variants, 1, options))
        cluster.slots = options.jobs or cluster.capacity()
        return cluster
    return stack.enter_context(closing(WarmPool(variants, options.jobs, costs.seconds_of)))


def train(field: Field, options: argparse.Namespace, record: Record, clock: Clock, costs: Costs) -> list[Failure]:
    """Go on with the round that was stopped, and play new ones for as long as there is time and they get anywhere."""
    rounds = record.plan["rounds"]
    with ExitStack() as stack:
        pool = open_pool(field, options, costs, stack)
        record.plan["slots"] = pool.slots
        stack.callback(save := lambda: record.save(clock.spent()))
        queue = TimedQueue(pool, clock, costs, save)
        while has_work(rounds, clock):
            if not is_unfinished(rounds):
                rounds.append({"seconds": clock.total})
            new = Round(field, queue, rounds[-1])
            before = queue.runs_ended
            if len(rounds) > 1 and not stages_of(rounds[-1]):
                carry_over(field, rounds, new, clock)
            new.run()
            record.plan["has_finals"] = is_enough(gather(field, rounds).finals)
            if queue.runs_ended == before or queue.failures or not record.plan["has_finals"]:
                break
    return queue.failures


def advise(options: argparse.Namespace, words: list[str], began: float) -> int:
    """Returns the exit status."""
    with ExitStack() as stack:
        with redirect_stdout(sys.stderr):  # what a task prints is no part of the advice
            task = read_task(options, words)
            first = first_variant(task)
            stack.enter_context(claim(options.out))
            record = Record(options.out, what_is_asked(options, task))
            clock = Clock(60 * options.minutes, record.plan["seconds"], began)
            baseline = score_baseline([first], options.baseline)
            seen = look_at_task(first, record.plan, clock)
            say(seen.describe())
            slots = options.jobs or first.script.usable_cores()
        if is_too_slow_for_ppo(first, seen, record.plan, clock.total * slots / RUNS_IN_ALL, task.given):
            return advise_on_slow_task(options, task, seen, record, clock, slots)
        with redirect_stdout(sys.stderr):
            field = lay_out(options, task, first, seen, fit_rollout(first, seen, record.plan, clock, slots))
        start_up = 8.0 if options.ray_address or first.args.env_workers or not can_keep_warm(first) else 0.5
        costs = Costs(record.plan["costs"], seen.step_seconds, start_up)
        failures = []
        if has_work(record.plan["rounds"], clock):
            failures = train(field, options, record, clock, costs)
        else:
            say(f"{clock.spent() / 60:.1f} minutes are spent already, and --minutes counts them: raise it to go on.")
        useful_run = costs.seconds(field.variants[field.cores()[0]], USEFUL_ROLLOUTS * field.usual.batch_size)
        least = RUNS_IN_ALL * useful_run / record.plan["slots"] / 60
        for stage in (stages_of(x).get("finals") for x in record.plan["rounds"]):
            if baseline and stage:
                note_baseline([job for _, job in field.jobs("finals", stage)], baseline)
        conclude(field, record, clock, least, failures)
    return int(bool(failures))


def parse_options(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our options, and the words for the scripts."""
    usage = "%(prog)s --gym-id ID [--minutes M] [--out DIR] [options] [-- the scripts' flags]"
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], usage=usage, allow_abbrev=False)
    add = parser.add_argument
    add("--gym-id", "--env-id", required=True, metavar="ID", help="the task; your own is my_module:MyEnv-v0")
    add("--minutes", type=sweep.positive, default=30, metavar="M", help="wall time, with that of earlier starts (30)")
    add("--out", type=Path, default=Path("runs/advice"), metavar="DIR", help="gets the runs and report (runs/advice)")
    add("--seed", type=sweep.seed, default=1, metavar="N", help="the first seed of the finals (1)")
    add("--baseline", type=score_or_policy, metavar="POLICY", help=BASELINE_HELP)
    choices = f"the cores to try, {sweep.OWN}; ppo-1 and ppo-4 always run (the usual six)"
    add("--archs", nargs="+", type=sweep.architecture, default=[*ARCHITECTURES], metavar="NAME", help=choices)
    options, words = sweep.parse_with_places(parser, argv)
    require(options.seed < 2**62, f"--seed {options.seed} is out of range: give a smaller one")
    for name in options.archs:
        require(is_ppo(name), f"--archs {name} is another algorithm, and advise compares PPO's networks: use the sweep")
        has_rate = "learning-rate" in {flag.name for flag in split_flags(named_flags(name))}
        require(not has_rate, f"--archs {name} sets the rate, which advise chooses: drop that, or use the sweep")
    if not any(has_core(name) and not is_variant(name) for name in options.archs):
        require(
            any(map(is_variant, options.archs)), "--archs names no core to compare with ppo-1: add one, such as gru"
        )
        options.archs.append("gru")  # a variant may differ in anything, and so cannot show what memory adds
    options.archs = list(dict.fromkeys(["ppo-1", "ppo-4", *options.archs]))
    return options, words


def main(argv: list[str] | None = None) -> int:
    began = time.monotonic() - LOADING
    try:
        return advise(*parse_options(sys.argv[1:] if argv is None else argv), began)
    except UsageError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        return 130
