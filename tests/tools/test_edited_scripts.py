"""A run of an edited script is never taken for one of the stock script: not to play, to report or to resume."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from made_up_runs import make_runs, markdown, results, write_report
from platforms import needs_links
from tiny_runs import ROOT, TINY, checkpoint, read, train

from rightnet import ppo_lstm
from rightnet.assistant.playing import policy
from rightnet.assistant.playing.policy import UsageError, import_users_script, load_policy
from rightnet.tools.play import collect, evaluate
from rightnet.tools.sweep import jobs as sweep_jobs
from rightnet.tools.sync import command as sync

# The weights keep their shapes, and the policy prefers the other action.
EDIT = """
class Agent(Agent):
    def forward(self, *inputs):
        policy, value, state = super().forward(*inputs)
        return {factor} * policy, value, state
"""
TRIPWIRE = "import os; os.mkdir('tripped')"
STOCK = (ROOT / "ppo_lstm.py").read_text("utf-8")
OLDER = re.sub(r"describe_source|source_digest", r"no_\g<0>", STOCK)  # version 0.1.0 lacks these


def edited(factor=-1):
    return STOCK.replace(f"\n{sync.MARKER}", f"{EDIT.format(factor=factor)}\n\n{sync.MARKER}", 1)


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text, "utf-8")
    return Path(path)


def train_copy(text, name="ppo_lstm", folder="run"):
    train(script=import_users_script(write(f"mine/{name}.py", text)), folder=folder)


def change_checkpoint(**entries):
    torch.save(checkpoint() | entries, "run/checkpoint.pt")


def greedy_actions(agent):
    return [int(agent.act(obs, greedy=True)) for obs in np.random.default_rng(0).normal(size=(20, 4)).astype("f")]


def refusal(folder="run"):
    with pytest.raises(UsageError) as error:
        load_policy(folder)
    return str(error.value)


def suggested_flags(message):
    return shlex.split(re.findall(r"(--script .*?) \(in Python", message.rpartition("run folder")[2])[0])


# ---------------------------------------------- A copy in another folder ----------------------------------------------


def test_every_tool_refuses_to_play_an_edited_run_with_the_stock_code():
    train_copy(edited())
    assert "made by an edited ppo_lstm.py" in refusal()
    assert "--script run/ppo_lstm.py (in Python, script='run/ppo_lstm.py')" in refusal()
    for tool, flags in ((evaluate, []), (evaluate, ["--video"]), (collect, ["--dataset-id", "mine/data-v0"])):
        with pytest.raises(SystemExit, match=r"edited ppo_lstm\.py.*--script run/ppo_lstm\.py"):
            tool.main(["run", *flags])
    assert not Path("run/videos").exists()


def test_the_stored_copy_plays_the_policy_that_was_trained(capsys):
    train_copy(edited())
    original = greedy_actions(load_policy("run", script="mine/ppo_lstm.py"))
    shutil.rmtree("mine")
    assert greedy_actions(load_policy("run", script="run/ppo_lstm.py")) == original
    assert "warning" not in capsys.readouterr().err
    assert greedy_actions(load_policy("run", script=ROOT / "ppo_lstm.py")) == [1 - action for action in original]
    assert re.search(r"warning: .*other code.*--script run/ppo_lstm\.py", capsys.readouterr().err)


@pytest.mark.parametrize("folder", ["it's my $run", "./-run"])
def test_the_suggested_flag_works_in_a_shell(folder, capsys):
    train_copy(edited(), folder=folder)
    capsys.readouterr()
    evaluate.main([folder, "--json", "--episodes", "2", *suggested_flags(refusal(folder))])
    printed = capsys.readouterr()
    assert json.loads(printed.out)["episodes"] == 2
    assert "warning" not in printed.err


@pytest.mark.parametrize("text", [STOCK, edited()], ids=["stock", "edited"])
def test_a_renamed_copy_is_pointed_to(text):
    train_copy(text, name="my lstm")
    assert "none of rightnet's scripts" in refusal()
    assert suggested_flags(refusal()) == ["--script", "run/my lstm.py"]


def test_a_copy_that_is_gone_is_not_pointed_to():
    train_copy(edited())
    os.remove("run/ppo_lstm.py")
    assert "holds no copy" in refusal()
    assert "--script PATH" in refusal()


def test_a_stored_copy_that_was_changed_since_is_called_so(capsys):
    train_copy(edited())
    load_policy("run", script=write("run/ppo_lstm.py", edited(factor=2)))
    assert "warning: run/ppo_lstm.py has been changed since" in capsys.readouterr().err


def test_a_named_script_need_not_describe_itself(capsys):
    train_copy(edited())
    older = write("older.py", OLDER)
    assert len(greedy_actions(load_policy("run", script=older))) == 20
    assert "--script run/ppo_lstm.py" in capsys.readouterr().err


# -------------------------------------------------- A stranger's folder -----------------------------------------------


@pytest.mark.parametrize("text", [STOCK, edited()], ids=["stock", "edited"])
def test_a_planted_script_is_not_run(text, monkeypatch):
    train_copy(text)
    for name in ("ppo_lstm", "ppo"):
        write(f"run/{name}.py", TRIPWIRE)
    monkeypatch.chdir("run")
    if text == STOCK:
        assert len(greedy_actions(load_policy("."))) == 20
    else:
        assert "edited" in refusal(".")
        load_policy(".", script="../mine/ppo_lstm.py")
    assert not Path("tripped").exists()


@pytest.mark.parametrize("name", ["../outside", "inner/mine", "a\nb", "\x1b[2J", "a\0b", "x" * 5000], ids=range(6))
def test_a_strangers_name_leads_to_no_other_file_and_prints_no_control_codes(name, capsys):
    train_copy(edited())
    for path in ("outside.py", "run/inner/mine.py", "run/a\nb.py", "run/\x1b[2J.py"):
        write(path, TRIPWIRE)
    change_checkpoint(script=name)
    capsys.readouterr()
    load_policy("run", script=ROOT / "ppo_lstm.py")
    for message in (refusal(), capsys.readouterr().err.removesuffix("\n")):
        assert re.findall(r"--script (\S+)", message) == ["PATH"]
        assert message.isprintable()
    assert not Path("tripped").exists()


@pytest.mark.parametrize("source", ["edited", {"edited": True}, {"digest": 1, "edited": "no"}])
def test_a_damaged_record_of_the_script_is_refused(source):
    train()
    change_checkpoint(source=source)
    assert "damaged record of its script" in refusal()


# --------------------------------------------- A checkout that is changed ---------------------------------------------


@pytest.fixture
def change_in_place(monkeypatch):
    """Gives a function that puts other code in the place of rightnet's own ppo_lstm.py."""

    def change(text):
        script = import_users_script(write("checkout/ppo_lstm.py", text))
        monkeypatch.setattr(policy, "import_own_script", lambda *_: script)
        return script

    return change


