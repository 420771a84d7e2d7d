"""How often the report's 95% intervals hold the truth. docs/reports.md gives the rates, which `pytest -s` prints."""

import numpy as np
import pytest
from scipy.stats import trim_mean

from rightnet.tools.report import intervals

TRIES = 1000
LEAST = 0.93  # three standard errors under 0.95


def normal(rng, size):
    return rng.normal(0.6, 0.1, size)


def two_humps(chance):
    return lambda rng, size: 0.1 + 0.8 * (rng.random(size) < chance) + rng.normal(0, 0.02, size)


WORLDS = {"normal": (normal, 0.6), "half solve": (two_humps(0.5), 0.5), "four fifths solve": (two_humps(0.8), 0.74)}


def coverage(name, truth, estimates):
    share = np.mean([estimate.low <= truth <= estimate.high for estimate in estimates])
    print(f"\n{name}: {share:.1%}")
    return share


def first_rows_mean(rows):
    humps = (rows.min(), rows.max()) if intervals.has_two_humps([*rows], chance=0.1) else None
    return intervals.mean(rows[0], humps)


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("world", WORLDS)
def test_a_mean_among_eight_rows(world, seeds):
    draw, truth = WORLDS[world]
    tries = draw(np.random.default_rng(0), (TRIES, 8, seeds))
    assert coverage(f"mean, {world}, {seeds} seeds", truth, map(first_rows_mean, tries)) >= LEAST


def test_a_lone_row_cannot_know_of_a_hump_that_none_of_its_seeds_has_met():
    """All five solve it in 0.8⁵ = 33% of the tries. The docs name this limit."""
    tries = two_humps(0.8)(np.random.default_rng(0), (TRIES, 1, 5))
    assert coverage("a lone row", 0.74, map(first_rows_mean, tries)) == pytest.approx(0.67, abs=0.04)


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("world", WORLDS)
def test_the_interquartile_mean_of_four_tasks(world, seeds):
    draw, rng = WORLDS[world][0], np.random.default_rng(0)
    truth = trim_mean(draw(rng, 10**6), 0.25)
    tries = draw(rng, (TRIES // 2, 4, seeds))
    estimates = [intervals.interquartile_mean([*tasks], intervals.has_two_humps([*tasks], 0.1)) for tasks in tries]
    assert coverage(f"interquartile mean, {world}, {seeds} seeds", truth, estimates) >= LEAST


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("world", WORLDS)
def test_the_probability_of_improvement_on_four_tasks(world, seeds):
    draw, rng = WORLDS[world][0], np.random.default_rng(0)
    truth = np.mean(draw(rng, 10**6) + 0.2 > draw(rng, 10**6))
    tries = draw(rng, (TRIES, 2, 4, seeds))
    estimates = [intervals.probability_of_improvement([*first + 0.2], [*second]) for first, second in tries]
    assert coverage(f"improvement, {world}, {seeds} seeds", truth, estimates) >= LEAST
