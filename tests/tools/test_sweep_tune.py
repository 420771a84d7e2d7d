"""--tune: its spellings, its refusals, and that every architecture gets the same care."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path

import pytest
from made_up_runs import make_run

from rightnet.stored.architectures import KNOWN
from rightnet.stored.runs import read_runs
from rightnet.tools.report.groups import compare
from rightnet.tools.sweep import command as sweep
from rightnet.tools.sweep.search import draw_trials, plan_search, split_grid


def options_of(text):
    return sweep.parse_options(shlex.split(f"--gym-id CartPole-v1 --archs ppo-1 lstm --out out {text}"))


@pytest.mark.parametrize(
    "text",
    [
        "--tune ent-coef=0,0.01 gamma=0.9,1",
        "--tune ent_coef=0,0.01 --tune=gamma=0.9,1",
        "--tune --ent-coef=0,0.01 --gamma 0.9 1",
        "--tune 'ent-coef = [0, 0.01] gamma=0.9,1'",
    ],
)
def test_spellings(text):
    options, _ = options_of(f"{text} --seeds 4")
    assert (split_grid(options.tune), options.seeds) == ({"ent-coef": ["0", "0.01"], "gamma": ["0.9", "1"]}, [4])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("masked-indices=1,3", "changes the task"),
        ("seed=1,2", "use its --seeds"),
        ("total-timesteps=1e4,1e5", "is the budget"),
        ("rnn-type=lstm,gru", "--archs"),
        ("ent-cof=0,1", "did you mean --ent-coef"),
        ("gamma", "has no values"),
        ("gamma=high,low", "high is no value"),
        ("gamma=0.9,2", "out of range"),
        ("ent-coef=0,1 -- --init-ent-coef 1", "contradicts"),
        ("hidden-dim=8,16 --params 1e4", "contradicts --params"),
        ("rnn-hidden-dim=8,16", "would favour lstm"),
        ("gamma=0,.5,1 vf-coef=1,2,3 --learning-rates 1 2 3 4", "--trials 36"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(SystemExit, match=message):
        sweep.main(shlex.split(f"--gym-id CartPole-v1 --archs ppo-1 lstm --out out --tune {text}"))
    assert not Path("out").exists()


def test_all_get_the_same_trials_and_a_larger_sample_adds_to_them():
    grid = {"d_state": [8, 16], "ent_coef": [0, 1, 2], "gamma": [0.1, 0.2, 0.3]}
    few, full = (draw_trials(grid, ["lstm", "mamba"], cap) for cap in (3, None))
    assert len({str(point) for point in full["lstm"]}) == len(full["mamba"]) == 9
    assert all(plain.items() < more.items() for plain, more in zip(full["lstm"], full["mamba"]))
    assert {point["d_state"] for point in few["mamba"]} == {8, 16}
    assert {point["ent_coef"] for point in few["lstm"]} == {0, 1, 2}
    assert few == {name: points[:3] for name, points in full.items()}


def test_each_width_is_matched():
    plain, lstm = plan_search(*options_of("--tune hidden-dim=16,32"))
    assert {trial.variant.args.hidden_dim for trial in lstm} == {16, 32}
    for ours, theirs in zip(plain, lstm, strict=True):
        assert ours.variant.parameters == pytest.approx(theirs.variant.parameters, rel=0.05)


def test_each_architecture_is_reported_with_its_own_winner(monkeypatch, capsys):
    def pretend(_, jobs):
        for job in (job for job in jobs if job.state != "finished"):
            args, name = job.variant.args, job.variant.architecture
            final = (args.ent_coef if name == "lstm" else -args.ent_coef) + args.learning_rate
            config = {"script": KNOWN[name].script, "args": asdict(args) | {"seed": job.seed}}
            make_run(job.folder, final=final, config=config, total_timesteps=args.total_timesteps)

    monkeypatch.setattr(sweep.Queue, "run", pretend)
    monkeypatch.setattr(sweep, "publish", lambda *_: None)
    command = "--gym-id CartPole-v1 --archs ppo-1 lstm --out out --tune ent-coef=0,0.5 --learning-rates 0.01 0.1"
    assert sweep.main([*command.split(), "--dry-run"]) == 0
    assert capsys.readouterr().out.count("rate-tuning") == 2 * 4 * 2
    assert sweep.main(command.split()) == 0
    assert "lstm on CartPole-v1: --ent-coef 0.5 --learning-rate 0.1" in capsys.readouterr().err
    records = json.loads(Path("out/sweep.json").read_text()).values()
    assert [record["tuned"] for record in records] == [{"ent_coef": x, "learning_rate": 0.1} for x in (0, 0.5)]
    (comparison,) = compare(read_runs(Path("out"))[0], False, [])
    assert len(comparison.runs) == 10 and "ent_coef" not in comparison.unequal_settings()
    assert "lstm has ent_coef 0.5" in " ".join(comparison.notes())
    Path("out/sweep.json").unlink()
    assert "ent_coef" in compare(read_runs(Path("out"))[0], False, [])[0].unequal_settings()
