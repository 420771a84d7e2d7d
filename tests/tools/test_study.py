"""The runs in results/ are those that scripts/study.sh asks for."""

import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from platforms import needs, needs_bash
from shell_sweeps import sweep_words
from tiny_runs import ROOT, read

from rightnet.stored.runs import read_runs
from rightnet.tools.report import export
from rightnet.tools.report.groups import group_by
from rightnet.tools.sweep import command as sweep

STUDY, RESULTS = ROOT / "scripts/study.sh", ROOT / "results"


@pytest.fixture(scope="module")
def runs():
    found, left_out = read_runs(RESULTS, part=None)
    assert left_out == []
    return found


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    assert export.main([str(RESULTS), str(folder / "main"), "--unpack"]) == 0
    assert export.main([str(RESULTS), str(folder / "further"), "--unpack", "--part", "further"]) == 0
    return folder


def test_every_stored_run_is_readable_exact_and_in_its_tasks_file(runs):
    counts = Counter(run.part.as_posix() for run in runs)
    assert counts == {".": 1227, "rate-tuning": 664, "further": 60, "costs": 36, "pong": 1}
    assert max(run.summary.max_logprob_drift for run in runs) < 1e-3
    assert len(list(RESULTS.glob("*.runs.jsonl"))) == len({run.task for run in runs})


@pytest.mark.parametrize(
    "part",
    [
        *("cartpole", "memory", "doorkey", "mujoco"),
        pytest.param("lunarlander", marks=needs("Box2D")),
        pytest.param("popgym", marks=needs("popgym")),
    ],
)
def test_a_finished_part_of_the_study_has_no_runs_left(part, unpacked, capsys):
    assert sweep.main(sweep_words(STUDY, part, "--out", unpacked / "main", "--dry-run")) == 0
    assert capsys.readouterr().out == ""


def test_a_further_seed_would_be_run(unpacked, capsys):
    flags = ["--out", unpacked / "main", "--dry-run", "--archs", "gru", "--seeds", "1", "99"]
    assert sweep.main(sweep_words(STUDY, "memory", *flags)) == 0
    assert re.findall(r"--seed (\d+)", capsys.readouterr().out) == ["99"]


@needs("Box2D")
@needs("popgym")
def test_the_further_seeds_have_all_run(unpacked, capsys):
    words = sweep_words(STUDY, "further", "--out", unpacked / "further", "--dry-run")
    ends = [index + 1 for index, word in enumerate(words) if word == "--dry-run"]
    assert len(ends) == 10
    for start, end in zip([0, *ends], ends):
        assert sweep.main(words[start:end]) == 0
    assert capsys.readouterr().out == ""


def test_the_further_seeds_have_the_settings_of_the_study(runs):
    studied = [(run.architecture, run.settings) for run in runs if run.part == Path() and run.seed == 1]
    assert all((run.architecture, run.settings) in studied for run in runs if run.part == Path("further"))


def maze_runs(runs, length):
    own = [run for run in runs if run.part == Path() and run.task == f"TMaze-v0 (length {length})"]
    return group_by(sorted(own, key=lambda run: run.seed), lambda run: run.architecture)


def tuned_rate(length, architecture):
    stem = f"TMaze-v0-length-{length}/{architecture}-"
    (scores,) = (entry["tuning_scores"] for key, entry in read("sweep", RESULTS).items() if key.startswith(stem))
    return float(max(scores, key=lambda rate: tuple(scores[rate].values())))


def seeds_and_rates(runs):
    return [(run.seed, run.settings["learning_rate"]) for run in runs]


@pytest.mark.parametrize("length", [16, 32, 64, 128, 256])
def test_a_maze_up_to_256_has_ten_seeds_of_twelve_architectures_at_their_tuned_rates(length, runs):
    architectures = maze_runs(runs, length)
    assert len(architectures) == 12
    for name, own in architectures.items():
        assert seeds_and_rates(own) == [(seed + 1, tuned_rate(length, name)) for seed in range(10)]


@pytest.mark.parametrize(("length", "count"), [(512, 5), (1024, 5), (2048, 3)])
def test_a_longer_maze_has_equal_seeds_of_each_core_that_solved_most_seeds_of_the_last(length, count, runs):
    solved = {name: [run.final_return >= 0.875 for run in own] for name, own in maze_runs(runs, length // 2).items()}
    cores = maze_runs(runs, length)
    assert cores.keys() == {name for name, seeds in solved.items() if sum(seeds) >= 0.6 * len(seeds)}
    for name, own in cores.items():
        assert seeds_and_rates(own) == [(seed + 1, tuned_rate(512, name)) for seed in range(count)]


@needs_bash
def test_an_unknown_part_is_refused():
    done = subprocess.run(["bash", STUDY, "memry"], capture_output=True, text=True)
    assert done.returncode == 1 and "name a part of the study" in done.stderr
