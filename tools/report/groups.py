"""Decide which runs may be averaged, and which may be compared."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple, TypeVar

import numpy as np

from rightnet.stored.architectures import rank
from rightnet.stored.runs import Baseline, LeftOut, Run
from rightnet.stored.settings import Settings, differing, spell
from rightnet.stored.sources import TaskSource

from . import curves, intervals
from .baselines import baseline_of

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
# What sets two architectures apart by definition.
DEFINING = {"exp_name", "rnn_type", "gating", "mamba_version", "rainbow", "double", "dueling", "prioritized", "noisy"}
DEFINING |= {"core"}
LONGEST_LABEL = 48


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def machine_of(run: Run) -> tuple[str, str]:
    return run.hardware, run.backend


@dataclass(eq=False)
class Entry:
    """Runs that differ in no more than their seed and threads; or also in their machine, if the user asked for that."""

    runs: list[Run]
    label: str = ""  # unique within its comparison
    humps: intervals.Span | None = None  # the lowest and the highest return of its comparison, if that has two humps

    @property
    def architecture(self) -> str:
        return self.runs[0].architecture

    @property
    def edit(self) -> str | None:
        return self.runs[0].edit

    @property
    def name(self) -> str:
        """Its architecture, and which edit of the script if it was not the stock one."""
        return self.architecture if self.edit is None else f"{self.architecture} (edited {self.edit[:8]})"

    @property
    def settings(self) -> Settings:
        return self.runs[0].settings

    @cached_property
    def returns(self) -> np.ndarray:
        return np.array([run.final_return for run in self.runs])

    @cached_property
    def final_return(self) -> intervals.Estimate:
        return intervals.mean(self.returns, self.humps)

    @cached_property
    def success_rate(self) -> intervals.Estimate | None:
        """If every run logged one. A mean over only some would leave out those that never succeeded."""
        rates = [run.success_rate for run in self.runs]
        return None if None in rates else intervals.mean_rate(np.array(rates), self.humps is not None)

    @cached_property
    def timed(self) -> list[Run]:
        """The runs that costs are taken from: those on the machine that had the most."""
        return max(group_by(self.runs, machine_of).values(), key=len)

    @property
    def hardware(self) -> str:
        return self.timed[0].hardware

    def cost(self, name: str) -> float | None:
        """The mean of a figure in summary.json, if every run measured it."""
        values = [getattr(run.summary, name) for run in self.timed]
        return None if None in values else fmean(values)

    @property
    def minutes(self) -> float | None:
        seconds = self.cost("train_seconds")
        return seconds and seconds / 60

    def traits(self) -> Settings:
        code = self.runs[0].core_code
        traits = self.settings | {"hardware": self.hardware, "backend": self.timed[0].backend}
        return traits if code in ("", self.settings.get("core_version")) else traits | {"code": code}


@dataclass(eq=False)
class Comparison:
    """The entries on one version of a task at one budget."""

    task: str
    steps: int
    entries: list[Entry]
    remarks: tuple[str, ...] = ()  # on edits of the task
    version: str = ""  # which code the task had, if the report has several versions of it

    @property
    def title(self) -> str:
        return f"{self.task}, {self.steps:,} steps" + f", {self.version}" * bool(self.version)

    @property
    def runs(self) -> list[Run]:
        return [run for entry in self.entries for run in entry.runs]

    @property
    def best(self) -> Entry:
        return max(self.entries, key=lambda entry: entry.final_return.value)

    @property
    def behind(self) -> list[Entry]:
        """The entries whose mean is below the best."""
        return [entry for entry in self.entries if entry.final_return.value < self.best.final_return.value]

    @cached_property
    def chance(self) -> curves.Chance:
        return curves.chance_of(self.runs)

    @cached_property
    def baseline(self) -> Baseline | None:
        return baseline_of(self.runs)

    @cached_property
    def goal(self) -> float:
        return curves.goal_of(self.runs)

    def solvers(self, entry: Entry) -> list[Run]:
        return curves.solvers(entry.runs, self.chance, self.goal)

    @property
    def first_returns(self) -> np.ndarray:
        """What the runs scored before they had learned."""
        return np.array([run.curve.returns[0] for run in self.runs])

    def notes(self) -> Iterator[str]:
        """Sentences for the report and the terminal, on edits that set these runs apart, and on what was tuned."""
        yield from self.remarks
        edits = {entry.edit for entry in self.entries}
        for entry in self.entries:
            if entry.edit and len(edits) > 1:
                script = f"{entry.runs[0].script}.py"
                yield f"A gap between {entry.label} and another row may come from the edit of {script} alone."
        if names := self.tuned_settings():
            chosen = {entry.label: describe_settings(entry.settings, names) for entry in self.entries}
            listing = "; ".join(f"{label} has {settings}" for label, settings in chosen.items() if settings)
            yield f"Tuned for each architecture, on seeds that are not reported: {listing}."

    def tuned_settings(self) -> list[str]:
        """The settings that --tune chose for every entry that has them."""
        names = dict.fromkeys(name for run in self.runs for name in run.tuned)
        return [name for name in names if all(name in run.tuned for run in self.runs if name in run.settings)]

    def unequal_settings(self) -> list[str]:
        """The settings on which entries that have them disagree, beyond their architectures and equal tuning."""
        fair = {*DEFINING, *self.tuned_settings()}
        names = dict.fromkeys(name for entry in self.entries for name in entry.settings if name not in fair)
        names = {name: None for name in names if self.disagree_on(name)}
        for namesakes in group_by(self.entries, lambda entry: entry.architecture).values():
            names |= dict.fromkeys(differing([entry.settings for entry in namesakes]))
        return list(names)

    def disagree_on(self, name: str) -> bool:
        entries = [entry for entry in self.entries if (name, entry.architecture) != ("frame_stack", "ppo-4")]
        values = [entry.settings[name] for entry in entries if name in entry.settings]
        return any(value != values[0] for value in values)


def describe_settings(settings: Settings, names: list[str]) -> str:
    return ", ".join(f"{name} {spell(settings[name])}" for name in names if name in settings)


def full_name(entry: Entry, entries: list[Entry]) -> str:
    """With what it is shown besides the observation, if another of its name is shown something else."""

    def shown(entry: Entry) -> str:
        return " and ".join(what for what in ("action", "reward") if entry.settings.get(f"observe_{what}"))

    has_twin = any(other.name == entry.name and shown(other) != shown(entry) for other in entries)
    return f"{entry.name} with the last {shown(entry)}" if has_twin and shown(entry) else entry.name


def give_labels(entries: list[Entry]) -> None:
    """An architecture's name; and where it has several entries, what sets each apart, or a number if that is long."""
    for name, namesakes in group_by(entries, lambda entry: full_name(entry, entries)).items():
        names = differing([entry.traits() for entry in namesakes])
        labels = [f"{name} ({describe_settings(entry.traits(), names)})" for entry in namesakes]
        if max(map(len, labels)) > LONGEST_LABEL or max(Counter(labels).values()) > 1:
            labels = [f"{name} ({number})" for number in range(1, len(labels) + 1)]
        for entry, label in zip(namesakes, labels):
            entry.label = label if len(namesakes) > 1 else name


