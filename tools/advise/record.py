"""What `advise` has planned and spent in its folder, and the evidence that this has left."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from rightnet.stored.catalogue import load_script
from rightnet.stored.migrations import migrate_advice
from rightnet.stored.protocols import Json
from rightnet.stored.runs import Run, read_json
from rightnet.stored.settings import digest
from rightnet.stored.usage import require
from rightnet.tools.report.advice import LEAST_SEEDS
from rightnet.tools.sweep.jobs import write_json
from rightnet.tools.sweep.queue import say

from .stages import Field, Results, Stage, runs_in
from .verdict import Evidence

FORMAT = 2


def read_record(path: Path) -> Json:
    if not path.exists():
        return {"format": FORMAT, "plans": {}}
    contents = read_json(path)
    is_whole = isinstance(contents.get("plans"), dict) and isinstance(contents.get("format"), int)
    require(is_whole, f"{path} is damaged: restore it, or choose another --out")
    require(contents["format"] <= FORMAT, f"{path} is newer: update rightnet")
    return migrate_advice(contents)


def was_asked(out: Path, about: Json) -> bool:
    return digest(about) in read_record(out / "advise.json")["plans"]


class Record:
    """advise.json holds a plan for each task, choice of flags and version of their code that the folder has seen."""

    def __init__(self, out: Path, about: Json) -> None:
        self.path = out / "advise.json"
        self.contents = read_record(self.path)
        plans = self.contents["plans"]
        if plans and digest(about) not in plans:
            say("The task, its code or the flags are new to this folder, so the advice starts afresh. Old runs stay.")
        self.plan: Json = plans.setdefault(digest(about), {"about": about, "seconds": 0.0, "costs": {}, "rounds": []})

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
    bests = [x for x in (field.seen.best_return, *map(best_episode, runs_in(finals, trials))) if x is not None]
    return Evidence(field.seen, finals, trials, control, max(bests, default=None), tuple(field.variants))


def best_episode(run: Run) -> float:
    """Of its last hundred, or else the best stretch of its curve."""
    script = load_script("ppo")
    recent = []
    with suppress(script.UsageError):
        recent = script.load_checkpoint(run.folder)["envs"]["recent_returns"]
    return float(max([*recent, run.final_return, run.curve.returns.max()]))
