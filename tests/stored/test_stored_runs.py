"""Run folders that a release wrote must resume and evaluate in every later one. Never regenerate these fixtures."""

import json
import shutil

import pytest
from tiny_runs import ROOT, checkpoint, plotted, read, rows

from rightnet.stored.catalogue import load_script
from rightnet.tools.play import collect, evaluate

FIXTURES = sorted(path.parent for path in (ROOT / "tests" / "fixtures").glob("format-*/*/checkpoint.pt"))
each_fixture = pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: f"{path.parent.name}/{path.name}")


def test_the_current_format_has_a_fixture_for_every_script():
    for script in ROOT.glob("*.py"):
        folder = f"format-{load_script(script.stem).FORMAT_VERSION}"
        assert script.stem in {read("config", path)["script"] for path in FIXTURES if path.parent.name == folder}


@each_fixture
def test_it_plays_as_it_did_when_it_was_stored(fixture, capsys):
    evaluate.main([str(fixture), "--episodes", "4", "--greedy", "--json"])
    expected = read("greedy-returns", fixture.parent)[fixture.name]
    assert json.loads(capsys.readouterr().out)["returns"] == pytest.approx(expected, rel=1e-4)


@each_fixture
def test_it_resumes_with_its_history_and_its_optimiser(fixture):
    shutil.copytree(fixture, "run")
    config, before = read("config"), rows()
    assert read("summary")["status"] == "interrupted"
    if config["script"] == "cql":
        collect.main(["--gym-id", "Pendulum-v1", "--dataset-id", "random-v0", "--steps", "20"])
    load_script(config["script"]).main(["--resume", "run", "--device", "cpu"])
    assert (read("summary")["status"], read("summary")["global_step"]) == (
        "finished",
        config["args"]["total_timesteps"],
    )
    assert rows()[: len(before)] == before
    steps = list(range(before[0]["global_step"], config["args"]["total_timesteps"] + 1, before[0]["global_step"]))
    assert [row["global_step"] for row in rows()] == [step for step, _ in plotted("charts/SPS")] == steps
    optimizer = "critic_optimizer" if config["script"] in ("sac", "cql") else "optimizer"
    stored, resumed = (checkpoint(folder)[optimizer]["state"][0]["step"] for folder in (fixture, "run"))
    assert resumed > stored > 0
