"""Runs of other code are told apart, also where the edit is in a module that the core imports."""

import sys
from pathlib import Path

import pytest
from made_up_runs import make_runs, markdown, results, write_report
from test_sweep_plan import dry_run, planned, pretend
from tiny_runs import read, train

from rightnet import ppo_core
from rightnet.assistant.machine.details import processor_in
from rightnet.scripts.policy import load_policy
from rightnet.tools.play import evaluate
from rightnet.tools.sweep.jobs import find_job

CORE = """
import parts
from own_cores import Steps

class Core(Steps):
    def __init__(self, width):
        super().__init__(width, parts.GAIN)
"""
OWN = ("--core", "layered:Core")


@pytest.fixture
def set_gain(monkeypatch):
    """Edits the module that the core imports, as between two commands."""

    def forget():
        for name in ("layered", "parts"):
            sys.modules.pop(name, None)

    def write(text):
        Path("parts.py").write_text(f"GAIN = {text}\n")
        forget()

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("layered.py").write_text(CORE)
    write("1.0")
    yield write
    forget()


def test_a_run_keeps_the_code_and_playing_it_names_the_module_that_changed(set_gain, capsys):
    train(*OWN, script=ppo_core)
    copies = Path("run/code", read("config")["core_digest"])
    assert (copies / "layered.py").read_text() == CORE and (copies / "parts.py").read_text() == "GAIN = 1.0\n"
    set_gain("1.0  # a comment")
    load_policy("run", core="layered:Core")
    assert "has changed" not in capsys.readouterr().err
    set_gain("-25.0")
    load_policy("run", core="layered:Core")
    assert "warning: parts.py has changed" in capsys.readouterr().err


def test_evaluating_on_an_edited_task_names_the_file(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    task = Path("own_pole.py")
    task.write_text(
        "import gymnasium\ngymnasium.register('OwnPole-v0', 'gymnasium.envs.classic_control:CartPoleEnv')\n"
    )
    words = ["--gym-id", "own_pole:OwnPole-v0"]
    train(*words, "--max-episode-steps", 5)
    evaluate.main(["run", *words, "--episodes", "2"])
    assert "edited" not in capsys.readouterr().err
    task.write_text(task.read_text() + "GRAVITY = 1.6\n")
    evaluate.main(["run", *words, "--episodes", "2"])
    assert "the task has been edited since this run trained, in own_pole.py" in capsys.readouterr().err


def test_a_resume_across_an_edit_keeps_both_versions(set_gain):
    train(*OWN, script=ppo_core)
    first = read("config")["core_digest"]
    set_gain("2.25")
    ppo_core.main(["--resume", "run", *OWN, "--total-timesteps", "32"])
    config = read("config")
    assert config["earlier_core_digests"] == [first] != [config["core_digest"]]
    assert {path.read_text() for path in Path("run/code").glob("*/parts.py")} == {"GAIN = 1.0\n", "GAIN = 2.25\n"}


def test_a_sweep_does_not_take_the_old_run_as_done(set_gain, capsys):
    command = "--gym-id CartPole-v1 --archs layered:Core --seeds 1 --no-match-params"
    pretend(find_job(planned(command)[0], 1, Path("out")))
    assert dry_run(command, capsys) == []
    set_gain("2.25")
    assert len(dry_run(command, capsys)) == 1


def test_a_report_gives_each_version_its_row():
    make_runs("gru", [1, 2, 3], config={"core_digest": "a" * 16})
    make_runs("gru", [7, 8, 9], first_seed=4, config={"core_digest": "b" * 16})
    write_report()
    assert sorted(float(row["final_return"]) for row in results()) == [2, 8]
    assert "was edited between its runs" in markdown()


def test_arm_processors_are_told_apart_by_their_parts():
    graviton = "processor\t: 0\nBogoMIPS\t: 243.75\nCPU implementer\t: 0x41\nCPU part\t: {}\n"
    assert processor_in(graviton.format("0xd0c") * 2) == "ARM 0x41/0xd0c"
    assert processor_in(graviton.format("0xd40") * 2) == "ARM 0x41/0xd40"
    assert processor_in("processor\t: 0\nmodel name\t: AMD EPYC\n") == "AMD EPYC"