def warnings_on_loading(capsys):
    capsys.readouterr()
    assert len(greedy_actions(load_policy("run"))) == 20
    return capsys.readouterr().err


def test_an_edit_in_place_plays_its_own_runs_and_no_other_edits(change_in_place, capsys):
    train_copy(edited())
    change_in_place(edited())
    assert warnings_on_loading(capsys) == ""
    change_in_place(edited(factor=2))
    assert "--script run/ppo_lstm.py" in refusal()


@pytest.mark.parametrize("text", [edited(), OLDER], ids=["edited", "older"])
def test_an_edit_in_place_plays_a_stock_run_with_a_warning(text, change_in_place, capsys):
    train()
    change_in_place(text)
    warning = r"warning: .*the stock ppo_lstm\.py.*is edited.*--script run/ppo_lstm\.py"
    assert re.search(warning, warnings_on_loading(capsys))


def test_a_run_that_records_no_source_is_played_without_a_word(change_in_place, capsys):
    train()
    torch.save({name: x for name, x in checkpoint().items() if name != "source"}, "run/checkpoint.pt")
    change_in_place(edited())
    assert warnings_on_loading(capsys) == ""


def test_an_upgrade_is_no_edit(change_in_place, capsys):
    train()
    newer = change_in_place(sync.stamp(re.sub(r'(?m)^STOCK_DIGEST = "\w*"', 'STOCK_DIGEST = ""', edited(factor=1))))
    assert newer.describe_source()["digest"] != read("config")["source"]["digest"]
    assert warnings_on_loading(capsys) == ""
    assert not sweep_jobs.is_of_other_code(Path("run"), newer)


