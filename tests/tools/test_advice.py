"""A recommendation says what the runs show, and no more."""

from pathlib import Path

import numpy as np
import pytest
from made_up_runs import SCRIPTS, make_run, make_runs

from rightnet.stored.runs import read_run, read_runs
from rightnet.tools.report.advice import Judge, advise
from rightnet.tools.report.groups import compare


def advice():
    (comparison,) = compare(read_runs(Path("runs"))[0], False, [])
    return advise(comparison)


def shorts():
    return [answer.short for answer in advice()]


def test_memory_is_needed_and_the_cheapest_equal_is_named():
    make_runs("ppo-1", [45, 50, 48], seconds=10)
    make_runs("gru", [470, 495, 488], seconds=60)
    make_runs("mamba", [480, 500, 496], seconds=120)
    assert shorts() == ["yes", "mamba, level with 1 more", "gru"]
    assert "no clear difference from gru. Clearly behind: ppo-1." in advice().best.long
    assert "1.00 minutes a run against 2.00" in advice().cheapest.long


def test_a_clear_winner():
    make_runs("ppo-1", [45, 50, 48], seconds=10)
    make_runs("ppo-4", [100, 110, 105], seconds=10)
    make_runs("trxl", [480, 500, 496])
    assert shorts() == ["yes", "trxl", "trxl"]
    assert "Stacked frames are not enough" in advice().memory.long


def test_stacked_frames_count_as_memory():
    make_runs("ppo-1", [45, 50, 48], seconds=10)
    make_runs("ppo-4", [490, 500, 500], seconds=11)
    make_runs("lstm", [480, 500, 496])
    assert shorts()[::2] == ["yes", "ppo-4"]
    assert "No memory core is clearly better than stacked frames" in advice().memory.long


def test_a_task_that_all_solve_needs_no_memory():
    make_runs("ppo-1", [499, 499, 499], seconds=10)
    make_runs("lstm", [500, 500, 500])  # certainly higher, but by a negligible amount
    assert shorts() == ["no", "no clear difference", "ppo-1"]


def test_noise_is_neither_a_difference_nor_its_absence():
    make_runs("ppo-1", [100, 300, 200], seconds=10)
    make_runs("lstm", [150, 400, 260])
    assert shorts() == ["no clear difference", "no clear difference", "too few seeds"]
    assert "is not ruled out" in advice().memory.long
    assert "the best is ppo-1" in advice().cheapest.long


def test_where_nothing_learned_nothing_is_said():
    for architecture in ("ppo-1", "lstm"):
        make_runs(architecture, [0, 0, 0])
    assert shorts() == ["cannot say", "no clear difference", "cannot say"]


def test_too_few_seeds():
    make_runs("ppo-1", [10, 11])
    make_runs("lstm", [500, 499])
    assert shorts() == ["too few seeds"] * 3


def test_a_lucky_single_seed_does_not_win():
    make_runs("ppo-1", [10, 11, 12])
    make_runs("gru", [100, 101, 102])
    make_runs("lstm", [500])
    assert advice().best.short == "gru"


def test_without_a_memoryless_run_the_need_is_open():
    make_runs("gru", [100, 101, 102])
    make_runs("lstm", [500, 499, 498])
    assert shorts() == ["cannot say", "lstm", "lstm"]


def test_noisy_cores_show_the_need_together():
    """No core alone is clearly above ppo-1, but all 18 of their runs are. Cheap as it is, ppo-1 is then no answer."""
    make_runs("ppo-1", [45, 50, 48], seconds=1)
    for architecture in list(SCRIPTS)[2:]:
        make_runs(architecture, [330, 450, 500])
    assert shorts()[0] == "yes"
    assert shorts()[2] != "ppo-1"


def test_times_on_other_hardware_are_not_compared():
    make_runs("lstm", [480, 500, 496], seconds=60)
    make_runs("gru", [470, 495, 488], seconds=1, config={"hardware": {"cpu": "x", "gpu": "H100"}})
    assert advice().cheapest.short == "lstm"
    assert "not considered: gru" in advice().cheapest.long


def test_an_unreliable_row_is_not_preferred_to_a_better_one():
    make_runs("lstm", [500, 500, 500], seconds=60)
    make_runs("ppo-4", [400, 401, 402], seconds=30)
    make_runs("gru", [100, 150, 500], seconds=20)
    assert advice().cheapest.short == "lstm"


def test_a_wide_spread_is_not_taken_for_no_learning():
    make_runs("ppo-1", [45, 50, 48], start=22)
    make_runs("lstm", [500, 480, 200], start=22)
    assert shorts()[0] == "no clear difference"


@pytest.mark.parametrize(
    ("other", "answer"), [({"frame_stack": 8}, "yes"), ({"config": {"script": "own"}}, "cannot say")]
)
def test_memory_is_not_denied_beside_a_better_row_of_another_kind(other, answer):
    make_runs("ppo-1", [48, 49, 50])
    make_runs("lstm", [47, 48, 49])
    make_runs("ppo-4", [498, 499, 500], **other)
    assert shorts()[0] == answer


@pytest.mark.parametrize("all_or_nothing", [False, True])
@pytest.mark.parametrize("ppo_1_fails", [False, True])
def test_among_equals_a_difference_is_rarely_called(all_or_nothing, ppo_1_fails):
    """Testing pairs would call one in about 40% of these."""
    runs = [read_run(make_run(f"{name}{seed}", name, seed=seed)) for name in SCRIPTS for seed in range(3)]
    generator, calls = np.random.default_rng(0), []
    for _ in range(200):
        finals = (
            generator.normal(generator.choice([45, 500], 24), 3) if all_or_nothing else generator.normal(400, 40, 24)
        )
        finals[:3] -= 1000 * ppo_1_fails
        judge = Judge(compare([run._replace(final_return=x) for run, x in zip(runs, finals)], False, [])[0])
        calls.append(len(judge.level) != 8 - ppo_1_fails)
    assert np.mean(calls) <= 0.08
