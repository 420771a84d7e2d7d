"""What the runs of `advise` show. docs/advise.md gives the rules and their reasons.

Only the finals give figures. But a trial can refute: if any run did well without something, that thing is not needed.
"""

from __future__ import annotations

from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from rightnet.stored.runs import Run
from rightnet.tools.report.advice import LEAST_SEEDS, NEGLIGIBLE
from rightnet.tools.report.curves import is_rising
from rightnet.tools.report.intervals import welch

from .stages import Contestant, Results, mean_return, runs_in
from .survey import Survey

CLEAR, TOLERATED = 0.1, 0.15  # as shares of the gain on random play: a gap that matters, and one that "no" rules out
RISK = 0.01
FEWEST_POINTS = 20  # of a curve, to tell that it has levelled off

Reason = Literal["clear", "solved", "alike", "too short", "nothing learned", "rising", "slight", "unclear"]


class Evidence(NamedTuple):
    seen: Survey
    finals: Results
    trials: Results  # all the other runs, of any length
    control: list[Run]  # those of them without memory that trained at least twice as long as the finals
    ceiling: float | None  # the best return of any single episode
    offered: tuple[str, ...] = ()  # the architectures that were to be tried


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
    return min(len(run.curve.returns) for run in runs) >= FEWEST_POINTS and not is_rising(runs)


