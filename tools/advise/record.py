"""What `advise` has planned and spent in its folder, and the evidence that this has left."""

from __future__ import annotations

import math
from contextlib import suppress
from pathlib import Path
from statistics import fmean, pstdev

from msgspec.structs import replace

from rightnet.stored.catalogue import load_script
from rightnet.stored.migrations import find_plan, migrate_advice
from rightnet.stored.protocols import Json
from rightnet.stored.runs import Run, read_json
from rightnet.stored.usage import require
from rightnet.tools.report.intervals import LEAST_SEEDS
from rightnet.tools.sweep.jobs import write_json
from rightnet.tools.sweep.queue import say

from .stages import Contestant, Field, Results, Stage, runs_in
from .verdict import Evidence

FORMAT = 2
NEARLY_ALL = 0.95


def read_record(path: Path) -> Json:
    if not path.exists():
        return {"format": FORMAT, "plans": {}}
    contents = read_json(path)
    is_whole = isinstance(contents.get("plans"), dict) and isinstance(contents.get("format"), int)
    require(is_whole, f"{path} is damaged: restore it, or choose another --out")
    require(contents["format"] <= FORMAT, f"{path} is newer: update rightnet")
    return migrate_advice(contents)


def was_asked(out: Path, about: Json) -> bool:
    plans = read_record(out / "advise.json")["plans"]
    return find_plan(plans, about) in plans


class Record:
    """advise.json holds a plan for each task, choice of flags and version of their code that the folder has seen."""

    def __init__(self, out: Path, about: Json) -> None:
        self.path = out / "advise.json"
        self.contents = read_record(self.path)
        plans = self.contents["plans"]
        key = find_plan(plans, about)
        if plans and key not in plans:
            say("The task, its code or the flags are new to this folder, so the advice starts afresh. Old runs stay.")
        self.plan: Json = plans.setdefault(key, {"about": about, "seconds": 0.0, "costs": {}, "rounds": []})

    def save(self, seconds: float) -> None:
        self.plan["seconds"] = seconds
        write_json(self.path, self.contents)


def stages_of(round_: Json) -> dict[str, Stage]:
    return {name: Stage.of(x) for name, x in round_.items() if isinstance(x, dict)}


def is_enough(finals: Results) -> bool:
    return sum(len(runs) >= LEAST_SEEDS for runs in finals.values()) >= 3


def gather(field: Field, rounds: list[Json]) -> Evidence:
    """The finals are the latest that had enough seeds. Every other run counts as a trial."""
    played = [(name, field.results(name, stage)) for x in rounds for name, stage in stages_of(x).items()]
    all_finals = [results for name, results in played if name == "finals"]
    finals = next(filter(is_enough, reversed(all_finals)), all_finals[-1] if all_finals else {})
    counted = {run.folder for run in runs_in(finals)}
    steps = max((run.settings["total_timesteps"] for run in runs_in(finals)), default=0)
    trials: Results = {}
    for who, run in ((who, run) for _, results in played for who, runs in results.items() for run in runs):
        if run.folder not in counted:
            counted.add(run.folder)
            trials.setdefault(who, []).append(run)
    plain = [run for who, runs in trials.items() if who.architecture == "ppo-1" for run in runs]
    control = [run for run in plain if run.settings["total_timesteps"] >= 2 * steps]
    episodes = {run.folder: last_episodes(run) for run in runs_in(finals, trials)}
    finals = {who: [with_spread(run, episodes[run.folder]) for run in runs] for who, runs in finals.items()}
    perfect = perfect_players(finals, episodes, field.seen.best_return)
    return Evidence(field.seen, finals, trials, control, perfect, tuple(field.variants))


def last_episodes(run: Run) -> list[float]:
    """The returns of its last hundred. Without a checkpoint, there is only their mean."""
    script = load_script("ppo")
    with suppress(script.UsageError):
        return [*map(float, script.load_checkpoint(run.folder)["envs"]["recent_returns"])]
    return [run.final_return]


def with_spread(run: Run, episodes: list[float]) -> Run:
    """An earlier release's summary lacks it."""
    if run.summary.final_return_std is not None:
        return run
    return run._replace(summary=replace(run.summary, final_return_std=pstdev(episodes)))


def perfect_players(finals: Results, episodes: dict[Path, list[float]], by_luck: float | None) -> frozenset[Contestant]:
    """The finalists whose episodes nearly all equal the best that any agent, or random play, has had."""
    best = max([*map(max, episodes.values()), -math.inf if by_luck is None else by_luck])
    shares = {
        who: fmean(math.isclose(score, best) for run in runs for score in episodes[run.folder])
        for who, runs in finals.items()
        if len(runs) >= LEAST_SEEDS
    }
    return frozenset(who for who, share in shares.items() if share >= NEARLY_ALL)
