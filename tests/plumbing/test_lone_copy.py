"""What a script does without rightnet. test_suites.py and test_further_scripts.py show that each trains."""

import os
import shutil
import sys

import pytest
from further_runs import prepared, tiny
from tiny_runs import ALONE, ROOT, TINY, contents, logged, lone_copy, read, resume, spawn, train

from rightnet import cql, ppo_mamba

NEEDS_RIGHTNET = "needs rightnet, which a lone copy of a script lacks: install it, or run from a checkout"


@pytest.mark.parametrize(
    "line",
    [
        "--compile",
        "--track",
        "--capture-video",
        "--env-workers 2",
        "--init-from x",
        "--eval-interval 8",
        "--scan numba",
    ],
)
def test_it_refuses_what_it_cannot_do_and_makes_no_folder(monkeypatch, line):
    lone_copy(monkeypatch, ppo_mamba)
    with pytest.raises(SystemExit) as refusal:
        train(*line.split(), script=ppo_mamba)
    assert str(refusal.value) == f"error: {line.split()[0]} {NEEDS_RIGHTNET}"
    assert not os.listdir()


def test_a_real_copy_says_only_that():
    shutil.copy(ROOT / "ppo.py", ".")
    process = spawn(*TINY, "--eval-interval=8", program=[sys.executable, "-c", ALONE, "ppo.py", "CartPole-v1"])
    assert process.communicate() == ("", f"error: --eval-interval {NEEDS_RIGHTNET}\n") and process.returncode == 1


def test_it_takes_the_plain_scan(monkeypatch):
    lone_copy(monkeypatch, ppo_mamba)
    train("--scan=torch", script=ppo_mamba)
    assert read("summary")["status"] == "finished"


def test_cql_scores_itself(monkeypatch):
    prepared(cql)
    lone_copy(monkeypatch, cql)
    cql.main([*tiny(cql), "--run-dir=run", "--eval-interval=16"])
    assert len(logged("charts/episodic_return")) == 2


def test_it_resumes_a_run_that_began_from_another(monkeypatch):
    train(folder="first")
    train("--init-from=first")
    lone_copy(monkeypatch)
    resume("--total-timesteps=24")
    assert read("summary")["global_step"] == 24


def test_it_leaves_a_run_of_an_older_format_as_it_is(monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/format-1/lstm", "run")
    before = contents()
    lone_copy(monkeypatch)
    with pytest.raises(SystemExit, match=f"reading a checkpoint of format 1 {NEEDS_RIGHTNET}"):
        resume()
    assert contents() == before
