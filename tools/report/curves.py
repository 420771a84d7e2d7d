"""What learning curves show beyond their last value. docs/reports.md gives the rules, and how often they err."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rightnet.stored.runs import Run

from .intervals import student_t

NEGLIGIBLE = 0.05  # a gap, as a share of what was gained by training
SMALL = 1 / 3  # a gap, as a share of the standard deviation of a trained agent's episodes
SOLVED, FAILED = 0.75, 0.2  # shares of the way from chance to the best run
LAST_STRETCH, BLOCKS = 0.3, 10  # the end of a run in which a rise is sought, and the means that it is cut into


class Chance(NamedTuple):
    """The return of an agent that has learned nothing, and its standard error."""

    value: float
    error: float
    is_measured: bool  # by random play; otherwise it is the first return that the runs logged


def noise_of(run: Run) -> float:
    """How far a point of the curve strays. Neighbours stray together, so points a twentieth apart are compared."""
    returns = run.curve.returns
    if len(returns) < 3:
        return 0.0
    lag = max(1, len(returns) // 20)
    bends = returns[2 * lag :] - 2 * returns[lag:-lag] + returns[: -2 * lag]  # a steady climb has none
    return float(np.quantile(abs(bends), 0.68)) / math.sqrt(6)


def end_of(run: Run) -> float:
    """The mean of the curve's last tenth."""
    return float(run.curve.returns[-max(1, len(run.curve.returns) // 10) :].mean())


def chance_of(runs: list[Run]) -> Chance:
    """Runs may share one measurement of random play, so more runs do not shrink its error."""
    measured = [(run.random_return, run.random_error or 0.0) for run in runs if run.random_return is not None]
    if measured:
        value, error = np.mean(measured, axis=0).tolist()
        return Chance(value, error, is_measured=True)
    firsts = np.array([run.curve.returns[0] for run in runs])
    spread = max(float(firsts.std()), float(np.mean([noise_of(run) for run in runs])))
    return Chance(float(firsts.mean()), spread / math.sqrt(len(runs)), is_measured=False)


def small_gap(runs: list[Run]) -> float:
    """A gap in return that the luck of an episode dwarfs. It depends neither on the reward's zero nor on random play.

    It is infinite if some run has not recorded how its episodes spread.
    """
    spreads = [math.inf if (spread := run.summary.final_return_std) is None else spread for run in runs]
    return SMALL * math.sqrt(np.mean(np.square(spreads)))


def negligible_gap(runs: list[Run], gain: float) -> float:
    """Where a bad action costs dearly, the gain on chance is huge, and says little of what matters."""
    return min(NEGLIGIBLE * gain, small_gap(runs))


def beats_chance(runs: list[Run], chance: Chance | None = None) -> bool:
    """Whether the runs together, or any one of them, ended clearly above chance."""
    chance = chance or chance_of(runs)
    gains = np.array([end_of(run) - chance.value for run in runs])
    errors = np.array([noise_of(run) for run in runs]) * 0.7  # a tenth of a curve is worth about two free points
    rounding = 1e-9 * abs(chance.value)
    together = gains.mean() > 2.5 * math.hypot(errors.mean() / math.sqrt(len(runs)), chance.error) + rounding
    return bool(together or (gains > 4 * np.hypot(errors, chance.error) + rounding).any())


def last_blocks(runs: list[Run]) -> np.ndarray:
    """The runs' mean curve over its last stretch, as a few means. There are no more of them than logged points."""
    logged = min(int((run.curve.steps >= (1 - LAST_STRETCH) * run.curve.steps[-1] - 0.5).sum()) for run in runs)
    count = min(BLOCKS, logged)
    grid = np.linspace(1 - LAST_STRETCH, 1, logged)
    curves = [np.interp(grid * run.curve.steps[-1], run.curve.steps, run.curve.returns) for run in runs]
    return np.array([block.mean() for block in np.array_split(np.mean(curves, axis=0), count)])


def rise_of(values: np.ndarray) -> tuple[float, float]:
    """By how much a line through three or more values rises from the first to the last, and the error of that."""
    places = np.linspace(-0.5, 0.5, len(values))
    rise = places @ (values - values.mean()) / (places @ places)
    misses = values - values.mean() - rise * places
    return float(rise), math.sqrt(misses @ misses / (len(values) - 2) / (places @ places))


def is_rising(runs: list[Run], least: float | None = None) -> bool:
    """Whether the mean of these runs, which differ in their seed, still climbed at their end, by over `least`."""
    blocks, chance = last_blocks(runs), chance_of(runs)
    if len(blocks) < 3 or not beats_chance(runs, chance):
        return False
    if least is None:
        least = negligible_gap(runs, float(np.mean([end_of(run) for run in runs])) - chance.value)
    rise, error = rise_of(blocks)
    if rise <= max(least, student_t(len(blocks) - 2, 0.98) * error):
        return False
    late_rise, late_error = rise_of(blocks[-max(3, len(blocks) // 2) :])
    return late_rise + late_error > least / 3  # or else it rose, and has levelled off since


def peak_of(run: Run) -> float:
    """The highest return that the run held for about a tenth of its length."""
    returns = run.curve.returns
    width = min(len(returns), max(3, len(returns) // 10))
    return float(np.median(sliding_window_view(returns, width), axis=1).max())


def was_lost(run: Run, goal: float | None = None) -> bool:
    """Whether it clearly learned, and ended with under half of that. With a `goal`, it must have come near to it."""
    chance, peak, noise = chance_of([run]), peak_of(run), noise_of(run)
    gain = peak - chance.value
    if goal is not None and gain < SOLVED * (goal - chance.value):
        return False
    return gain > 4 * math.hypot(noise, chance.error) and peak - end_of(run) > max(gain / 2, 4 * noise)


def goal_of(runs: list[Run]) -> float:
    """What counts as solving the task: the best final return of any run on it."""
    return max(run.final_return for run in runs)


def solvers(runs: list[Run], chance: Chance, goal: float) -> list[Run]:
    """Those that got most of the way from chance to the goal."""
    least = chance.value + SOLVED * (goal - chance.value)
    return [run for run in runs if run.final_return >= least and beats_chance([run], chance)]


def steps_to_solve(run: Run, chance: Chance, goal: float) -> float:
    """Until its curve first got that far for two points in a row. A lone point may be one short, lucky episode."""
    is_high = run.curve.returns >= chance.value + SOLVED * (goal - chance.value)
    has_solved = is_high & np.append(is_high[1:], True)
    return float(run.curve.steps[has_solved.argmax() if has_solved.any() else -1])


def failures(runs: list[Run], chance: Chance, goal: float) -> list[Run]:
    """Those that ended near chance, or below it."""
    return [run for run in runs if run.final_return <= chance.value + FAILED * (goal - chance.value)]


def is_split(runs: list[Run], chance: Chance | None = None, goal: float | None = None) -> bool:
    """Whether some seeds solved the task and others stayed at chance, so that their mean describes none of them."""
    chance, goal = chance or chance_of(runs), goal_of(runs) if goal is None else goal
    solved, failed = solvers(runs, chance, goal), failures(runs, chance, goal)
    if not (solved and failed):
        return False
    gap = max(map(end_of, solved)) - min(map(end_of, failed))
    return gap > 5 * float(np.mean([noise_of(run) for run in solved + failed]))


def best_epoch(run: Run, steps: int) -> float:
    """The highest mean return over any of the stretches of this many steps. What is left over joins the last."""
    epochs = np.minimum((run.curve.steps - 1) // steps, max(0, run.curve.steps[-1] // steps - 1))
    return max(float(run.curve.returns[epochs == epoch].mean()) for epoch in np.unique(epochs))
