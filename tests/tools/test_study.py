"""results/ holds all that scripts/study.sh asks for."""

import os
import re
import subprocess
import sys

from tiny_runs import ROOT

from scripts.report_runs import TUNING_FOLDER, read_runs

STUDY, RESULTS = ROOT / "scripts/study.sh", ROOT / "results"


def study(*words):
    variables = os.environ | {"PYTHON": sys.executable}
    return subprocess.run(["bash", STUDY, *words], env=variables, capture_output=True, text=True)


def test_no_part_has_runs_left_to_make():
    parts = re.findall(r"^  (\w+)\)", STUDY.read_text(), re.MULTILINE)
    assert "memory" in parts
    for part in parts:
        done = study(part, "--out", RESULTS, "--dry-run")
        assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_a_further_seed_would_be_run():
    done = study("memory", "--out", RESULTS, "--dry-run", "--archs", "gru", "--seeds", "1", "99")
    assert re.findall(r"--seed (\d+)", done.stdout) == ["99"]


def test_every_stored_run_is_readable_and_exact():
    runs, left_out = read_runs(RESULTS)
    assert [folder.name for folder, _ in left_out] == [TUNING_FOLDER]
    assert max(run.summary.max_logprob_drift for run in runs) < 1e-3


def test_an_unknown_part_is_refused():
    done = study("memry")
    assert done.returncode == 1 and "name a part of the study" in done.stderr