class Jury:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.finals = {who: runs for who, runs in evidence.finals.items() if len(runs) >= LEAST_SEEDS}
        both = evidence.finals, evidence.trials
        self.everyone = [(who, run) for results in both for who, runs in results.items() for run in runs]
        runs = runs_in(evidence.finals)
        self.baseline = evidence.seen.baseline(runs) if runs else 0.0
        self.noise = evidence.seen.noise(runs) if runs else 0.0
        self.top = max(map(mean_return, self.finals.values()), default=0.0)
        self.gain = max(0.0, self.top - self.baseline)
        self.clear_gap = max(CLEAR * self.gain, 2 * self.noise)

    def has_learned(self, runs: list[Run]) -> bool:
        """Whether half of them are far above random play, or all of them clearly so."""
        gains = returns_of(runs) - self.baseline
        most = np.count_nonzero(gains > 4 * self.noise) >= max(2, len(runs) / 2)
        return bool(most or (gains.min() > 2 * self.noise))

    def bar(self, runs: list[Run]) -> float:
        """What a run must pass to have done clearly better than every one of these."""
        return float(returns_of(runs).max()) + self.clear_gap

    def outdoes(self, runs: list[Run], rivals: list[list[Run]], all_rivals: list[Run]) -> bool:
        """Whether these are ahead of each rival in the finals, and of every run that was like the rivals."""
        if not self.has_learned(runs):
            return False
        if np.count_nonzero(returns_of(runs) > self.bar(all_rivals)) >= max(3, len(runs) / 2):
            return True
        least_leads = [welch(returns_of(runs), returns_of(other), 1 - RISK)[1] for other in rivals]
        return min(least_leads) > NEGLIGIBLE * self.gain and mean_return(runs) > self.bar(all_rivals)

    def memoryless_may_catch_up(self, plain: list[Run], ahead: list[Run]) -> bool:
        if not (control := self.evidence.control):
            return not has_levelled_off(plain)
        gap = returns_of(ahead).max() - mean_return(plain)
        closed = mean_return(control) - mean_return(plain)
        return bool(closed > gap / 4 or (closed > gap / 10 and is_rising(control)))

    def longer_does_better(self) -> bool:
        """A falling learning rate flattens every curve at its end, so the control is the surer sign."""
        control = self.evidence.control
        return bool(control) and mean_return(control) > self.top + self.clear_gap

    def is_slightly_ahead(self, runs: list[Run], plain: list[Run], all_plain: list[Run]) -> bool:
        """Where random play is heavily punished, a gap that is small beside the gain may be all that matters."""
        lead, least, _ = welch(returns_of(runs), returns_of(plain), 1 - RISK)
        on_every_seed = returns_of(runs).min() > returns_of(all_plain).max()
        return bool(on_every_seed and least > 0 and lead > CLEAR * abs(mean_return(runs)))

    def is_at_ceiling(self, runs: list[Run]) -> bool:
        ceiling = self.evidence.ceiling
        if ceiling is None or len(runs) < 2 or not self.has_learned(runs):
            return False
        return ceiling - mean_return(runs) <= NEGLIGIBLE * (ceiling - self.baseline)

    def on_memory(self) -> tuple[Literal["yes", "no", "open"], Reason]:
        plain = next((runs for who, runs in self.finals.items() if is_memoryless(who)), None)
        remembering = [runs for who, runs in self.finals.items() if not is_memoryless(who)]
        if not (plain and remembering):
            return "open", "too short"
        if not any(map(self.has_learned, self.finals.values())):
            some_did = any(run.final_return > self.baseline + 5 * self.noise for _, run in self.everyone)
            return "open", "unclear" if some_did else "nothing learned"
        all_plain = [run for who, run in self.everyone if is_memoryless(who)]
        if ahead := [run for runs in remembering if self.outdoes(runs, [plain], all_plain) for run in runs]:
            return ("open", "rising") if self.memoryless_may_catch_up(plain, ahead) else ("yes", "clear")
        if any(self.is_slightly_ahead(runs, plain, all_plain) for runs in remembering):
            return "open", "slight"
        if self.is_at_ceiling(plain) or self.is_at_ceiling(self.evidence.control):
            return "no", "solved"
        if self.longer_does_better() or not all(map(has_levelled_off, self.finals.values())):
            return "open", "rising"
        return ("no", "alike") if self.are_alike(plain, remembering, all_plain) else ("open", "unclear")

    def are_alike(self, plain: list[Run], remembering: list[list[Run]], all_plain: list[Run]) -> bool:
        """Memory gains next to nothing, on no seed, and not merely because it has failed to learn."""
        leads = [welch(returns_of(runs), returns_of(plain)) for runs in remembering]
        best_lead = max(lead for lead, *_ in leads)
        most = max(high for *_, high in leads)
        has_exception = max(run.final_return for _, run in self.everyone) > self.bar(all_plain)
        is_level = -TOLERATED * self.gain <= best_lead <= NEGLIGIBLE * self.gain and most <= TOLERATED * self.gain
        return is_level and not has_exception and self.has_learned(plain)

    def needs_action_and_reward(self) -> bool:
        blind = [runs for who, runs in self.finals.items() if not who.sees]
        all_blind = [run for who, run in self.everyone if not who.sees]
        kinds = {who.kind for who in self.finals}
        twinned = [runs for who, runs in self.finals.items() if who.sees and (who.architecture, False) in kinds]
        ahead = any(self.outdoes(runs, blind, all_blind) for runs in twinned)
        return ahead and not any(is_rising(runs) and self.has_learned(runs) for runs in blind)

    def within(self, share: float) -> list[Contestant]:
        return [who for who, runs in self.finals.items() if self.top - mean_return(runs) <= share * self.gain]

    def cheapest_of(self, contestants: list[Contestant]) -> Contestant:
        """Times within a tenth of each other are a matter of chance, so there the simpler is taken."""
        least = min(minutes_of(self.finals[who]) for who in contestants)
        cheap = [who for who in contestants if minutes_of(self.finals[who]) <= 1.1 * least]
        return min(cheap, key=lambda who: (not is_memoryless(who), who.sees, minutes_of(self.finals[who])))

    def is_clearly_behind(self, who: Contestant, best: Contestant) -> bool:
        return welch(returns_of(self.finals[best]), returns_of(self.finals[who]))[1] > 0

    def verdict(self) -> Verdict:
        answer, reason = self.on_memory()
        if reason == "too short":
            return Verdict(answer, reason)
        tied = [*self.finals] if reason == "nothing learned" else self.within(0 if reason == "slight" else NEGLIGIBLE)
        best = self.cheapest_of(tied)
        level = [who for who in self.within(TOLERATED) if not self.is_clearly_behind(who, best)]
        cheapest = self.cheapest_of([best, *level])
        runs = self.finals[best]
        converged = self.has_learned(runs) and has_levelled_off(runs) and not self.longer_does_better()
        return Verdict(answer, reason, self.needs_action_and_reward(), best, cheapest, converged)


def decide(evidence: Evidence) -> Verdict:
    return Jury(evidence).verdict()
