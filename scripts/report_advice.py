"""Say in words what a comparison shows, and no more. docs/reports.md gives the rules and their reasons."""

from __future__ import annotations

from itertools import permutations
from typing import NamedTuple

import numpy as np

from .architectures import MEMORY_CORES
from .intervals import chance_of_such_a_spread, welch
from .report_document import listed, number
from .report_groups import Comparison, Entry

LEAST_SEEDS = 3
RISK = 0.05  # of calling a difference where there is none
NEGLIGIBLE = 0.05  # of what the best entry gained by training
TOO_FEW, UNCLEAR, UNKNOWN = "too few seeds", "no clear difference", "cannot say"


class Answer(NamedTuple):
    short: str
    long: str


class Advice(NamedTuple):
    memory: Answer
    best: Answer
    cheapest: Answer


def mean_of(entry: Entry) -> float:
    return entry.final_return.value


def named(entry: Entry) -> str:
    return f"{entry.label} ({number(mean_of(entry))})"


class Judge:
    """Weighs the entries that have enough seeds."""

    def __init__(self, entries: list[Entry], first_returns: np.ndarray) -> None:
        self.entries = sorted(entries, key=mean_of, reverse=True)
        self.best = self.entries[0]
        self.margin = NEGLIGIBLE * abs(mean_of(self.best) - float(first_returns.mean()))
        self.any_differ = self.find_difference()
        self.any_learned = self.any_differ or welch(np.concatenate([e.returns for e in entries]), first_returns)[1] > 0
        self.memoryless = next((entry for entry in self.entries if entry.architecture == "ppo-1"), None)
        self.stack = next((entry for entry in self.entries if entry.architecture == "ppo-4"), None)
        self.cores = [entry for entry in self.entries if entry.architecture in MEMORY_CORES]
        self.remembering = [entry for entry in self.entries if entry in self.cores or entry is self.stack]
        self.memory_helps = self.any_beats(self.remembering, self.memoryless)

    def beats(self, first: np.ndarray, second: np.ndarray, risk: float = RISK) -> bool:
        if first.mean() - second.mean() <= self.margin:
            return False
        return welch(first, second, 1 - risk)[1] > 0

    def find_difference(self) -> bool:
        """Among eight equals some pair will seem to differ, so nothing is claimed until this test of all passes."""
        samples = [entry.returns for entry in self.entries]
        if mean_of(self.best) - mean_of(self.entries[-1]) <= self.margin:
            return False
        if len(samples) == 2:
            return self.beats(samples[0], samples[1])
        pairs = len(samples) * (len(samples) - 1) // 2
        by_chance = chance_of_such_a_spread(samples)
        return by_chance <= RISK / 2 or any(self.beats(a, b, RISK / 2 / pairs) for a, b in permutations(samples, 2))

    def any_beats(self, challengers: list[Entry], other: Entry | None) -> bool:
        """Whether they beat it together, or one does so by more than having several tries would explain."""
        if not (self.any_differ and challengers and other):
            return False
        together = np.concatenate([entry.returns for entry in challengers])
        alone = (self.beats(entry.returns, other.returns, RISK / len(challengers)) for entry in challengers)
        return self.beats(together, other.returns) or any(alone)

    def is_behind(self, entry: Entry) -> bool:
        if entry is self.best or not self.any_differ:
            return False
        beaten = any(self.beats(other.returns, entry.returns) for other in self.entries)
        return beaten or (self.memory_helps and entry.architecture == "ppo-1")

    def on_memory(self) -> Answer:
        if not (self.memoryless and self.remembering):
            missing = "an architecture with memory" if self.memoryless else "ppo-1"
            return Answer(
                UNKNOWN, f"Whether the task needs memory is open: that takes {LEAST_SEEDS} seeds of {missing}."
            )
        scores = f"{named(self.remembering[0])} against {named(self.memoryless)}"
        if self.memory_helps:
            return Answer("yes", f"The task needs memory: {scores}.{self.on_stacking()}")
        if not self.any_learned:
            return Answer(
                UNKNOWN, "Nothing clearly learned, so whether the task needs memory is open: train for longer."
            )
        most = max(welch(entry.returns, self.memoryless.returns)[2] for entry in self.remembering)
        if most <= self.margin:
            return Answer("no", f"The task does not need memory at this budget: the best with memory is {scores}.")
        return Answer(UNCLEAR, f"Memory makes {UNCLEAR}: {scores}. A gain of up to {number(most)} is not ruled out.")

    def on_stacking(self) -> str:
        if not (self.stack and self.cores):
            return ""
        if self.any_beats(self.cores, self.stack):
            return f" Four stacked frames are not enough: {named(self.stack)}."
        return f" No memory core is clearly better than four stacked frames: {named(self.stack)}."

    def on_best(self) -> Answer:
        best, *others = self.entries
        if not self.any_differ:
            return Answer(UNCLEAR, f"There is {UNCLEAR} between the architectures. The highest mean is {named(best)}.")
        if all(self.beats(best.returns, other.returns) for other in others):
            return Answer(best.label, f"The best is {named(best)}, clearly ahead of the next, {named(others[0])}.")
        level = [entry for entry in others if not self.is_behind(entry)]
        level = level or [entry for entry in others if not self.beats(best.returns, entry.returns)]
        behind = [entry.label for entry in others if entry not in level]
        words = f"The highest mean is {named(best)}, with {UNCLEAR} from {listed([entry.label for entry in level])}."
        words += f" Clearly behind: {listed(behind)}." if behind else ""
        return Answer(f"{best.label}, level with {len(level)} more", words)

    def on_cost(self) -> Answer:
        best, level = self.best, [entry for entry in self.entries if not self.is_behind(entry)]
        if not self.any_learned:
            return Answer(UNKNOWN, "")
        minutes = {entry: entry.minutes for entry in level if entry.minutes and entry.hardware == best.hardware}
        if best not in minutes:
            return Answer(UNKNOWN, f"The training time of {best.label} was not measured, so costs are not compared.")
        cheapest = min(minutes, key=minutes.__getitem__)
        words = f"The cheapest that the data cannot tell from the best is {cheapest.label}"
        if cheapest is best:
            words += f" itself, at {number(minutes[best])} minutes a run."
        else:
            words += f": {number(minutes[cheapest])} minutes a run against {number(minutes[best])}."
            words += f" Its return may be up to {number(welch(best.returns, cheapest.returns)[2])} lower."
        if apart := [entry.label for entry in level if entry not in minutes]:
            words += f" Not timed on the same hardware, and so not considered: {listed(apart)}."
        return Answer(cheapest.label, words)


def advise(comparison: Comparison) -> Advice:
    entries = [entry for entry in comparison.entries if len(entry.runs) >= LEAST_SEEDS]
    if len(entries) >= 2:
        judge = Judge(entries, comparison.first_returns)
        return Advice(judge.on_memory(), judge.on_best(), judge.on_cost())
    if len(comparison.entries) == 1 and entries:
        short, words = UNKNOWN, f"Only {entries[0].label} was run, so there is nothing to compare it with."
    else:
        short, words = (
            TOO_FEW,
            f"There are {TOO_FEW} to recommend anything: give two architectures {LEAST_SEEDS} or more.",
        )
    return Advice(Answer(short, words), Answer(short, ""), Answer(short, ""))
