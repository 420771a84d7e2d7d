"""Say in words what a comparison shows, and no more. docs/reports.md gives the rules and their reasons."""

from __future__ import annotations

from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from rightnet.stored.architectures import has_core
from rightnet.stored.runs import Run

from .curves import beats_chance, is_rising, negligible_gap
from .document import listed, number
from .groups import Comparison, Entry
from .intervals import LEAST_SEEDS, chance_of_such_a_spread, welch

TIMING_NOISE = 1.1  # a ratio of times that is a matter of chance
RISK = 0.05  # of calling a difference where there is none
RECKLESS = 0.5  # a gap, as a share of what the best entry gained by training
TOO_FEW, UNCLEAR, UNKNOWN = "too few seeds", "no clear difference", "cannot say"
IS_OPEN = "Whether the task needs memory is open"


class Answer(NamedTuple):
    short: str
    long: str = ""


class Advice(NamedTuple):
    memory: Answer
    best: Answer
    cheapest: Answer


def mean_of(entry: Entry) -> float:
    return entry.final_return.value


def named(entry: Entry) -> str:
    return f"{entry.label} ({number(mean_of(entry))})"


def is_stack(entry: Entry) -> bool:
    return entry.architecture.startswith("ppo-") and entry.architecture != "ppo-1"


def labels(entries: list[Entry]) -> str:
    return listed([entry.label for entry in entries])


def on_kernels(runs: dict[str, Run]) -> str:
    """Of one run for each label. Empty, unless some had faster code than the script's where others had none."""
    paths = {label: set(run.backend.partition(",")[0].split("+")) for label, run in runs.items()}
    with_core = [label for label, run in runs.items() if run.script != "ppo"]
    plain = [label for label in with_core if "torch" in paths[label]]
    unfused = [label for label in runs if "fused" not in paths[label]]
    slowed = plain * (plain != with_core) + unfused * (len(unfused) < len(runs))
    names = listed(list(dict.fromkeys(slowed)))
    return names and f"The times overstate the cost of {names}, which lacked a kernel that others had."


