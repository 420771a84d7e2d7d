"""How often the judgements of curves err. `pytest -s` prints the rates that docs/reports.md gives."""

from types import SimpleNamespace

import numpy as np
import pytest
from made_up_runs import make_run
from scipy.signal import lfilter

from rightnet.stored.runs import Curve, read_run
from rightnet.tools.report.curves import Chance, beats_chance, is_rising, is_split, steps_to_solve, was_lost

TRIALS, SEEDS = 200, 3
TIME = np.linspace(0.01, 1, 100)
SOLVED = np.minimum(TIME / 0.4, 1)
# Each seed's true curve, from chance at 0 to solved at 1, and the noise on each point.
SHAPES = {
    "flat": ([0 * TIME] * SEEDS, 0.05),
    "saturated": ([SOLVED] * SEEDS, 0.05),
    "noisy": ([SOLVED] * SEEDS, 0.2),
    "levelled late": ([np.minimum(TIME / 0.75, 1)] * SEEDS, 0.05),
    "rising": ([TIME] * SEEDS, 0.05),
    "slowly rising": ([0.6 * np.minimum(TIME / 0.2, 1) + 0.4 * TIME] * SEEDS, 0.05),
    "bimodal": ([SOLVED, SOLVED, 0 * TIME], 0.05),
    "lost": ([SOLVED - 0.65 * (TIME > 0.7), SOLVED, SOLVED], 0.05),
}
JUDGEMENTS = {
    "rising": (is_rising, {"rising", "slowly rising"}),
    "at chance": (lambda runs: not beats_chance(runs), {"flat"}),
    "split": (is_split, {"bimodal"}),
    "lost": (lambda runs: any(map(was_lost, runs)), {"lost"}),
}


def draw_runs(template, shape, generator, knows_random_play):
    """Each point's noise keeps half of the last one's, as a policy's luck lasts."""
    curves, noise = SHAPES[shape]
    noises = lfilter([0.75**0.5], [1, -0.5], generator.normal(0, noise, (SEEDS, 110)))[:, 10:]
    chance = {"random_return": generator.normal(0, 0.02), "random_error": 0.02} if knows_random_play else {}
    return [
        template._replace(curve=Curve(1000 * TIME, TIME, returns), final_return=returns[-3:].mean(), **chance)
        for returns in curves + noises
    ]


@pytest.mark.parametrize("shape", SHAPES)
def test_alarms_are_mostly_true_and_rarely_missed(shape):
    template, generator = read_run(make_run("run")), np.random.default_rng(0)
    trials = [draw_runs(template, shape, generator, knows_random_play=n % 2) for n in range(TRIALS)]
    rates = {name: np.mean([judge(runs) for runs in trials]) for name, (judge, _) in JUDGEMENTS.items()}
    print(f"\n{shape}:", ", ".join(f"{name} {rate:.1%}" for name, rate in rates.items()))
    for name, rate in rates.items():
        assert rate >= 0.8 if shape in JUDGEMENTS[name][1] else rate <= 0.06, name


@pytest.mark.parametrize("returns", [[0.1], [0.1, 0.1], [0.1] * 50])
def test_a_constant_curve_however_short_shows_nothing(returns):
    steps = np.arange(1.0, len(returns) + 1)
    runs = [read_run(make_run("run", final=0.1))._replace(curve=Curve(steps, steps, np.array(returns)))] * 3
    assert not (is_rising(runs) or beats_chance(runs) or is_split(runs) or was_lost(runs[0]))


def test_random_play_overrules_the_first_return():
    """The first episodes to end are the short ones, so a curve can climb without any learning."""
    run = read_run(make_run("run", final=20, start=10))
    assert beats_chance([run])
    assert not beats_chance([run._replace(random_return=21, random_error=1)])


@pytest.mark.parametrize(("returns", "steps"), [([0.9, 0, 0.8, 0.1, 0.8, 1], 500), ([1, 0, 0, 0, 0, 0.8], 600)])
def test_a_lucky_point_is_no_solution(returns, steps):
    run = SimpleNamespace(curve=Curve(np.arange(100, 700, 100), np.arange(6), np.array(returns)))
    assert steps_to_solve(run, Chance(0, 0, is_measured=True), goal=1) == steps
