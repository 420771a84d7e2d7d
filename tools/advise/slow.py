"""Advice on a task whose steps are too dear for PPO: is sac_core.py better with the few that there are?"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout, suppress
from statistics import fmean

from gymnasium import spaces

from rightnet.stored.architectures import has_core, is_variant
from rightnet.stored.catalogue import load_script
from rightnet.stored.protocols import Json
from rightnet.stored.runs import Run, Unusable, read_run
from rightnet.stored.secrets import without_secrets
from rightnet.tools.report.document import number
from rightnet.tools.sweep import options as sweep
from rightnet.tools.sweep.flags import shell_command
from rightnet.tools.sweep.jobs import Job, Variant, find_job
from rightnet.tools.sweep.local import LocalPool
from rightnet.tools.sweep.plan import Task, open_envs, plan_task
from rightnet.tools.sweep.queue import Failure, Pool, say
from rightnet.tools.sweep.ray import ray_pool

from .clock import Clock, Costs, TimedQueue, makespan, most_that_fits
from .record import Record
from .report import deliver, name_failures, plain_words
from .survey import Survey

UPDATE_SECONDS = 0.015  # of sac_core.py. Where a step costs far less, PPO makes better use of the same time
ENOUGH_FOR_PPO = 20_000  # steps of one final run
START_UP = 10.0  # seconds
SEEDS = 2
SHARE = 0.8  # of the time, as the speeds are only guessed
BLOCK = 128  # steps; both runs are a multiple of this
PPO_SIZES = {"num_envs": 4, "num_steps": 32}  # its usual rollout would leave it next to no updates


def is_too_slow_for_ppo(first: Variant, seen: Survey, plan: Json, final_seconds: float, given: set[str]) -> bool:
    """`final_seconds` are those that a final run of PPO would get. Advice that has begun with PPO stays with it."""
    script = load_script("sac_core")
    is_slow = seen.step_seconds > UPDATE_SECONDS / 3 and final_seconds / seen.step_seconds < ENOUGH_FOR_PPO
    if not is_slow or plan["rounds"] or not given <= vars(script.Args()).keys():
        return False
    with redirect_stdout(sys.stderr):
        return isinstance(open_envs(first).action_space, (spaces.Box, spaces.Discrete))


def rivals(options: argparse.Namespace, task: Task) -> list[Variant]:
    """SAC and PPO with the same core, which sees its last action."""
    cores = [name for name in options.archs if has_core(name) and not is_variant(name)]
    core = "gru" if "gru" in cores else cores[0]
    names = [f"sac-{core}", core]
    words = ["--gym-id", options.gym_id, "--archs", *names, "--out", str(options.out), "--no-match-params"]
    sweeps, _ = sweep.parse_options(words)
    sweeps.ray_address = options.ray_address
    sac, ppo = plan_task(task._replace(architectures=names), sweeps)
    sizes = {} if "num_envs" in task.given else PPO_SIZES
    return [sac, ppo.with_settings(observe_action=True, **sizes)]


def plan_duel(variants: list[Variant], costs: Costs, clock: Clock, slots: int, seed: int) -> Json:
    seeds = max(SEEDS, min(5, slots // 2))

    def seconds_for(blocks: int) -> float:
        return makespan([costs.seconds(x, blocks * BLOCK) for x in variants] * seeds, slots)

    most = variants[0].args.total_timesteps
    steps = min(BLOCK * most_that_fits(seconds_for, SHARE * clock.left()), most)
    return {"steps": steps, "seeds": list(range(seed, seed + seeds)), "seconds": clock.total}


def at_length(variants: list[Variant], steps: int) -> list[Variant]:
    """SAC logs often, as each row shows that it has not hung."""
    sac, ppo = (variant.with_settings(total_timesteps=steps) for variant in variants)
    warm_up = min(vars(sac.args)["learning_starts"], steps // 4)
    return [sac.with_settings(learning_starts=warm_up, log_interval=max(1, steps // 50)), ppo]


def late_returns(jobs: list[Job]) -> Iterator[tuple[Run, float]]:
    """The last hundred episodes may be the whole run, so each is judged on the last quarter of its curve."""
    for job in jobs:
        with suppress(Unusable):
            run = read_run(job.folder)
            yield run, float(run.curve.returns[3 * len(run.curve.returns) // 4 :].mean())


def judge(seen: Survey, steps: int, sac: list[float], ppo: list[float]) -> tuple[str, str]:
    """The algorithm to advise, and why. PPO must win on every seed, as it usually needs several times the steps."""
    if not (sac and ppo):
        return "sac", "The time was too short to compare the two. Use SAC, which usually needs far fewer steps."
    random = "" if seen.random_return is None else f", and random play about {number(seen.random_return)}"
    scores = f"After {steps:,} steps, SAC scores {number(fmean(sac))} and PPO {number(fmean(ppo))}{random}."
    has_seeds = min(len(sac), len(ppo)) >= SEEDS
    if has_seeds and min(ppo) > max(sac):
        return "ppo", f"{scores} Use PPO: each of its {len(ppo)} runs is ahead of all of SAC's."
    if has_seeds and min(sac) > max(ppo):
        return "sac", f"{scores} Use SAC: each of its {len(sac)} runs is ahead of all of PPO's."
    return "sac", f"{scores} These runs cannot tell them apart. Use SAC, which usually needs far fewer steps."


def train(options: argparse.Namespace, jobs: list[Job], record: Record, clock: Clock, costs: Costs) -> list[Failure]:
    variants = [job.variant for job in jobs[:2]]
    with ExitStack() as stack:
        if options.ray_address:
            pool: Pool = stack.enter_context(ray_pool(variants, len(jobs) // 2, options))
        else:
            pool = LocalPool(variants, len(jobs), options.jobs)
        queue = TimedQueue(pool, clock, costs, lambda: record.save(clock.spent()))
        queue.stage = "SAC and PPO"
        queue.run(jobs)
    return queue.failures


def advise_on_slow_task(
    options: argparse.Namespace, task: Task, seen: Survey, record: Record, clock: Clock, slots: int
) -> int:
    """Returns the exit status."""
    with redirect_stdout(sys.stderr):  # what a task prints is no part of the advice
        variants = rivals(options, task)
    costs = Costs(record.plan["costs"], seen.step_seconds, START_UP)
    costs.speeds.setdefault(variants[0].architecture, {"seconds": seen.step_seconds + UPDATE_SECONDS, "steps": 1})
    costs.speeds.setdefault(variants[1].architecture, {"seconds": seen.step_seconds, "steps": 1})
    if clock.total >= 2 * record.plan.get("duel", {}).get("seconds", 0):
        record.plan["duel"] = plan_duel(variants, costs, clock, slots, options.seed)
    steps, seeds = record.plan["duel"]["steps"], record.plan["duel"]["seeds"]
    is_possible = steps >= vars(variants[1].args)["num_envs"] * vars(variants[1].args)["num_steps"]
    jobs = [find_job(x, seed, options.out) for seed in seeds for x in at_length(variants, steps) if is_possible]
    say(f"That is too slow for PPO's trials in this time. So SAC and PPO get {steps:,} steps a run.")
    failures = train(options, jobs, record, clock, costs) if jobs else []

    results = [list(late_returns(jobs[n::2])) for n in (0, 1)]
    algorithm, reason = judge(seen, steps, *([score for _, score in own] for own in results))
    advised = variants[algorithm == "ppo"]
    words = plain_words(advised.words)
    minutes = math.ceil(advised.args.total_timesteps * costs.step_seconds(advised) / 60)
    said = [
        f"A step takes {number(1000 * seen.step_seconds)} ms, so there is no time to compare PPO's networks.",
        reason,
        f"Both had the core {variants[1].architecture}, and SAC began to learn within the first quarter of each run.",
        "Whether the task needs memory is open, and no other core or rate was tried.",
        f"The command trains for {advised.args.total_timesteps:,} steps, in about {minutes:,} minutes.",
        *name_failures(failures),
    ]
    advice = {
        "algorithm": algorithm,
        "needs_memory": "open",
        "needs_action_and_reward": False,
        "best": advised.architecture,
        "cheapest": None,
        "converged": False,
        "command": shell_command(advised.architecture, without_secrets(words)),
        "reason": "slow task",
        "minutes": round(clock.spent() / 60, 1),
        "minutes_to_settle": None,
        "sentences": said,
        "task": seen._asdict(),
        "finals": [run.folder.relative_to(options.out).as_posix() for own in results for run, _ in own],
    }
    deliver(options.out, record, advice, "To train it:", shell_command(advised.architecture, words))
    return int(bool(failures))
