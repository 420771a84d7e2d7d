"""Sweeps and advice that earlier commits began must go on from the same command, as one experiment."""

import json
import re
import shlex
from dataclasses import asdict
from pathlib import Path

import pytest
from made_up_runs import make_run, results
from stored_folders import COMMITS, FIXTURES, RECORDED, unpack
from tiny_runs import contents, read

from rightnet.stored.architectures import KNOWN
from rightnet.stored.catalogue import load_script
from rightnet.stored.runs import TUNING_FOLDER, read_runs
from rightnet.tools.advise import command as advise
from rightnet.tools.advise.record import Record
from rightnet.tools.report import command as report
from rightnet.tools.report.groups import compare
from rightnet.tools.sweep import command as sweep

OUT = Path("out")
PLANNED = {commit: json.loads((FIXTURES / f"{commit}-plans.json").read_text()) for commit in COMMITS}
PLANNED_0_1 = PLANNED["811d687"]["sweeps"]


def dry_run(command, capsys):
    """The script and the words of each run that is still to do."""
    capsys.readouterr()
    assert sweep.main(["--dry-run", "--out", str(OUT), *shlex.split(command)]) == 0
    lines = map(shlex.split, capsys.readouterr().out.splitlines())
    return [(load_script(Path(script).stem), words) for _, script, *words in lines]


def rows_of(folder):
    return [entry for comparison in compare(read_runs(folder)[0], False, []) for entry in comparison.entries]


def assert_figures(recorded):
    """But for the intervals, which those releases drew too narrow."""
    found = results(OUT)
    assert [(row["task"], row["label"]) for row in found] == [(row["task"], row["label"]) for row in recorded]
    for row, expected in zip(found, recorded):
        for name in expected.keys() - {"task", "label", "ci95_low", "ci95_high"}:
            assert float(row[name] or "nan") == pytest.approx(float(expected[name] or "nan"), nan_ok=True), name


def move_to_this_machine():
    """A report keeps other processors apart, so the stored runs get the one of the latest start."""
    paths = sorted(OUT.glob("*/*/config.json"), key=lambda path: path.stat().st_mtime_ns)
    hardware = json.loads(paths[-1].read_text())["hardware"]
    for path in paths:
        config = json.loads(path.read_text())
        for start in (config, *config.get("earlier_starts", [])):
            start["hardware"] = hardware
        path.write_text(json.dumps(config))


def store(stem, seed, script, args, root=OUT):
    config = {"format_version": 1, "script": script, "args": args | {"seed": seed}}
    return make_run(root / f"{stem}-seed-{seed}", config=config)


@pytest.mark.parametrize("commit", COMMITS)
def test_a_sweep_reports_the_figures_that_it_did(commit):
    unpack(commit, "sweep", OUT)
    report.main([str(OUT)])
    assert_figures(RECORDED[commit]["sweep"]["figures"])


@pytest.mark.parametrize("commit", COMMITS)
def test_a_sweep_half_done_goes_on(commit, capsys):
    command = RECORDED[commit]["sweep"]["command"]
    before = contents(unpack(commit, "sweep", OUT))
    jobs = dry_run(command, capsys)
    assert contents(OUT) == before
    assert [(words[-2], Path(words[-1]).name[-6:]) for _, words in jobs] == [
        ("--resume", "seed-2"),
        ("--run-dir", "seed-3"),
        ("--run-dir", "seed-3"),
    ]
    for script, words in jobs:
        script.main(words)
    assert dry_run(command, capsys) == []
    after = contents(OUT)
    assert all(after[name] == data for name, data in before.items() if not re.search("mamba2-.*-seed-2", name))
    assert len({path.name.rpartition("-seed-")[0] for path in OUT.glob("*/*-seed-*")}) == 2
    move_to_this_machine()
    assert [(entry.label, len(entry.runs)) for entry in rows_of(OUT)] == [("ppo-1", 3), ("mamba2", 3)]
    assert len({run.summary.parameters for run in rows_of(OUT)[1].runs}) == 1  # its heads are as wide as they were


def test_other_experiments_are_not_averaged():
    """The seeds of one GRU, in all the ways that 0.1 and 0.3 could train it."""
    (stored,) = [x["args"] for x in PLANNED_0_1["--gym-id CartPole-v1 --archs gru"]]
    as_0_3 = stored | {"adv_floor": 0.0, "amsgrad": False, "num_layers": 1, "observe_action": False}
    as_0_3 |= {"action_mask": True, "rescale_actions": True, "centre_rewards": True}
    switched_off = {"action_mask": False, "rescale_actions": False, "centre_rewards": False}
    ways = [
        stored,
        as_0_3 | {"legacy_envs": True, "legacy_init": True},  # which is the first again
        as_0_3 | {"legacy_envs": True, "legacy_init": False},
        as_0_3 | {"legacy_envs": False, "legacy_init": True},
        as_0_3 | {"legacy_envs": False, "legacy_init": False},
        as_0_3 | {"legacy_envs": False, "legacy_init": False} | switched_off,
    ]
    for seed, args in enumerate(ways, 1):
        store("task/gru", seed, "ppo_lstm", args)
    assert sorted([run.seed for run in entry.runs] for entry in rows_of(OUT)) == [[1, 2], [3], [4], [5], [6]]


