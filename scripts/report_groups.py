"""Decide which runs may be averaged, and which may be compared."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple, TypeVar

import numpy as np

from . import intervals
from .architectures import rank
from .report_runs import LeftOut, Run
from .settings import Settings, differing, spell

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
# What sets two architectures apart by definition.
DEFINING = {"exp_name", "rnn_type", "gating", "mamba_version", "rainbow", "double", "dueling", "prioritized", "noisy"}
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
        return intervals.mean(self.returns)

    @cached_property
    def success_rate(self) -> intervals.Estimate | None:
        """If every run logged one. A mean over only some would leave out those that never succeeded."""
        rates = [run.success_rate for run in self.runs]
        return None if None in rates else intervals.mean(np.array(rates))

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
        return self.settings | {"hardware": self.hardware, "backend": self.timed[0].backend}


class Comparison(NamedTuple):
    """The entries on one task at one budget."""

    task: str
    steps: int
    entries: list[Entry]
    remarks: tuple[str, ...] = ()  # on edits of the code

    @property
    def title(self) -> str:
        return f"{self.task}, {self.steps:,} steps"

    @property
    def runs(self) -> list[Run]:
        return [run for entry in self.entries for run in entry.runs]

    @property
    def first_returns(self) -> np.ndarray:
        """What the runs scored before they had learned."""
        return np.array([run.curve.returns[0] for run in self.runs])

    def notes(self) -> Iterator[str]:
        """Sentences for the report and the terminal, on edits that set these runs apart from others."""
        yield from self.remarks

    def unequal_settings(self) -> list[str]:
        """The settings on which entries that have them disagree, beyond what their architectures' names say."""
        names = dict.fromkeys(name for entry in self.entries for name in entry.settings if name not in DEFINING)
        for name in list(names):
            having = [
                e for e in self.entries if name in e.settings and (name, e.architecture) != ("frame_stack", "ppo-4")
            ]
            if all(entry.settings[name] == having[0].settings[name] for entry in having):
                del names[name]
        for namesakes in group_by(self.entries, lambda entry: entry.architecture).values():
            names |= dict.fromkeys(differing([entry.settings for entry in namesakes]))
        return list(names)


def describe_settings(settings: Settings, names: list[str]) -> str:
    return ", ".join(f"{name} {spell(settings[name])}" for name in names if name in settings)


def give_labels(entries: list[Entry]) -> None:
    """An architecture's name; and where it has several entries, what sets each apart, or a number if that is long."""
    for name, namesakes in group_by(entries, lambda entry: entry.name).items():
        names = differing([entry.traits() for entry in namesakes])
        labels = [f"{name} ({describe_settings(entry.traits(), names)})" for entry in namesakes]
        if max(map(len, labels)) > LONGEST_LABEL or max(Counter(labels).values()) > 1:
            labels = [f"{name} ({number})" for number in range(1, len(labels) + 1)]
        for entry, label in zip(namesakes, labels):
            entry.label = label if len(namesakes) > 1 else name


def make_entry(runs: list[Run], left_out: list[LeftOut]) -> Entry:
    """A seed counts once, since a second run with it is no new sample."""
    by_seed = group_by(runs, lambda run: run.seed)
    for seed, (first, *repeats) in by_seed.items():
        reason = f"repeats seed {seed} and the settings of {first.folder.name}"
        left_out += [LeftOut(repeat.folder, reason) for repeat in repeats]
    return Entry([by_seed[seed][0] for seed in sorted(by_seed)])


def compare(runs: list[Run], pool_machines: bool, left_out: list[LeftOut]) -> list[Comparison]:
    def kind(run: Run) -> Hashable:
        settings = {name: value for name, value in run.settings.items() if value is not None}
        machine = pool_machines or (run.processor, run.backend.replace("+fused", ""))  # that is the same network
        return run.architecture, run.edit, json.dumps(settings, sort_keys=True), machine

    comparisons = []
    for (task, steps), own in group_by(runs, lambda run: (run.task, run.settings["total_timesteps"])).items():
        entries = [make_entry(alike, left_out) for alike in group_by(own, kind).values()]
        entries.sort(key=lambda entry: (rank(entry.architecture), entry.edit or ""))
        give_labels(entries)
        comparisons.append(Comparison(task, steps, entries))
    return sorted(comparisons, key=lambda c: (c.entries[0].settings["gym_id"], len(c.task), c.task, c.steps))
