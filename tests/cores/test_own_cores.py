"""ppo_core.py with a user's core: what it refuses, and that it trains the rest as they act."""

import shutil
import sys
from copy import deepcopy
from pathlib import Path

import own_cores
import pytest
import torch
from tiny_runs import ROOT, SUPPORT, TINY, checkpoint, logged, read, same_weights, spawn, train

from rightnet import ppo_core
from rightnet.assistant.playing.policy import UsageError, load_policy

# The check's episodes begin at steps 0 and 40 in its second row, and at 5, 6 and 64 in its third. It cuts at 37.
FAULTS = {
    "Differs": "other outputs as a sequence than in single steps, first at step 0:",
    "ReturnsItsFirstState": "other outputs as a sequence than in single steps, first at step 37:",
    "NeverResets": "remembers across an episode's start, first at step 0:",
    "ResetsOnlyAtTheFirstStep": "remembers across an episode's start, first at step 40:",
    "LooksAhead": "sees the future, first at step 0:",
    "Mixes": "mixes environments, first at step 0:",
    "ResetsAll": "mixes environments, first at step 5:",
    "InPlace": "changes its state or its input in place, first at step 1:",
    "Drops": "is random or keeps a hidden state, first at step 0:",
    "KeepsItsOwnState": "is random or keeps a hidden state",
    "Detaches": "lets no gradient reach the past",
    "MasksTooLate": "has a gradient of NaN",
    "Grows": r"'seen': \[3, 1, 8\].* a state of the shapes {'seen': \[3, 0, 8\]}",
    "LayersFirst": r"has {'h': \[1, 3, 8\]} as the state of 3 environments.* environments first",
    "TupleState": "has a tuple as the state",
    "Wider": r"returns y of shape \[3, 1, 16\].* output_dim = 8",
    "OnlyOutputs": r"cannot be called .*too many values to unpack.* \(y, state\)",
    "LeaksToLaterRows": "mixes environments, first at step 0:",
    "ResetsInPlace": "changes its state or its input in place, first at step 2:",
    "QuietlyNeverResets": "remembers across an episode's start",
    "TakesTheLogOfAReset": "has a gradient of NaN or infinity, first at step 0:",
    "StartsAtARoot": "has a gradient of NaN",
    "Overflows": "gives NaN or infinity, first at step 3.: look for an overflow",  # at 8 ** 43, less 9 earlier
    "HidesALayer": "hides weights from the optimiser in `more`: use nn.ModuleList",
    "ScalesItsParameter": "stores `gain`, which is computed from a weight",
    "Unsaved": "has random values that a checkpoint would not store.* register_buffer",
    "Lazy": "has a lazy weight, more.weight",
    "Complex": "has a complex weight, rate.* torch.view_as_complex",
    "MakesItsTableLate": "cannot act in inference mode and then train.* in __init__",
    "NumbersItsState": "keys are not all strings",
    "Doubles": "returns y as torch.float64",
    "Squeezes": "fails with a single environment",
    "IsACell": "inherits another forward from nn.GRUCell",
}
RIGHT = ["Steps", "Both", "Sequences", "Unusual", "Weightless", "Rare"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_core_is_refused_before_a_folder_is_made(name):
    with pytest.raises(SystemExit, match=f"^error: the core {name} .*{FAULTS[name]}"):
        train("--core", f"own_cores:{name}", script=ppo_core)
    assert not Path("run").exists()


def test_the_check_serves_a_users_tests_and_changes_nothing():
    core = own_cores.Unusual(5).eval()
    weights, generator = deepcopy(core.state_dict()), torch.get_rng_state()
    ppo_core.check_core(core, 5)
    torch.testing.assert_close(core.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    with pytest.raises(ppo_core.UsageError, match="is random"):
        ppo_core.check_core(own_cores.Drops(5).eval(), 5)


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.parametrize("layers", [1, 2])
def test_a_right_core_trains_as_it_acts(name, layers, capsys):
    flags = ["--max-episode-steps", "3", "--total-timesteps", "32", "--learning-rate", "0.03"]
    train("--core", f"own_cores:{name}", "--num-layers", layers, *flags, script=ppo_core)
    assert max(logged("losses/logprob_drift")) < 1e-5 < max(logged("losses/approx_kl"))
    assert "warning" not in capsys.readouterr().err


def test_the_script_resets_to_the_initial_state_which_may_learn():
    core, x = own_cores.Unusual(4), torch.randn(2, 5, 4)
    torch.nn.init.ones_(core.volume)
    starts = torch.tensor([[0, 0, 1, 0, 0], [0, 0, 0, 0, 0]]).bool()
    y, state = ppo_core.run_sequence(core, x, {"cache": torch.randn(2, 4), "age": torch.tensor([7, 7])}, starts)
    assert state["age"].tolist() == [3, 12]
    torch.testing.assert_close(y[0, 2], x[0, 2] + core.cell(x[0, 2], core.first.tanh()))
    assert torch.autograd.grad(y[0, 4].sum(), core.first)[0].all()


def test_the_steps_and_the_sequence_form_learn_the_same():
    for name in ("Steps", "Both"):
        train("--core", f"own_cores:{name}", "--max-episode-steps", 3, script=ppo_core, folder=name)
    torch.testing.assert_close(checkpoint("Steps")["agent"], checkpoint("Both")["agent"], atol=1e-5, rtol=0)


def test_the_arguments_and_the_rate_reach_the_core():
    train("--core", "own_cores:Steps", "--core-kwargs", '{"gain": 3}', script=ppo_core)
    assert load_policy("run", core="own_cores:Steps").agent.core.layers[0].gain == 3
    train("--core", "own_cores:Sequences", "--no-anneal-lr", script=ppo_core, folder="slower")
    assert [group["lr"] for group in checkpoint("slower")["optimizer"]["param_groups"]] == [3e-3, 1.5e-3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--core rnn", "one of example, lstm, gru, trxl, .* deltanet, mamba3"),
        ("--core own_cores.py:Steps", "without a folder or .py"),
        ("--core no_such_module:Core", "cannot be loaded .* run from the folder that holds it"),
        ("--core own_cores:Step", "own_cores.py has no Step"),
        ("--core own_cores:Steps --core-kwargs {gain:2}", "JSONDecodeError.* a JSON object such as"),
        ('--core own_cores:Steps --core-kwargs {"gian":2}', "unexpected keyword argument 'gian'"),
        ("--core torch.nn:LayerNorm", "must be an nn.Module with initial_state"),
        ("--core own_cores:Sequences --hidden-dim 6", "cannot be called with x of width 6"),
    ],
)
def test_a_mistake_in_naming_it_is_explained(flags, message):
    with pytest.raises(SystemExit, match=message):
        train(*flags.split(), script=ppo_core)


def test_a_run_imports_its_core_only_when_the_user_names_it():
    Path("planted_core.py").write_text((SUPPORT / "own_cores.py").read_text())
    train("--core", "planted_core:Steps", script=ppo_core)
    del sys.modules["planted_core"]
    with pytest.raises(UsageError, match=r"would import the module 'planted_core'.* --core"):
        load_policy("run")
    assert "planted_core" not in sys.modules
    assert load_policy("run", core="planted_core:Steps").act([0.0] * 4) in (0, 1)
    train("--core", "mingru", script=ppo_core, folder="ours")
    assert load_policy("ours").act([0.0] * 4) in (0, 1)


def test_an_edit_of_the_core_is_pointed_out_when_its_run_is_played_or_resumed(capsys):
    file = Path("edited_core.py")
    file.write_text((SUPPORT / "own_cores.py").read_text())
    train("--core", "edited_core:Steps", script=ppo_core)
    load_policy("run", core="edited_core:Steps")
    assert "has changed" not in capsys.readouterr().err
    file.write_text(file.read_text().replace("gain=1.0", "gain=2.0"))
    load_policy("run", core="edited_core:Steps")
    ppo_core.main(["--resume", "run", "--total-timesteps", "32"])
    assert capsys.readouterr().err.count("warning: edited_core.py has changed") == 2


def test_a_lone_copy_trains_and_resumes_a_copy_of_one_of_ours():
    for file in ("ppo_core.py", "cores/lru.py"):
        shutil.copy(ROOT / file, ".")
    alone = """
import sys
sys.modules["rightnet"] = None
import ppo_core
ppo_core.main([*sys.argv[1:], "--core", "lru:LRU", "--run-dir", "run"])
ppo_core.main(["--resume", "run", "--total-timesteps", "32"])
ppo_core.main([*sys.argv[1:], "--core", "lru"])
"""
    _, errors = spawn(program=(sys.executable, "-c", alone, *TINY)).communicate()
    assert "copy cores/lru.py here and give --core lru:LRU" in errors
    assert read("summary")["global_step"] == 32
    assert not same_weights("run", "run/before-16")