class Judge:
    """Weighs the entries that have enough seeds. Every list of entries here has the highest mean first."""

    def __init__(self, comparison: Comparison) -> None:
        entries = [entry for entry in comparison.entries if len(entry.runs) >= LEAST_SEEDS]
        self.entries = sorted(entries, key=mean_of, reverse=True)
        self.first_returns = comparison.first_returns
        self.chance = comparison.chance
        self.gain = abs(mean_of(self.entries[0]) - self.chance.value) if entries else 0.0
        self.level = self.leaders(self.entries)

    @cached_property
    def rising(self) -> list[Entry]:
        return [entry for entry in self.entries if is_rising(entry.runs)]

    def negligible(self, first: Entry, second: Entry) -> float:
        return negligible_gap(first.runs + second.runs, self.gain)

    def differ(self, entries: list[Entry]) -> bool:
        """Two rows of three seeds can be dealt in too few ways for a permutation test, so a pair gets Welch's."""
        if len(entries) < 2 or mean_of(entries[0]) - mean_of(entries[-1]) <= self.negligible(entries[0], entries[-1]):
            return False
        if len(entries) == 2:
            return welch(entries[0].returns, entries[1].returns, 1 - RISK)[1] > 0
        return chance_of_such_a_spread([entry.returns for entry in entries]) <= RISK

    def always_loses(self, entry: Entry, best: Entry) -> bool:
        return bool(best.returns.min() - entry.returns.max() > self.negligible(entry, best))

    def leaders(self, entries: list[Entry]) -> list[Entry]:
        """Drop the lowest for as long as those that are left differ."""
        while self.differ(entries):
            entries = entries[:-1]
        return entries

    def is_behind(self, entry: Entry, rivals: list[Entry]) -> bool:
        return entry not in self.leaders([other for other in self.entries if other is entry or other in rivals])

    def nothing_learned(self) -> bool:
        if len(self.entries) < 2:
            return False
        if self.chance.is_measured:
            return not any(beats_chance(entry.runs, self.chance) for entry in self.entries)
        if self.level != self.entries:
            return False
        samples = [entry.returns for entry in self.entries]
        samples.append(np.concatenate(samples))
        return all(welch(sample, self.first_returns, 1 - RISK / len(samples))[1] <= 0 for sample in samples)

    def on_memory(self) -> Answer:
        """Only rows of the same code are compared, since an edit may have changed anything."""
        plain = [entry for entry in self.entries if entry.architecture == "ppo-1"]
        remembering = [entry for entry in self.entries if has_core(entry.architecture) or is_stack(entry)]
        if self.nothing_learned():
            return Answer(UNKNOWN, f"{IS_OPEN}, as nothing clearly learned: {self.remedy()}.")
        if not (plain and remembering):
            missing = "an architecture with memory" if plain else "ppo-1"
            return Answer(UNKNOWN, f"{IS_OPEN}: that takes {LEAST_SEEDS} seeds of {missing}.")
        for memoryless in sorted(plain, key=lambda entry: entry.edit is not None):
            if alike := [entry for entry in remembering if entry.edit == memoryless.edit]:
                return self.weigh_memory(memoryless, alike)
        cause = "an edited script may differ in more than its memory"
        return Answer(UNKNOWN, f"{IS_OPEN}, as {cause}: train ppo-1 and a memory core with unedited scripts.")

    def remedy(self) -> str:
        """For when nothing learned."""
        cores = [entry for entry in self.entries if has_core(entry.architecture)] or self.entries
        if any(entry.settings["observe_action"] and entry.settings["observe_reward"] for entry in cores):
            return "train for longer"
        return "train for longer, or add --observe-action --observe-reward if the agent must find out what pays"

    def weigh_memory(self, memoryless: Entry, remembering: list[Entry]) -> Answer:
        scores = f"{named(remembering[0])} against {named(memoryless)}"
        if self.is_behind(memoryless, remembering):
            if memoryless in self.rising:
                return Answer(UNKNOWN, f"{IS_OPEN}: {scores} so far, but {memoryless.label} was still rising.")
            return Answer("yes", f"The task needs memory: {scores}.{self.on_stacking(remembering)}")
        if memoryless not in self.level:
            return Answer(UNKNOWN, f"{IS_OPEN}: {scores}, but {named(self.entries[0])} shows that more can be had.")
        if rising := [entry for entry in self.rising if entry is memoryless or entry in remembering]:
            return Answer(UNKNOWN, f"{IS_OPEN}: {scores} so far, with {labels(rising)} still rising.")
        most = max(welch(entry.returns, memoryless.returns)[2] for entry in remembering)
        if most <= self.negligible(remembering[0], memoryless):
            return Answer("no", f"The task does not need memory at this budget: the best with memory is {scores}.")
        return Answer(UNCLEAR, f"Memory makes {UNCLEAR}: {scores}. A gain of up to {number(most)} is not ruled out.")

    def on_stacking(self, remembering: list[Entry]) -> str:
        stacks = [entry for entry in remembering if is_stack(entry)]
        cores = [entry for entry in remembering if not is_stack(entry)]
        if not (stacks and cores):
            return ""
        if self.is_behind(stacks[0], cores):
            return f" Stacked frames are not enough{' so far' * (stacks[0] in self.rising)}: {named(stacks[0])}."
        so_far = " so far" * any(core in self.rising for core in cores)
        return f" No memory core is clearly better than stacked frames{so_far}: {named(stacks[0])}."

    def provisional(self, answer: Answer) -> Answer:
        """A ranking of curves that are still rising says who is ahead, not who will be."""
        if not self.rising or answer.short == UNKNOWN:
            return answer
        short = answer.short + " (so far)" * (answer.short != TOO_FEW)
        return Answer(short, f"So far, {answer.long[0].lower()}{answer.long[1:]}")

    def on_best(self) -> Answer:
        (best, *level), behind = self.level, self.entries[len(self.level) :]
        if not behind:
            return Answer(UNCLEAR, f"There is {UNCLEAR} between the architectures. The highest mean is {named(best)}.")
        if not level:
            return Answer(best.label, f"The best is {named(best)}, clearly ahead of the next, {named(behind[0])}.")
        words = f"The highest mean is {named(best)}, with {UNCLEAR} from {labels(level)}."
        return Answer(f"{best.label}, level with {len(level)} more", f"{words} Clearly behind: {labels(behind)}.")

    def on_cost(self) -> Answer:
        if self.nothing_learned():
            return Answer(UNKNOWN)
        best = self.level[0]
        equals = list(takewhile(lambda entry: not self.differ([best, entry]), self.level))
        equals = [entry for entry in equals if not self.always_loses(entry, best)]
        minutes = {entry: entry.minutes for entry in equals if entry.minutes and entry.hardware == best.hardware}
        if best not in minutes:
            return Answer(UNKNOWN, f"The training time of {best.label} was not measured, so costs are not compared.")
        cheapest = min(minutes, key=minutes.__getitem__)
        if minutes[best] <= TIMING_NOISE * minutes[cheapest]:
            cheapest = best
        short, words = cheapest.label, f"The cheapest that the data cannot tell from the best is {cheapest.label}"
        if cheapest is best:
            words += f" itself, at {number(minutes[best])} minutes a run."
        else:
            words += f": {number(minutes[cheapest])} minutes a run against {number(minutes[best])}."
            if (loss := welch(best.returns, cheapest.returns)[2]) <= RECKLESS * self.gain:
                words += f" Its return may be up to {number(loss)} lower."
            else:
                short, words = TOO_FEW, f"{words} But there are {TOO_FEW} to rule out that it is far worse."
        if note := on_kernels({entry.label: entry.timed[0] for entry in minutes}):
            words += f" {note}"
        if apart := [entry for entry in equals if entry not in minutes]:
            words += f" Not timed on the same hardware, and so not considered: {labels(apart)}."
        return Answer(short, words)


def advise(comparison: Comparison) -> Advice:
    judge = Judge(comparison)
    if len(judge.entries) >= 2:
        return Advice(judge.on_memory(), judge.provisional(judge.on_best()), judge.provisional(judge.on_cost()))
    short, words = TOO_FEW, f"There are {TOO_FEW} to recommend anything: give two architectures {LEAST_SEEDS} or more."
    if judge.entries == comparison.entries:
        short, words = UNKNOWN, f"Only {labels(judge.entries)} was run, so there is nothing to compare it with."
    return Advice(Answer(short, words), Answer(short), Answer(short))
