"""A sweep of the newer cores, and of a user's own."""

import json
import sys
from pathlib import Path

import pytest
import torch
from made_up_runs import make_run
from test_sweep_plan import dry_run, planned, pretend
from tiny_runs import SUPPORT

from rightnet.tools.report import command as report
from rightnet.tools.sweep.jobs import find_job
from rightnet.tools.sweep.ray import stage_code

LSTM = 42_115  # its parameters on CartPole


@pytest.fixture
def mine(monkeypatch):
    """A user's file of cores, in the working folder."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text((SUPPORT / "own_cores.py").read_text())
    yield Path("mine.py")
    sys.modules.pop("mine", None)


@pytest.mark.parametrize("name", ["mine:Sequences", "mine:Unusual", "mingru", "lru", "deltanet", "mamba3"])
def test_a_core_gets_the_lstms_size_at_a_width_that_it_takes(name, mine):
    (variant,) = planned(f"--gym-id CartPole-v1 --archs {name}")
    core = variant.script.Core(variant.args)
    core(torch.zeros(1, 2, variant.args.hidden_dim), core.initial_state(1), torch.zeros(1, 2, dtype=torch.bool))
    assert variant.parameters == pytest.approx(LSTM, rel=0.05)
    assert ":" not in variant.stem  # which no folder on Windows may hold


def test_a_width_at_which_the_output_has_another_is_passed_over(mine):
    (variant,) = planned("--gym-id CartPole-v1 --archs mine:Pairs --params 2715")  # which is nearest to a width of 31
    assert variant.args.hidden_dim in (30, 32)


def test_a_wrong_core_stops_the_sweep_before_any_run(mine, capsys):
    with pytest.raises(SystemExit, match="mine:Drops on CartPole-v1: the core Drops is random"):
        dry_run("--gym-id CartPole-v1 --archs gru mine:Drops", capsys)


def test_an_edit_of_the_core_gets_new_runs_but_a_comment_does_not(mine, capsys):
    command = "--gym-id CartPole-v1 --archs mine:Steps --seeds 1 --no-match-params"
    pretend(find_job(planned(command)[0], 1, Path("out")))
    mine.write_text(f"# A comment\n{mine.read_text()}")
    assert dry_run(command, capsys) == []
    mine.write_text(mine.read_text().replace("gain=1.0", "gain=2.0"))
    assert len(dry_run(command, capsys)) == 1


def test_rays_nodes_get_the_users_module_and_our_cores(mine):
    stage_code(Path("staged"), planned("--gym-id CartPole-v1 --archs mine:Steps --no-match-params"), [])
    assert Path("staged/mine.py").read_text() == mine.read_text()
    assert Path("staged/rightnet/cores/lru.py").is_file()


def test_the_report_counts_a_users_core_as_a_memory_and_imports_nothing():
    for seed in (1, 2, 3):
        make_run(Path(f"out/plain-{seed}"), "ppo-1", seed=seed, final=20 + seed)
        path = make_run(Path(f"out/own-{seed}"), "ppo-1", seed=seed, final=400 + seed) / "config.json"
        config = json.loads(path.read_text())
        path.write_text(json.dumps(config | {"script": "ppo_core", "args": config["args"] | {"core": "absent:Core"}}))
    report.main(["out"])
    text = Path("out/report/results.md").read_text("utf-8")
    assert "absent:Core" in text.replace("\\", "")
    assert "needs memory" in text
