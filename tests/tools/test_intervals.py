"""The report's statistics, against values worked out by hand and slow transcriptions."""

import itertools

import numpy as np
import pytest
from scipy.stats import binomtest

from rightnet.tools.report import intervals


def arrays(*lists):
    return [np.array(values, float) for values in lists]


def test_the_interval_of_three_seeds_is_students():
    """The variance is 7, and t is 4.3027."""
    margin = 4.3027 * (7 / 3) ** 0.5
    assert intervals.mean(np.array([1.0, 2, 6])) == pytest.approx((3, 3 - margin, 3 + margin), abs=1e-3)


def test_seeds_that_all_solved_a_task_with_two_humps_may_have_been_lucky():
    """Five successes in a row have a chance of 2.5% if each has one of 0.025^(1/5) = 0.478."""
    assert intervals.mean(np.full(5, 500.0), humps=(100, 500)) == pytest.approx((500, 291.3, 500), abs=0.1)


def test_equal_seeds_give_no_interval_to_show():
    assert intervals.mean(np.full(3, 0.1)).wide_bounds is None


def test_a_rate_of_success_stays_between_0_and_1():
    assert intervals.mean_rate(np.array([0.9, 1, 1]), is_split=False).high == 1


def test_the_interval_of_many_seeds_is_the_normal_one():
    values = np.tile([-1.0, 1.0], 200)  # the standard error is 1/20
    assert intervals.mean(values) == pytest.approx((0, -1.96 / 20, 1.96 / 20), abs=0.007)


def test_two_seeds_have_no_interval():
    assert intervals.mean(np.array([4.0, 6])) == (5, None, None)
    assert intervals.interquartile_mean(arrays([0, 1, 2], [1, 2])).low is None
    assert intervals.probability_of_improvement(arrays([0, 1, 2]), arrays([1, 2])).low is None


def test_a_band_is_the_interval_at_each_point():
    curves, humps = np.array([[1.0, 10], [2, 30], [6, 20]]), np.array([[0, 10], [90, 30]])
    points = [intervals.mean(curves[:, n], humps[:, n]).bounds for n in range(2)]
    np.testing.assert_allclose(np.transpose(intervals.mean_band(curves, humps)), points)


def test_welch():
    """The variances of the means are 1/3 and 4/3, so ν = 50/17, for which t is about 3.24."""
    gap, low, high = intervals.welch(*arrays([9, 10, 11], [2, 4, 6]))
    assert gap == 6
    assert (low, high) == pytest.approx((6 - 3.24 * (5 / 3) ** 0.5, 6 + 3.24 * (5 / 3) ** 0.5), abs=0.03)
    assert intervals.welch(*arrays([3, 3, 3], [1, 1, 1])) == (2, 2, 2)


@pytest.mark.parametrize(
    ("degrees", "coverage", "t"), [(1, 0.99, 63.657), (4, 0.99, 4.604), (5, 0.9, 2.015), (30, 0.999, 3.646)]
)
def test_student_t_matches_the_tables_at_other_coverages(degrees, coverage, t):
    assert intervals.student_t(degrees, coverage) == pytest.approx(t, abs=5e-4)


def test_the_permutation_test():
    """Of the 20 ways to split six values in two, 2 set them as far apart as this."""
    assert intervals.chance_of_such_a_spread(arrays([1, 2, 3], [7, 8, 9])) == pytest.approx(0.1, abs=0.015)
    assert intervals.chance_of_such_a_spread(arrays([1, 2, 3], [3, 2, 1])) == 1


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert intervals.interquartile_mean(arrays([0, 1, 2, 100], [-50, 3, 4, 5])).value == pytest.approx(2.5)


def test_a_task_with_more_seeds_weighs_no_more():
    assert intervals.interquartile_mean(arrays([0] * 10, [1, 1])).value == pytest.approx(0.5)


def test_resampling_stays_within_each_task():
    """Were the runs pooled, some resamples would hold more of one task."""
    assert intervals.interquartile_mean(arrays([0, 0, 0], [1, 1, 1])) == pytest.approx((0.5, 0.5, 0.5))


def test_the_interquartile_interval_against_every_resample():
    tasks = np.random.default_rng(1).random((2, 4))
    draws = [list(itertools.product(task, repeat=4)) for task in tasks]
    means = [np.mean(sorted(first + second)[2:6]) for first, second in itertools.product(*draws)]
    value, _, high = intervals.interquartile_mean(list(tasks))
    assert high - value == pytest.approx(3.182 * (4 / 3) ** 0.5 * np.std(means), rel=0.05)


def test_the_probability_of_improvement():
    """On the first task 2 ties with 2 and the other three pairs win: 3.5 of 4. On the second none does."""
    chance = intervals.probability_of_improvement(arrays([2, 3], [0, 0]), arrays([1, 2], [1, 1, 1]))
    assert chance.value == 3.5 / 8


def test_six_wins_of_six_leave_a_doubt():
    chance = intervals.probability_of_improvement(arrays([4, 5, 6], [4, 5, 6]), arrays([1, 2, 3], [1, 2, 3]))
    assert chance == pytest.approx((1, 0.025 ** (1 / 6), 1))


@pytest.mark.parametrize(("hits", "trials"), [(0, 10), (2, 8), (3, 3)])
def test_the_interval_of_a_share_is_scipys(hits, trials):
    assert intervals.share_interval(hits / trials, trials) == pytest.approx(binomtest(hits, trials).proportion_ci())


@pytest.mark.parametrize(("degrees", "t"), [(1, 12.7062), (2, 4.3027), (9, 2.2622), (99, 1.9842), (10**6, 1.9600)])
def test_student_t_matches_the_tables(degrees, t):
    assert intervals.student_t(degrees) == pytest.approx(t, abs=2e-4)
