"""Puts the verdict of `advise` into a few plain sentences."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rightnet.stored.architectures import has_core, short_name
from rightnet.stored.runs import Run
from rightnet.tools.report.advice import on_kernels
from rightnet.tools.report.baselines import against_baseline, baseline_of
from rightnet.tools.report.curves import chance_of, goal_of, is_rising, is_split, small_gap, solvers, was_lost
from rightnet.tools.report.document import listed, number

from .stages import Contestant, mean_return, runs_in
from .verdict import FEWEST_POINTS, Evidence, Jury, Verdict, is_clearly_ahead, lead_of, minutes_of, returns_of

IS_OPEN = "Whether the task needs memory is open"


def describe_lead(lead: float, low: float, high: float, without: float) -> str:
    """In the task's units, and as a share too, unless the return changes its sign."""
    is_cost = without < 0 and without + lead < 0
    change = "lowers the cost" if is_cost else "raises the return"
    words = f"memory {change} by {number(lead)} (95% interval {number(low)} to {number(high)})"
    has_share = is_cost or lead < without
    if not has_share:
        return words
    share = float(f"{100 * lead / abs(without):.2g}")
    return f"{words}, or {share:g}%"


class Wording:
    def __init__(self, evidence: Evidence, verdict: Verdict) -> None:
        self.jury = Jury(evidence)
        self.verdict = verdict
        self.finals = evidence.finals
        self.plain = self.jury.plain
        self.remembering = self.jury.remembering

    def score(self, who: Contestant) -> str:
        """Its mean; but where some seeds learned and others stayed at chance, how many did."""
        runs = self.finals[who]
        all_runs = runs_in(self.finals)
        chance, goal = chance_of(all_runs), goal_of(all_runs)
        if is_split(runs, chance, goal) and (good := solvers(runs, chance, goal)):
            return f"{number(mean_return(good))} on {len(good)} of {len(runs)} seeds, and near chance on others"
        return number(mean_return(runs))

    def named(self, who: Contestant) -> str:
        return f"{who.label} ({self.score(who)})"

    def on_memory(self) -> str:
        if self.verdict.reason == "too short" or not self.plain:
            return f"{IS_OPEN}: the time was too short for three seeds of each finalist."
        plain, best = self.finals[self.plain], self.remembering[0]
        coverage = 1 - 0.05 / len(self.remembering)  # as the best of several was picked
        lead, low, high = lead_of(self.finals[best], plain, coverage)
        scores = f"without memory the return is {self.score(self.plain)}, and the best with it is {self.named(best)}"
        said = f"{scores[0].upper()}{scores[1:]}."
        gain = describe_lead(lead, low, high, mean_return(plain)) if lead > 0 else "some seeds do far better with it"
        return {
            "clear": f"The task needs memory: {gain}. {said}",
            "solved": f"The task does not need memory: without it, nearly every episode equals the best that any "
            f"agent played. {said}",
            "alike": f"The task does not need memory, as far as these runs can show: all have levelled off, and memory "
            f"gains at most {number(max(high, 0))}. {said}",
            "nothing learned": f"{IS_OPEN}: no architecture did better than random play, which scores "
            f"{number(self.jury.random)}. {self.why_nothing()}",
            "rising": f"{IS_OPEN}, since the returns had not levelled off. So far, {scores}."
            + (f" At this length, {gain}." if low > 0 else "")
            + self.on_control(plain),
            "unused": f"{IS_OPEN}: {best.label} is ahead, but keeps most of that lead when it is allowed no history. "
            f"So far it wins as the better network, and not by its memory. {said}",
            "slight": f"{IS_OPEN}: on every seed, {gain}. That is little beside the luck of an episode, so judge "
            f"whether it matters to you. {said}",
            "unclear": f"{IS_OPEN}: its gain may be anywhere from {number(low)} to {number(high)}. So far, {scores}.",
        }[self.verdict.reason]

    def on_control(self, plain: list[Run]) -> str:
        if not self.jury.longer_does_better(plain):
            return ""
        control = self.jury.evidence.control
        return f" With {control[0].summary.global_step:,} steps, ppo-1 reaches {number(mean_return(control))}."

    def why_nothing(self) -> str:
        run = self.finals[self.remembering[0]][0]
        if len(run.curve.returns) < FEWEST_POINTS:
            return f"But runs of {run.summary.global_step:,} steps are too short to expect more."
        return "Check that the observation can tell the agent what pays."

    def on_stacking(self) -> Iterator[str]:
        stack = next((who for who in self.remembering if not has_core(who.architecture)), None)
        if stack and self.verdict.needs_memory == "yes":
            best, stacked = self.finals[self.remembering[0]], self.finals[stack]
            if is_clearly_ahead(best, stacked):
                yield f"Four stacked frames do less well than a core ({self.score(stack)})."
            elif mean_return(best) - mean_return(stacked) > small_gap(best):
                yield f"Four stacked frames may be too little ({self.score(stack)})."
            else:
                yield f"Four stacked frames do about as well as a core ({self.score(stack)})."

    def on_reward(self) -> Iterator[str]:
        best = self.verdict.best
        blind = next((who for who in self.remembering if not who.sees), None)
        if self.verdict.needs_action_and_reward and blind:
            yield f"The agent must see its last action and reward: the best without them is {self.named(blind)}."
        elif best and best.sees:
            yield "Seeing the last action and reward helped, but the runs do not show that it is needed."

    def on_choice(self) -> Iterator[str]:
        best, cheapest = self.verdict.best, self.verdict.cheapest
        if not (best and cheapest) or self.verdict.reason == "nothing learned":
            return
        top = next(iter(self.jury.finals.values()))
        others = [who for who, runs in self.jury.finals.items() if who != best and not is_clearly_ahead(top, runs)]
        rivals = [who for who in others if not is_clearly_ahead(self.finals[best], self.finals[who])]
        words = f"Use {best.label}" if self.verdict.converged else f"So far, use {best.label}"
        words += f": it scores {self.score(best)}, in {self.duration(best)} a run."
        yield words + (f" Not clearly worse: {listed([*map(self.named, rivals)])}." if rivals else "")
        if not self.verdict.converged:
            yield "More steps may well raise that: give the command below a larger --total-timesteps."
        if cheapest != best:
            yield f"The cheapest of those that come close is {cheapest.label}, at {self.duration(cheapest)} a run."

    def on_kernels(self) -> Iterator[str]:
        note = on_kernels({who.label: runs[0] for who, runs in self.jury.finals.items()})
        if note and self.verdict.reason != "nothing learned":
            yield note

    def on_baseline(self) -> Iterator[str]:
        if baseline := baseline_of(runs_in(self.finals)):
            named = dict.fromkeys(filter(None, [self.verdict.best, self.plain]))
            yield against_baseline(baseline, {who.label: returns_of(self.finals[who]) for who in named})

    def duration(self, who: Contestant) -> str:
        minutes = minutes_of(self.finals[who])
        return f"{minutes:,.0f} minutes" if minutes >= 2 else f"{max(1, 60 * minutes):.0f} seconds"

    def on_limits(self) -> Iterator[str]:
        """What the runs could not have shown."""
        evidence = self.jury.evidence
        runs = runs_in(evidence.finals, evidence.trials)
        spans = [run.settings.get(name) for run in runs for name in ("num_steps", "trxl_memory_length")]
        reach = min(filter(None, spans), default=math.inf)
        if self.verdict.needs_memory != "yes" and reach < evidence.seen.long_length - 1:
            yield f"Episodes are longer than {reach:,} steps, and a need to remember beyond that may not have shown."
        tried = {who.architecture for who in (*evidence.finals, *evidence.trials)}
        if untried := [short_name(name) for name in evidence.offered if name not in tried]:
            yield f"No run of {listed(untried)} was finished."
        cores = {who.architecture for who in evidence.finals if has_core(who.architecture)}
        best = self.verdict.best
        if best and cores == {best.architecture} and sum(map(has_core, tried)) > 1:
            yield f"Only short trials chose {short_name(best.architecture)} over the other cores."

    def caveats(self) -> Iterator[str]:
        yield from self.on_limits() if self.verdict.best else ()
        rising = [who.label for who, runs in self.jury.finals.items() if is_rising(runs, small_gap(runs))]
        if rising and self.verdict.reason != "nothing learned":
            yield f"Still rising at the end, so longer runs may change the order: {listed(rising)}."
        if (best := self.verdict.best) and (lost := sum(map(was_lost, self.finals[best]))):
            yield f"On {lost} of {len(self.finals[best])} seeds, {best.label} did well and then lost much of that."


def minutes_to_settle(verdict: Verdict, minutes: float, least: float) -> int | None:
    """A guess, in all. `least` is what finals of a useful length would take."""
    if verdict.needs_memory != "open" and verdict.converged:
        return None
    wanted = max(least, minutes * (3 if verdict.reason == "unclear" else 4))
    unit = 10 ** max(0, math.floor(math.log10(wanted)) - 1)
    return int(unit * math.ceil(wanted / unit))


def sentences(evidence: Evidence, verdict: Verdict, more_minutes: int | None, look_back: list[str]) -> list[str]:
    wording = Wording(evidence, verdict)
    said = [wording.on_memory(), *wording.on_stacking(), *wording.on_reward(), *wording.on_choice()]
    said += [*wording.on_baseline(), *wording.on_kernels(), *look_back, *wording.caveats()]
    if more_minutes and verdict.reason == "nothing learned":
        said += [f"If it can, try again with --minutes {more_minutes}; a hard task may need far more."]
    elif more_minutes:
        said += [f"About {more_minutes:,} minutes in all may settle it: run again with --minutes {more_minutes}."]
    return said
