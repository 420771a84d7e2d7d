"""What the runs of `advise` show. docs/advise.md gives the rules.

Gaps are judged among the trained agents alone, by their seeds and by the spread of their episodes. So no verdict
depends on the reward's zero, or on how badly random play does. That only tells whether anything was learned at all.

Only the finals give figures. But a trial can refute: if any run did well without something, that thing is not needed.
"""

from __future__ import annotations

from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from rightnet.stored.architectures import has_core, is_variant
from rightnet.stored.runs import Run
from rightnet.tools.report.advice import TIMING_NOISE
from rightnet.tools.report.curves import is_rising, small_gap
from rightnet.tools.report.intervals import LEAST_SEEDS, welch

from .stages import Contestant, Results, mean_return, runs_in
from .survey import Survey

RISK = 0.01  # of calling a lead where there is none
CATCHING_UP = 1 / 3  # the share of memory's lead that longer training without it may close
FEWEST_POINTS = 20  # of a curve, to tell that it has levelled off

Reason = Literal["clear", "solved", "alike", "too short", "nothing learned", "rising", "unused", "slight", "unclear"]


class Evidence(NamedTuple):
    seen: Survey
    finals: Results
    trials: Results  # all the other runs, of any length
    control: list[Run]  # those of them without memory that trained at least twice as long as the finals
    perfect: frozenset[Contestant] = frozenset()  # the finalists whose episodes nearly all equal the best of any agent
    offered: tuple[str, ...] = ()  # the architectures that were to be tried
    history_gain: float | None = None  # what a leading core loses when it is allowed one step of history


class Verdict(NamedTuple):
    needs_memory: Literal["yes", "no", "open"]
    reason: Reason
    needs_action_and_reward: bool = False
    best: Contestant | None = None
    cheapest: Contestant | None = None
    converged: bool = False


def returns_of(runs: list[Run]) -> np.ndarray:
    return np.array([run.final_return for run in runs])


def minutes_of(runs: list[Run]) -> float:
    return fmean(run.summary.train_seconds or 0 for run in runs) / 60


def is_memoryless(contestant: Contestant) -> bool:
    return contestant.architecture == "ppo-1"


def has_levelled_off(runs: list[Run]) -> bool:
    return min(len(run.curve.returns) for run in runs) >= FEWEST_POINTS and not is_rising(runs, small_gap(runs))


def lead_of(runs: list[Run], others: list[Run], coverage: float = 0.95) -> tuple[float, float, float]:
    return welch(returns_of(runs), returns_of(others), coverage)


def always_beats(runs: list[Run], others: list[Run]) -> bool:
    return bool(returns_of(runs).min() > returns_of(others).max())


def is_clearly_ahead(runs: list[Run], others: list[Run]) -> bool:
    return always_beats(runs, others) or lead_of(runs, others)[1] > 0