def mark_humps(entries: list[Entry]) -> None:
    """If one row's seeds have split, another's may only have been lucky, and every interval must allow for that."""
    runs = [run for entry in entries for run in entry.runs]
    if intervals.has_two_humps([entry.returns for entry in entries], curves.chance_of(runs).value):
        returns = [run.final_return for run in runs]
        for entry in entries:
            entry.humps = min(returns), max(returns)


def make_entry(runs: list[Run], left_out: list[LeftOut]) -> Entry:
    """A seed counts once, since a second run with it is no new sample."""
    by_seed = group_by(runs, lambda run: run.seed)
    for seed, (first, *repeats) in by_seed.items():
        reason = f"repeats seed {seed} and the settings of {first.folder.name}"
        left_out += [LeftOut(repeat.folder, reason) for repeat in repeats]
    return Entry([by_seed[seed][0] for seed in sorted(by_seed)])


class Version(NamedTuple):
    """The runs on a task that had the same code for it."""

    sources: tuple[TaskSource, ...]  # several, if they were resumed across an edit
    runs: list[Run]

    @property
    def name(self) -> str:
        return " then ".join(source.digest[:8] for source in self.sources)


def versions_of(runs: list[Run]) -> list[Version]:
    """The one that was trained last comes last. Runs without a digest join the earliest, as they do in a sweep."""
    known = [run for run in runs if run.task_sources]
    if not known:
        return [Version((), runs)]
    first = min((source for run in known for source in run.task_sources), key=lambda source: source.since)
    groups = group_by(runs, lambda run: tuple(source.digest for source in run.task_sources or (first,)))
    versions = [
        Version(max((run.task_sources or (first,) for run in own), key=lambda sources: sources[-1].since), own)
        for own in groups.values()
    ]
    return sorted(versions, key=lambda version: (len(version.sources) == 1, version.sources[-1].since))