@pytest.mark.parametrize(("commit", "command"), [(commit, x) for commit in COMMITS for x in PLANNED[commit]["sweeps"]])
def test_a_sweep_goes_on_with_its_presets_and_its_sizes(commit, command, capsys):
    if "LunarLander" in command:
        pytest.importorskip("Box2D")
    variants = PLANNED[commit]["sweeps"][command]
    for planned in variants:
        store(planned["stem"], 1, planned["script"], planned["args"])
    for (script, words), planned in zip(dry_run(f"--seeds 1 2 {command}", capsys), variants, strict=True):
        assert Path(words[-1]) == (OUT / f"{planned['stem']}-seed-2").absolute()
        args = json.loads(json.dumps(asdict(script.parse_args(words))))
        changed = {name for name in args.keys() & planned["args"] if args[name] != planned["args"][name]}
        assert changed <= {"seed", "run_dir", "exp_name", "cuda_graphs"}
        assert not any(args.get(name) for name in ("muon", "layer_norm", "bfloat16", "steer_kl", "rnn_skip"))


def test_what_an_old_sweep_had_not_begun_is_trained_like_it_but_another_command_is_not(capsys):
    command = "--gym-id CartPole-v1 --archs gru"
    (planned,) = PLANNED_0_1[command]
    store(planned["stem"], 1, planned["script"], planned["args"])

    def trained_with(more):
        jobs = dry_run(f"{command} --seeds 1 {more}", capsys)
        return [(args.amsgrad, args.muon) for args in (script.parse_args(words) for script, words in jobs)]

    assert trained_with("--archs gru mamba") == [(False, False)]
    assert trained_with("--gym-id CartPole-v1 Acrobot-v1 --task 'Acrobot-v1 --muon'") == [(False, True)]
    assert trained_with("-- --gamma 0.9") == trained_with("-- --observe-reward") == [(True, False)]


def test_a_search_goes_on_though_no_trial_has_the_default_of_the_searched_setting(capsys):
    command = "--gym-id CartPole-v1 --archs dqn"
    (planned,) = PLANNED_0_1[command]
    store("CartPole-v1/dqn-0", 1001, "dqn_atari", planned["args"] | {"gamma": 0.9}, OUT / TUNING_FOLDER)
    ((script, words),) = dry_run(f"{command} --tune gamma=0.9,0.95 --tuning-seeds 1001", capsys)
    args = script.parse_args(words)
    assert (args.gamma, args.huber, args.learning_rate) == (0.95, True, 1e-3)


@pytest.mark.parametrize(
    ("name", "ablation"),
    [("gru", "--adv-floor 0 --no-amsgrad"), ("dqn", "--learning-rate 1e-3 --huber --max-grad-norm 10")],
)
def test_an_ablation_is_not_taken_for_an_old_sweep(name, ablation, capsys):
    command = f"--gym-id CartPole-v1 --archs {name} --no-match-params --seeds 1"
    as_in_a_new_folder = dry_run(command, capsys)
    ((script, words),) = dry_run(f"{command} -- {ablation}", capsys)
    make_run(words[-1], config={"script": KNOWN[name].script, "args": asdict(script.parse_args(words))})
    assert dry_run(command, capsys) == as_in_a_new_folder


def test_advice_that_was_stopped_goes_on_from_its_runs():
    recorded = RECORDED["8c4c1f0"]["advice"]
    before = contents(unpack("8c4c1f0", "advice", OUT))
    (plan,) = read("advise", OUT)["plans"].values()
    assert advise.main(["--out", str(OUT), "--minutes", "0.01", *shlex.split(recorded["command"])]) == 0
    assert read("advice", OUT / "report").items() >= recorded["advice"].items()
    assert_figures(recorded["figures"])
    (further,) = read("advise", OUT)["plans"].values()
    assert further["seconds"] > plan["seconds"]
    assert further["rounds"][0]["finals"]["seeds"] == plan["rounds"][0]["finals"]["seeds"]
    after = contents(OUT)
    assert after.keys() >= before.keys()
    assert all(after[name] == data for name, data in before.items() if name.endswith("metrics.jsonl"))


def test_advice_on_atari_goes_on_with_the_preset_of_0_3():
    options, words = advise.parse_options(["--gym-id", "ALE/Pong-v5", "--archs", "gru", "--out", str(OUT)])
    OUT.mkdir()
    plan = {"about": PLANNED["8c4c1f0"]["asked"], "seconds": 60}
    (OUT / "advise.json").write_text(json.dumps({"format": 1, "plans": {"key": plan}}))
    task = advise.read_task(options, words)
    assert Record(OUT, advise.what_is_asked(options, task)).plan["seconds"] == 60
    assert advise.first_variant(task).args.num_envs == 16