class Jury:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        finals = [(who, runs) for who, runs in evidence.finals.items() if len(runs) >= LEAST_SEEDS]
        self.finals = dict(sorted(finals, key=lambda final: -mean_return(final[1])))  # the highest mean first
        self.plain = next(filter(is_memoryless, self.finals), None)
        stock = [who for who in self.finals if not is_variant(who.architecture)]  # the others may differ in anything
        self.remembering = [who for who in stock if not is_memoryless(who)]
        both = evidence.finals, evidence.trials
        everyone = [(who, run) for results in both for who, runs in results.items() for run in runs]
        self.everyone = [(who, run) for who, run in everyone if not is_variant(who.architecture)]
        runs = runs_in(evidence.finals)
        self.random = evidence.seen.baseline(runs) if runs else 0.0
        self.noise = evidence.seen.noise(runs) if runs else 0.0

    def has_learned(self, runs: list[Run]) -> bool:
        """Whether half of them are far above random play, or all of them clearly so."""
        gains = returns_of(runs) - self.random
        most = np.count_nonzero(gains > 4 * self.noise) >= max(2, len(runs) / 2)
        return bool(most or (gains.min() > 2 * self.noise))

    def outdoes(self, runs: list[Run], rivals: list[list[Run]], all_rivals: list[Run]) -> bool:
        """Whether these pass every run that was like the rivals by more than a small gap: clearly, or on most seeds."""
        bar = returns_of(all_rivals).max() + small_gap(runs + max(rivals, key=mean_return))
        on_most_seeds = np.count_nonzero(returns_of(runs) > bar) >= max(3, len(runs) / 2)
        clearly = mean_return(runs) > bar and all(lead_of(runs, other, 1 - RISK)[1] > 0 for other in rivals)
        return self.has_learned(runs) and bool(on_most_seeds or clearly)

    def gain_of_control(self, plain: list[Run]) -> float:
        """A falling learning rate flattens every curve at its end, so longer runs are the surer sign of a rise."""
        return mean_return(self.evidence.control) - mean_return(plain) if self.evidence.control else 0.0

    def may_catch_up(self, plain: list[Run], ahead: list[Run]) -> bool:
        if not self.evidence.control:
            return not has_levelled_off(plain)
        return bool(self.gain_of_control(plain) > CATCHING_UP * (returns_of(ahead).max() - mean_return(plain)))

    def longer_does_better(self, plain: list[Run]) -> bool:
        return self.gain_of_control(plain) > small_gap(plain)

    def lead_without_history(self, leaders: list[Contestant], plain: list[Run]) -> bool:
        """A core may be ahead only as the better network. Then it keeps most of its lead with one step of history."""
        gain = self.evidence.history_gain
        if gain is None or not all(has_core(who.architecture) for who in leaders):
            return False
        lead = mean_return(self.finals[leaders[0]]) - mean_return(plain)
        return gain < lead / 2

    def on_memory(self) -> tuple[Literal["yes", "no", "open"], Reason]:
        if not (self.plain and self.remembering):
            return "open", "too short"
        if not any(map(self.has_learned, self.finals.values())):
            some_did = any(run.final_return > self.random + 5 * self.noise for _, run in self.everyone)
            return "open", "unclear" if some_did else "nothing learned"
        plain = self.finals[self.plain]
        remembering = [self.finals[who] for who in self.remembering]
        all_plain = [run for who, run in self.everyone if is_memoryless(who)]
        leaders = [who for who in self.remembering if self.outdoes(self.finals[who], [plain], all_plain)]
        if ahead := [run for who in leaders for run in self.finals[who]]:
            if self.lead_without_history(leaders, plain):
                return "open", "unused"
            return ("open", "rising") if self.may_catch_up(plain, ahead) else ("yes", "clear")
        if self.plain in self.evidence.perfect:
            return "no", "solved"
        if self.longer_does_better(plain) or not all(map(has_levelled_off, [plain, *remembering])):
            return "open", "rising"
        if always_beats(remembering[0], all_plain) and lead_of(remembering[0], plain, 1 - RISK)[1] > 0:
            return "open", "slight"
        return ("no", "alike") if self.are_alike(plain, remembering[0], all_plain) else ("open", "unclear")

    def are_alike(self, plain: list[Run], best: list[Run], all_plain: list[Run]) -> bool:
        """Memory gains little, on every seed, and not merely because it has failed to learn."""
        small = small_gap(plain + best)
        has_exception = max(run.final_return for _, run in self.everyone) > returns_of(all_plain).max() + small
        return abs(lead_of(best, plain)[2]) <= small and not has_exception and self.has_learned(plain)

    def needs_action_and_reward(self) -> bool:
        stock = [*self.remembering, *filter(None, [self.plain])]
        blind = [self.finals[who] for who in stock if not who.sees]
        all_blind = [run for who, run in self.everyone if not who.sees]
        kinds = {who.kind for who in stock}
        twinned = [self.finals[who] for who in stock if who.sees and (who.architecture, False) in kinds]
        ahead = any(self.outdoes(runs, blind, all_blind) for runs in twinned)
        return ahead and not any(is_rising(runs, small_gap(runs)) and self.has_learned(runs) for runs in blind)

    def level_with_the_top(self, small_gaps: float) -> list[Contestant]:
        """Those that are within so many small gaps of the highest mean, and not clearly behind it."""
        top = next(iter(self.finals.values()))
        return [
            who
            for who, runs in self.finals.items()
            if mean_return(top) - mean_return(runs) <= small_gaps * small_gap(top) and not is_clearly_ahead(top, runs)
        ]

    def cheapest_of(self, contestants: list[Contestant]) -> Contestant:
        """Times within a tenth of each other are a matter of chance, so there the simpler is taken."""
        least = min(minutes_of(self.finals[who]) for who in contestants)
        cheap = [who for who in contestants if minutes_of(self.finals[who]) <= TIMING_NOISE * least]
        return min(cheap, key=lambda who: (not is_memoryless(who), who.sees, minutes_of(self.finals[who])))

    def shorter_did_as_well(self, who: Contestant) -> bool:
        """Only ppo-1 has a longer control. For the others, this is the sign that more steps would add little."""
        runs = self.finals[who]
        trials = {other: own for other, own in self.evidence.trials.items() if other.architecture == who.architecture}
        return any(run.final_return >= mean_return(runs) - small_gap(runs) for run in runs_in(trials))

    def has_converged(self, best: Contestant, plain: list[Run]) -> bool:
        runs = self.finals[best]
        is_level = has_levelled_off(runs) and not self.longer_does_better(plain)
        is_level = is_level and (is_memoryless(best) or self.shorter_did_as_well(best))
        return self.has_learned(runs) and (is_level or best in self.evidence.perfect)

    def verdict(self) -> Verdict:
        answer, reason = self.on_memory()
        if not self.plain or reason == "too short":
            return Verdict(answer, reason)
        tied = [*self.level_with_the_top(1 / 2), *self.evidence.perfect]
        if answer == "no":
            tied.append(self.plain)
        best = self.cheapest_of([*self.finals] if reason == "nothing learned" else tied)
        cheapest = self.cheapest_of([best, *self.level_with_the_top(3)])
        converged = self.has_converged(best, self.finals[self.plain])
        return Verdict(answer, reason, self.needs_action_and_reward(), best, cheapest, converged)


def decide(evidence: Evidence) -> Verdict:
    return Jury(evidence).verdict()
