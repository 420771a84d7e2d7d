"""An edited script, and a named set of flags, as architectures of a sweep."""

import shlex
import sys
from pathlib import Path

import pytest
from made_up_runs import results
from test_sweep_plan import dry_run, planned
from tiny_runs import ROOT, TINY, read

from rightnet.stored.catalogue import load_script
from rightnet.tools.advise import command as advise
from rightnet.tools.sweep import command as sweep


@pytest.fixture
def variant(monkeypatch):
    """A copy of ppo_lstm.py with another activation."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    stock = (ROOT / "ppo_lstm.py").read_text("utf-8")
    Path("my_variant.py").write_text(stock.replace("nn.Tanh()", "nn.ELU()"), "utf-8")
    load_script.cache_clear()
    yield Path("my_variant.py")
    load_script.cache_clear()


def test_variants_train_get_rows_of_their_own_and_are_not_trained_twice(variant, capsys, forked_children):
    archs = "--gym-id CartPole-v1 --seeds 1 --no-match-params --archs gru my_variant.py 'calm=gru --ent-coef 0'"
    command = f"{archs} -- {' '.join(TINY)} --total-timesteps 200 --ent-coef 0.5"
    assert sweep.main(["--out", "out", *shlex.split(command)]) == 0
    assert {row["architecture"] for row in results("out")} == {"gru", "my_variant", "calm=gru"}
    configs = [read("config", path.parent) for path in sorted(Path("out").glob("*/*/config.json"))]
    assert [(x["script"], x["args"]["ent_coef"]) for x in configs] == [
        ("ppo_lstm", 0),
        ("ppo_lstm", 0.5),
        ("my_variant", 0.5),
    ]
    capsys.readouterr()
    assert dry_run(command, capsys) == []

    variant.write_text(variant.read_text("utf-8").replace("nn.ELU()", "nn.SiLU()"), "utf-8")
    load_script.cache_clear()
    ((_, script, *_),) = dry_run(command, capsys)
    assert script == str(variant.absolute())


def test_an_edited_script_takes_flags_under_a_name(variant):
    (mine,) = planned("--gym-id CartPole-v1 --archs 'mine=my_variant.py --rnn-type gru' --no-match-params")
    assert (mine.args.rnn_type, mine.label) == ("gru", "mine=my_variant on CartPole-v1")


def test_a_variant_gets_the_lstms_size_unless_it_names_a_width(variant):
    archs = "lstm my_variant.py 'deep=gru --num-layers 2' 'thin=gru --hidden-dim 8'"
    lstm, edited, deep, thin = planned(f"--gym-id CartPole-v1 --archs {archs}")
    assert [edited.parameters, deep.parameters] == pytest.approx([lstm.parameters] * 2, rel=0.05)
    assert (deep.args.num_layers, thin.args.hidden_dim) == (2, 8)


@pytest.mark.parametrize(
    ("archs", "message"),
    [
        ("absent.py", "absent.py is no Python file"),
        ("broken.py", "broken.py cannot be loaded .*ZeroDivisionError"),
        ("other.py", "other.py has no Agent"),
        ("'a=gru --ent-cof 0'", "did you mean --ent-coef"),
        ("'a=gru --seed 3'", "--seeds"),
        ("'a=gru --rnn-type lstm'", "turn it into lstm"),
        ("'a=gru --ent-coef 0' 'a=gru --ent-coef 1'", "both be called a=gru"),
    ],
)
def test_a_wrong_variant_is_refused_before_any_run(archs, message, variant, capsys):
    Path("broken.py").write_text("1 / 0")
    Path("other.py").write_text("x = 1")
    with pytest.raises(SystemExit, match=message):
        dry_run(f"--gym-id CartPole-v1 --archs {archs}", capsys)


def test_advice_on_a_variant_also_tries_a_stock_core(variant):
    options, _ = advise.parse_options(["--gym-id", "CartPole-v1", "--archs", "my_variant.py"])
    assert options.archs == ["ppo-1", "ppo-4", "my_variant.py", "gru"]
