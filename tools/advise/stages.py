"""The stages of `advise`: cheap questions, two rungs of successive halving, and finals on fresh seeds.

Each stage is planned when it is reached, from the time that is left, and then recorded. So a start that was stopped
goes on with the very same runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from rightnet.stored.architectures import is_variant, short_name
from rightnet.stored.protocols import Json
from rightnet.stored.runs import TUNING_FOLDER, Run, Unusable, read_json, read_run
from rightnet.stored.usage import UsageError
from rightnet.tools.report.curves import small_gap
from rightnet.tools.report.document import listed, number
from rightnet.tools.sweep.jobs import Job, Variant, find_job, write_json
from rightnet.tools.sweep.queue import say

from .clock import TimedQueue, makespan, most_that_fits
from .survey import Survey

TRIALS_FOLDER = Path(TUNING_FOLDER, "advice-trials")  # which a report leaves out
TRIAL_SEEDS = 1_000_000  # above the first reported seed
SHARES = {"questions": 0.08, "first rung": 0.15, "second rung": 0.16}  # of the time that is then left
RATES = (1, 3, 1 / 3)  # multiples of the default, in the order in which they are afforded
FEWEST_ROLLOUTS, ENOUGH_ROLLOUTS = 4, 8  # for a trial to be worth making, and to afford another rate
# The cores and the seeds of the finals. There are more only if the runs can still be as long as a script's own.
FIELDS = [(2, 4), (3, 4), (4, 5), (5, 5), (7, 6), (12, 10)]
MOST_SEEDS = 200
LONGER = 3  # times the finals' steps, for the control without memory
PREFERRED = ("lstm", "gru", "trxl", "mamba", "gtrxl", "mamba2")  # where trials cannot tell: reliable and cheap first


def is_challenger(architecture: str) -> bool:
    """The cores, and the user's variants, must earn their place in the finals. Below, all of them are called cores."""
    return architecture not in ("ppo-1", "ppo-4")


class Contestant(NamedTuple):
    architecture: str
    sees: bool  # its last action and reward
    rate: float

    @property
    def kind(self) -> tuple[str, bool]:
        return self.architecture, self.sees

    @property
    def label(self) -> str:
        return short_name(self.architecture) + " with the last action and reward" * self.sees


Results = dict[Contestant, list[Run]]


class Stage(NamedTuple):
    contestants: list[Contestant]
    steps: int
    seeds: list[int]

    @staticmethod
    def of(record: Json) -> Stage:
        return Stage([Contestant(*x) for x in record["contestants"]], record["steps"], record["seeds"])


class Field(NamedTuple):
    """What all the stages draw on."""

    variants: dict[str, Variant]  # by architecture
    seen: Survey
    out: Path
    seed: int
    steps: int | None  # of a final run, if the user chose that
    tunes_rate: bool

    @property
    def usual(self) -> Any:
        return self.variants["ppo-1"].args

    @property
    def rollout(self) -> int:
        """Its steps, in all the environments."""
        return self.usual.batch_size

    def trial_seeds(self, first: int, count: int) -> list[int]:
        return [self.seed + TRIAL_SEEDS + first + n for n in range(count)]

    def usually(self, architecture: str, sees: bool = False) -> Contestant:
        return Contestant(architecture, sees, self.variants[architecture].args.learning_rate)

    def cores(self) -> list[str]:
        names = filter(is_challenger, self.variants)
        return sorted(names, key=lambda name: (is_variant(name), [*PREFERRED, name].index(name)))

    def variant(self, contestant: Contestant, steps: int) -> Variant:
        settings: dict[str, Any] = {"total_timesteps": steps}
        settings |= {"learning_rate": contestant.rate} if self.tunes_rate else {}
        settings |= {"observe_action": True, "observe_reward": True} if contestant.sees else {}
        return self.variants[contestant.architecture].with_settings(**settings)

    def jobs(self, name: str, stage: Stage) -> list[tuple[Contestant, Job]]:
        """Seed by seed, so that a stage that is cut short has tried all."""
        root = self.out if name == "finals" else self.out / TRIALS_FOLDER
        variants = {contestant: self.variant(contestant, stage.steps) for contestant in stage.contestants}
        return [(who, find_job(variant, seed, root)) for seed in stage.seeds for who, variant in variants.items()]

    def results(self, name: str, stage: Stage) -> Results:
        results: Results = {}
        for contestant, job in self.jobs(name, stage):
            with suppress(Unusable):
                run = self.with_random_play(read_run(job.folder))
                results.setdefault(contestant, []).append(run)
        return results

    def with_random_play(self, run: Run) -> Run:
        """It goes into the run's config.json too, where the report's caveats look for it."""
        if self.seen.random_return in (None, run.random_return):
            return run
        path = run.folder / "config.json"
        play = {"return": self.seen.random_return, "error": self.seen.random_error}
        write_json(path, read_json(path) | {"random_play": play})
        return read_run(run.folder)


