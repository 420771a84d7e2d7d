"""A run keeps its script, and an edited script's run never goes on in stock code."""

import importlib.util
import shlex
import sys
from pathlib import Path

import pytest
from tiny_runs import ROOT, contents, read, resume, spawn, train

from rightnet.plumbing.source import source_digest
from rightnet.tools.sync import command as sync

STOCK = (ROOT / "ppo_lstm.py").read_text("utf-8")
EDITED = STOCK.replace("nn.Tanh()", "nn.Softsign()")


@pytest.fixture
def copy(monkeypatch):
    def load(text, name="ppo_lstm"):
        Path(f"{name}.py").write_bytes(text.encode())
        spec = importlib.util.spec_from_file_location("a_copy", Path(f"{name}.py").resolve())
        monkeypatch.setitem(sys.modules, "a_copy", module := importlib.util.module_from_spec(spec))
        exec(compile(Path(spec.origin).read_bytes(), spec.origin, "exec"), vars(module))
        return module

    return load


def test_the_script_is_stored_with_its_run():
    train()
    assert Path("run/ppo_lstm.py").read_text("utf-8") == STOCK
    assert read("config")["source"] == {"digest": source_digest(STOCK), "edited": False}


@pytest.mark.parametrize(
    ("text", "edited"),
    [
        ("\ufeff" + STOCK.replace("\n", "\r\n"), False),
        (STOCK.replace("def train(", "# my note\n\ndef train(").replace("# the discount", "# our discount"), False),
        (EDITED, True),
        (STOCK.replace("maxlen=100", "maxlen=10"), True),
    ],
    ids=["from Windows", "comments", "the lesson", "the plumbing"],
)
def test_only_a_change_of_the_code_is_an_edit(copy, text, edited):
    assert copy(text).describe_source()["edited"] is edited


@pytest.mark.parametrize("name", ["ppo_lstm", "my ppo"])
def test_the_stock_script_refuses_an_edited_run_and_gives_a_command_that_works(copy, name):
    train(script=copy(EDITED, name))
    Path(f"{name}.py").unlink()
    before = contents()
    with pytest.raises(SystemExit, match="an edited script made the run") as refusal:
        resume("--total-timesteps", 24)
    assert contents() == before
    process = spawn("--total-timesteps=24", program=shlex.split(str(refusal.value).rpartition(", run ")[2]))
    assert "warning" not in process.communicate()[1] and read("summary")["global_step"] == 24


def test_an_upgrade_is_no_edit(copy, capsys):
    older = STOCK.replace("maxlen=100", "maxlen=101").replace(source_digest(STOCK), "")
    train(script=copy(sync.stamp(older)))
    resume("--total-timesteps", 24)
    assert read("summary")["global_step"] == 24 and not capsys.readouterr().err


def test_an_edit_in_the_middle_of_a_run_is_pointed_out_and_both_versions_are_kept(copy, capsys):
    train()
    copy(EDITED).main(["--resume", "run", "--total-timesteps", "24"])
    assert "the run began with other code" in capsys.readouterr().err and read("config")["source"]["edited"]
    assert {path.read_text("utf-8") for path in Path("run").glob("*.py")} == {STOCK, EDITED}