@pytest.fixture
def checkout():
    """The path of ppo_lstm.py in a checkout of the test's own."""
    for name in ("assistant", "cores", "envs", "plumbing", "scripts", "stored", "tools"):
        shutil.copytree(ROOT / name, Path("checkout", name))
    for path in ROOT.glob("*.py"):
        shutil.copy(path, "checkout")
    Path("checkout/fast").symlink_to(ROOT / "fast")  # with the kernels that are compiled already
    return Path("checkout/ppo_lstm.py")


def run(program, *flags):
    """Returns what it wrote to stderr. -B, as a cached script would outlive an edit within the same second."""
    done = subprocess.run([sys.executable, "-B", f"checkout/{program}.py", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@needs_links
def test_a_sweep_leaves_the_runs_of_other_code_and_finds_its_own_again(checkout):
    def sweep():
        options = ["--gym-id", "CartPole-v1", "--archs", "lstm", "--seeds", "1", "--out", "runs"]
        return run("scripts/sweep", *options, "--", *TINY, "--max-episode-steps", "4")

    write(checkout, edited())
    sweep()
    (first,) = Path("runs").glob("*/*-seed-1")
    (first / "summary.json").unlink()  # as if it had been killed

    write(checkout, STOCK)
    told = sweep()
    assert f"ppo_lstm.py has other code than made {first}" in told
    assert not (first / "summary.json").exists()
    subprocess.run(shlex.split(re.findall(r"if you trust that: (.*)", told)[0]), check=True)

    write(checkout, edited())
    assert "1 runs: 1 finished" in sweep()
    digest = read("config", first)["source"]["digest"]
    assert [(row["label"], row["seeds"]) for row in results()] == [("lstm", "1"), (f"lstm (edited {digest[:8]})", "1")]


def test_the_script_takes_the_flags_with_which_a_sweep_resumes_it():
    """The sweep is run again with other values for all that leaves the result unchanged."""
    train()
    changes = {"device": "auto", "threads": 2, "env_backend": "python", "save_interval": 7, "capture_video": True}
    words = [*TINY, "--no-torch-deterministic", "--no-save-model", *sweep_jobs.as_words(changes)]
    variant = sweep_jobs.Variant("lstm", words, ppo_lstm.parse_args(words))
    resumed = ppo_lstm.parse_args(sweep_jobs.Job(variant, 1, Path(), Path("run"), "cut off", False).words())
    assert changes.items() <= vars(resumed).items()
    assert resumed.torch_deterministic and resumed.save_model


# ----------------------------------------------------- The report -----------------------------------------------------


def made_by(digest, is_edited=True):
    return {"source": {"digest": digest, "edited": is_edited}}


@pytest.mark.parametrize("flags", [[], ["--pool-machines"]])
def test_a_report_pools_stock_versions_and_keeps_each_edit_apart(flags):
    make_runs("lstm", [10])
    make_runs("lstm", [20], first_seed=2, config=made_by("0" * 16, is_edited=False))
    make_runs("lstm", [30], first_seed=3, config=made_by("1" * 16, is_edited=False))
    make_runs("lstm", [100, 200], config=made_by("a" * 16))
    make_runs("lstm", [7], config=made_by("b" * 16))
    write_report("runs", *flags)
    rows = [(row["label"], int(row["seeds"]), float(row["final_return"])) for row in results()]
    assert rows == [("lstm", 3, 20), ("lstm (edited aaaaaaaa)", 2, 150), ("lstm (edited bbbbbbbb)", 1, 7)]
    assert "Trained by an edited script" in markdown()
    assert "pool-machines joins them" not in markdown()


def test_an_edit_on_one_task_is_not_joined_with_the_stock_script_on_another():
    for gym_id, config in (("CartPole-v1", {}), ("Acrobot-v1", made_by("a" * 16))):
        for architecture in ("ppo-1", "gru"):
            make_runs(architecture, [10, 11, 12], gym_id=gym_id)
        make_runs("lstm", [20, 21, 22], gym_id=gym_id, config=config)
    write_report()
    across = markdown().partition("## Across tasks")[2]
    assert "| gru |" in across
    assert "| lstm" not in across


def test_a_damaged_record_of_the_script_leaves_the_run_out():
    make_runs("lstm", [10])
    make_runs("lstm", [20], first_seed=2, config={"source": {"edited": True}})
    write_report()
    assert [row["seeds"] for row in results()] == ["1"]
    assert "damaged" in markdown()