@dataclass
class Round:
    """One pass through the stages."""

    field: Field
    queue: TimedQueue
    record: Json  # holds each stage by name, once it is planned

    def seconds(self, contestants: list[Contestant], steps: int) -> list[float]:
        return [self.queue.costs.seconds(self.field.variants[x.architecture], steps) for x in contestants]

    def rollouts(self, runs: list[Contestant], share: float, longer: tuple[Contestant, ...] = ()) -> int:
        """How many each of these runs can make in that share of the time left."""
        size = self.field.rollout

        def seconds_for(count: int) -> float:
            durations = self.seconds([*longer], LONGER * count * size) + self.seconds(runs, count * size)
            return makespan(durations, self.queue.pool.slots)

        count = most_that_fits(seconds_for, share * self.queue.clock.left())
        return min(count, self.field.steps // size) if self.field.steps else count

    def trial(self, name: str, contestants: list[Contestant], fewest_seeds: int, first_seed: int) -> Stage:
        count = max(fewest_seeds, min(5, self.queue.pool.slots // len(contestants)))
        rollouts = self.rollouts(contestants * count, SHARES[name])
        if name == "first rung":  # with many cores both rungs are a single wave, and the second must be the longer
            rollouts = min(rollouts, self.rollouts(contestants[:1], SHARES["second rung"] / 3))
        seeds = self.field.trial_seeds(first_seed, count) if rollouts >= FEWEST_ROLLOUTS else []
        return Stage(contestants, rollouts * self.field.rollout, seeds)

    def planned(self, name: str, plan: Callable[[], Stage]) -> Stage:
        if name not in self.record:
            self.record[name] = plan()._asdict()
            self.queue.save()
        return Stage.of(self.record[name])

    def play(self, name: str, plan: Callable[[], Stage], first: tuple[Job, ...] = ()) -> Results:
        stage = self.planned(name, plan)
        if not self.record[name].get("is_over"):
            self.queue.stage = name
            earlier = len(self.queue.failures)
            self.queue.run([*first, *(job for _, job in self.field.jobs(name, stage))])
            failures = self.queue.failures[earlier:]
            if failures and not self.field.results(name, stage):
                raise UsageError(f"the runs fail: {failures[-1].cause}. The last one's log is {failures[-1].job.log}")
            self.record[name]["is_over"] = True
            self.queue.save()
        return self.field.results(name, stage)

    def run(self) -> None:
        if "finalists" not in self.record:
            self.play("timing", self.plan_timing)
            answers = self.play("questions", lambda: self.trial("questions", self.questioned(), 2, first_seed=0))
            say_first_signs(answers, self.field.seen)
            sees = reward_may_help(answers, self.field.seen)
            first = self.play("first rung", lambda: self.plan_first_rung(sees))
            second = self.play("second rung", lambda: self.plan_second_rung(first))
            self.record["finalists"] = self.finalists(first, second, sees)
        finals = self.planned("finals", lambda: self.plan_finals(self.ranking()))
        seeds = self.field.trial_seeds(30, 2)
        control = self.planned("control", lambda: Stage(finals.contestants[:1], LONGER * finals.steps, seeds))
        if not self.record["finals"].get("is_over"):
            names = listed([x.label for x in finals.contestants])
            say(f"Finals, on fresh seeds, {finals.steps:,} steps a run: {names}")
        self.play("finals", lambda: finals, tuple(job for _, job in self.field.jobs("control", control)))

    def ranking(self) -> list[Contestant]:
        return [Contestant(*x) for x in self.record["finalists"]]

    def questioned(self) -> list[Contestant]:
        """No memory, stacked frames, the cheapest core, and that core with its last action and reward."""
        field = self.field
        core = "gru" if "gru" in field.variants else field.cores()[0]
        plain = [field.usually(name) for name in (core, "ppo-4", "ppo-1")]
        return [field.usually(core, sees=True), *plain]

    def plan_timing(self) -> Stage:
        """Two short runs, which also load or compile the kernels."""
        contestants = [self.questioned()[1], self.field.usually("ppo-1")]
        rollouts = max(1, min(16, self.rollouts(contestants, 0.01)))
        return Stage(contestants, rollouts * self.field.rollout, self.field.trial_seeds(40, 1))

    def kinds(self, sees: bool) -> list[Contestant]:
        cores = [self.field.usually(name, shown) for name in self.field.cores() for shown in {False, sees}]
        return [*cores, *(self.field.usually(name) for name in self.field.variants if not is_challenger(name))]

    def plan_first_rung(self, sees: bool) -> Stage:
        """Every architecture tries the same rates."""
        for count in range(len(RATES) if self.field.tunes_rate else 1, 0, -1):
            trials = [x._replace(rate=float(f"{x.rate * n:.3g}")) for n in RATES[1:count] for x in self.kinds(sees)]
            stage = self.trial("first rung", self.kinds(sees) + trials, 1, first_seed=10)
            if stage.steps >= ENOUGH_ROLLOUTS * self.field.rollout:
                break
        return stage

    def plan_second_rung(self, first: Results) -> Stage:
        """The better half of the cores go on, and all those without one, each at its two best rates."""
        order = self.ranked(first)
        kinds = list(dict.fromkeys(x.kind for x in order))
        kept = [kind for kind in kinds if not is_challenger(kind[0])]
        for sees in (False, True):  # apart, or those that see would leave no rival to be compared with
            cores = [kind for kind in kinds if is_challenger(kind[0]) and kind[1] == sees]
            kept += cores[: math.ceil(len(cores) / (3 if any(shown for _, shown in kinds) else 2))]
        going_on = [x for kind in reversed(kept) for x in [y for y in order if y.kind == kind][:2]]
        if not going_on:
            return Stage([], 0, [])
        if dropped := [x.label for x in best_of_each(order) if x.kind not in kept]:
            say(f"Dropped after the first trials: {listed(dropped)}.")
        return self.trial("second rung", going_on, 1, first_seed=20)

    def ranked(self, results: Results) -> list[Contestant]:
        """The best first. Those that have not clearly beaten random play keep their order, as luck is no reason."""
        order = [x for kind in self.kinds(sees=True) for x in results if x.kind == kind.kind]
        return sorted(order, key=lambda x: -progress_of(results[x], self.field.seen))

    def cheap_leaders_first(self, results: Results) -> list[Contestant]:
        """As ranked, but by cost among those within a small gap of the best core: the cheaper get longer finals."""
        order = self.ranked(results)
        progress = {x: progress_of(results[x], self.field.seen) for x in order}
        best = next((x for x in order if is_challenger(x.architecture)), None)
        if not best or not progress[best] or math.isinf(gap := small_gap(results[best])):
            return order
        level = [x for x in order if progress[x] >= progress[best] - gap]
        level.sort(key=lambda x: self.queue.costs.step_seconds(self.field.variants[x.architecture]))
        return level + order[len(level) :]

    def finalists(self, first: Results, second: Results, sees: bool) -> list[Contestant]:
        """ppo-1, any stack, and the cores from the best down. The best has a twin that differs only in what it sees."""
        order = best_of_each([*self.cheap_leaders_first(second), *self.ranked(first), *self.kinds(sees)])
        plain = sorted(x for x in order if not is_challenger(x.architecture))
        cores = [x for x in order if is_challenger(x.architecture)]
        stock = [x for x in cores if not is_variant(x.architecture)]  # which alone can show what memory adds
        leader = next(x for x in stock if x.sees == sees)
        twin = next((x for x in cores if x.kind == (leader.architecture, not sees)), leader._replace(sees=not sees))
        variant = [x for x in cores if x not in stock][:1]
        return list(dict.fromkeys([*plain, leader, twin, *variant, next(x for x in stock if not x.sees), *cores]))

    def plan_finals(self, ranking: list[Contestant]) -> Stage:
        size = self.field.rollout
        extras = sum(not is_challenger(x.architecture) for x in ranking)
        extras += any(is_variant(x.architecture) for x in ranking)
        for cores, seeds in reversed(FIELDS):
            contestants = ranking[: extras + cores]
            seeds = max(seeds, min(10, self.queue.pool.slots // len(contestants)))
            rollouts = self.rollouts(contestants * seeds, 0.97, longer=(ranking[0],) * 2)
            if rollouts >= self.field.usual.total_timesteps // size:
                break
        return self.with_spare_seeds(Stage(contestants, max(1, rollouts) * size, []), seeds)

    def with_spare_seeds(self, stage: Stage, fewest: int) -> Stage:
        """The queue starts as many as there is time for."""
        each_seed = sum(self.seconds(stage.contestants, stage.steps)) / self.queue.pool.slots
        count = fewest + min(MOST_SEEDS, 2 * math.ceil(max(0, self.queue.clock.left()) / each_seed))
        return stage._replace(seeds=list(range(self.field.seed, self.field.seed + count)))


def best_of_each(order: list[Contestant]) -> list[Contestant]:
    best: dict[tuple[str, bool], Contestant] = {}
    for contestant in order:
        best.setdefault(contestant.kind, contestant)
    return list(best.values())


def runs_in(*many: Results) -> list[Run]:
    return [run for results in many for runs in results.values() for run in runs]


def mean_return(runs: list[Run]) -> float:
    return fmean(run.final_return for run in runs)


def progress_of(runs: list[Run], seen: Survey) -> float:
    """What it gained on random play, at its end and over its later half; 0 if that may be noise.

    The first half is left out, as there the cost of early mistakes would outweigh all else.
    """
    later = fmean(run.curve.returns[len(run.curve.returns) // 2 :].mean() for run in runs)
    gain = mean_return(runs) - seen.baseline(runs)
    late_gain = max(0, later - seen.baseline(runs))
    return (gain + late_gain) / 2 if gain > 3 * seen.noise(runs) else 0.0


def reward_may_help(answers: Results, seen: Survey) -> bool:
    """It takes little to be kept in view: a lead, or that nothing learned without. The finals decide."""
    shown = [run for who, runs in answers.items() if who.sees for run in runs]
    others = [runs for who, runs in answers.items() if not who.sees]
    if not shown or not any(progress_of(runs, seen) for runs in others):
        return True
    lead = mean_return(shown) - max(map(mean_return, others))
    return lead > small_gap(shown) / 2


def say_first_signs(answers: Results, seen: Survey) -> None:
    if answers:
        scores = [f"{who.label} {number(mean_return(runs))}" for who, runs in reversed(answers.items())]
        steps = next(iter(answers.values()))[0].settings["total_timesteps"]
        say(f"First signs, after {steps:,} steps: {listed(scores)}.")
