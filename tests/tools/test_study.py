"""The stored runs are those that the study's scripts ask for."""

import json
import re
import subprocess

import pytest
from platforms import needs, needs_bash
from shell_sweeps import run_shell, sweep_words
from tiny_runs import ROOT, read

from rightnet.stored.runs import TUNING_FOLDER, read_runs
from rightnet.tools.sweep import command as sweep

STUDY, RESULTS = ROOT / "scripts/study.sh", ROOT / "results"
FURTHER, COSTS = ROOT / "results-further", ROOT / "results-costs"
OLD_STUDY, OLD_RESULTS = ROOT / "scripts/study_0.1.sh", ROOT / "tests/fixtures/sweep-0.1"


@needs("Box2D")
def test_the_runs_that_version_0_1_stored_still_count_as_made(capsys):
    for script, part in ((OLD_STUDY, "lunarlander"), (STUDY, "mlp"), (STUDY, "pong")):
        assert sweep.main(sweep_words(script, part, "--out", OLD_RESULTS, "--seeds", "1", "--dry-run")) == 0
        assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "part",
    [
        *("cartpole", "memory", "doorkey", "mujoco"),
        pytest.param("lunarlander", marks=needs("Box2D")),
        pytest.param("popgym", marks=needs("popgym")),
    ],
)
def test_a_finished_part_of_the_new_study_has_no_runs_left(part, capsys):
    assert sweep.main(sweep_words(STUDY, part, "--out", RESULTS, "--dry-run")) == 0
    assert capsys.readouterr().out == ""


@needs("Box2D")
@needs("popgym")
@pytest.mark.parametrize("flags", [["--out", RESULTS, "--seeds", "1"], ["--out", FURTHER]], ids=["study", "further"])
def test_the_further_seeds_have_the_settings_of_the_study_and_have_all_run(flags, capsys):
    words = sweep_words(ROOT / "scripts/study_further.sh", *flags, "--dry-run")
    ends = [index + 1 for index, word in enumerate(words) if word == "--dry-run"]
    assert len(ends) == 11
    for start, end in zip([0, *ends], ends):
        assert sweep.main(words[start:end]) == 0
    assert capsys.readouterr().out == ""


def test_every_maze_up_to_256_has_ten_seeds_of_twelve_architectures_at_their_tuned_rates():
    records = json.loads((ROOT / "results/sweep.json").read_text())
    mazes = {stem: record for stem, record in records.items() if re.match(r"TMaze-v0-length-(16|32|64|128|256)/", stem)}
    assert len(mazes) == 5 * 12
    for stem, record in mazes.items():
        best = max(record["tuning_scores"], key=lambda rate: tuple(record["tuning_scores"][rate].values()))
        for seed in range(1, 11):
            args = json.loads((ROOT / f"results/{stem}-seed-{seed}/config.json").read_text())["args"]
            assert (args["seed"], args["learning_rate"]) == (seed, float(best))


def maze_runs(length):
    runs = {}
    for run in sorted((RESULTS / f"TMaze-v0-length-{length}").iterdir()):
        runs.setdefault(run.name.partition("-")[0], []).append(read("config", run)["args"] | read("summary", run))
    return runs


@pytest.mark.parametrize(("length", "count"), [(512, 5), (1024, 5), (2048, 3)])
def test_a_longer_maze_has_equal_seeds_of_each_core_that_solved_most_seeds_of_the_last(length, count):
    solved = {name: [run["final_return"] >= 0.875 for run in runs] for name, runs in maze_runs(length // 2).items()}
    cores = maze_runs(length)
    assert cores.keys() == {name for name, seeds in solved.items() if sum(seeds) >= 0.6 * len(seeds)}
    records = read("sweep", RESULTS)
    for name, runs in cores.items():
        (scores,) = (record["tuning_scores"] for stem, record in records.items() if f"length-512/{name}-" in stem)
        best = float(max(scores, key=lambda rate: tuple(scores[rate].values())))
        assert [(run["seed"], run["learning_rate"]) for run in runs] == [(seed + 1, best) for seed in range(count)]


def test_a_further_seed_would_be_run():
    flags = ["--out", RESULTS, "--dry-run", "--archs", "gru", "--seeds", "1", "99"]
    commands = run_shell(STUDY, "memory", *flags)
    assert re.findall(r"--seed (\d+)", commands) == ["99"]


@pytest.mark.parametrize(
    ("folder", "not_reported"), [(RESULTS, [TUNING_FOLDER]), (FURTHER, []), (COSTS, []), (OLD_RESULTS, [])]
)
def test_every_stored_run_is_readable_and_exact(folder, not_reported):
    runs, left_out = read_runs(folder)
    assert [folder.name for folder, _ in left_out] == not_reported
    assert max(run.summary.max_logprob_drift for run in runs) < 1e-3


@needs_bash
@pytest.mark.parametrize("script", [STUDY, OLD_STUDY])
def test_an_unknown_part_is_refused(script):
    done = subprocess.run(["bash", script, "memry"], capture_output=True, text=True)
    assert done.returncode == 1 and "name a part of the study" in done.stderr