def mark_version(version: Version, versions: list[Version]) -> str:
    if len(version.sources) > 1:
        return f"task edited midway ({version.name})"
    if len(versions) == 1:
        return ""
    return f"{'newest' if version is versions[-1] else 'earlier'} task code ({version.name})"


def remarks_on(version: Version, versions: list[Version], runs: list[Run]) -> Iterator[str]:
    """`runs` are those of the version that one comparison holds."""
    others = [other for other in versions if other is not version and len(other.sources) == 1]
    if len(version.sources) > 1:
        files = "; ".join(before.changes(after) for before, after in pairwise(version.sources))
        yield f"These runs were resumed across an edit of {files}, so they are compared with neither side of it."
    elif others:
        files = version.sources[0].changes(others[-1].sources[0])
        if version is versions[-1]:
            yield f"The task was edited, in {files}. These runs have its newest code; earlier ones are kept apart."
        else:
            yield f"The task was edited after these runs, in {files}. They are not compared with the newer runs."
    if version.sources and (unknown := sum(not run.task_sources for run in runs)):
        yield (
            f"{unknown} of these runs record no digest of their task, and are taken to have had the earliest code on "
            "record. If the task was edited in between, report them from a folder of their own."
        )


def by_backend(runs: list[Run]) -> list[list[Run]]:
    """Each release names its backends anew, so they set runs apart only if one version of the script used several."""

    def plain(backend: str) -> str:
        return backend.replace("+fused", "")  # that is the same network

    versions = group_by((start for run in runs for start in run.starts), lambda start: start.source)
    if all(len({plain(start.backends()) for start in starts}) == 1 for starts in versions.values()):
        return [runs]
    return list(group_by(runs, lambda run: plain(run.backend)).values())


def rows_of(runs: list[Run], pool_machines: bool) -> list[list[Run]]:
    """Of runs on one task at one budget, those that may be averaged."""

    def kind(run: Run) -> Hashable:
        settings = {name: value for name, value in run.settings.items() if value is not None}
        code = run.edit, run.core_code
        return run.architecture, code, json.dumps(settings, sort_keys=True), pool_machines or run.processor

    groups = list(group_by(runs, kind).values())
    return groups if pool_machines else [row for group in groups for row in by_backend(group)]


def compare(runs: list[Run], pool_machines: bool, left_out: list[LeftOut]) -> list[Comparison]:
    comparisons = []
    for task, on_task in group_by(runs, lambda run: run.task).items():
        for version in (versions := versions_of(on_task)):
            for steps, own in group_by(version.runs, lambda run: run.settings["total_timesteps"]).items():
                entries = [make_entry(alike, left_out) for alike in rows_of(own, pool_machines)]
                entries.sort(key=lambda entry: (rank(entry.architecture), entry.edit or ""))
                give_labels(entries)
                mark_humps(entries)
                remarks = tuple(remarks_on(version, versions, own))
                comparisons.append(Comparison(task, steps, entries, remarks, mark_version(version, versions)))
    return sorted(comparisons, key=lambda c: (c.entries[0].settings["gym_id"], len(c.task), c.task, c.steps))
