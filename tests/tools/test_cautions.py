"""The caveats under the advice, the verdicts that must respect them, and the top of the page."""

import json
from pathlib import Path

import pytest
from made_up_runs import make_runs, markdown, write_report

from rightnet.stored.runs import read_runs
from rightnet.tools.report import command as report
from rightnet.tools.report.advice import advise
from rightnet.tools.report.caveats import cautions
from rightnet.tools.report.groups import compare

EDITED = {"source": {"digest": "a" * 16, "edited": True}}
LOW, HIGH = [45, 50, 48], [490, 500, 495]


def comparison(**changes):
    (only,) = compare([run._replace(**changes) for run in read_runs(Path("runs"))[0]], False, [])
    return only


def store_look_back(folder, returns, step=1000):
    windows = [{"steps": steps, "returns": [score] * 4} for steps, score in returns.items()]
    record = {"global_step": step, "windows": windows, "unlimited": [1] * 4, "history": 200}
    Path(folder, "look_back.json").write_text(json.dumps(record))


def test_finished_curves_get_no_caution_however_long_the_episodes():
    make_runs("ppo-1", LOW)
    make_runs("lstm", HIGH, num_steps=128)
    make_runs("trxl", [300, 310, 320], num_steps=64, trxl_memory_length=16)
    assert cautions(comparison(episode_length=500)) == []


@pytest.mark.parametrize(
    ("plain", "rising", "memory"), [(HIGH, "lstm", "cannot say"), (LOW, "ppo-1", "cannot say"), (LOW, "lstm", "yes")]
)
def test_a_rising_curve_qualifies_the_verdicts(plain, rising, memory):
    for architecture, finals in (("ppo-1", plain), ("lstm", HIGH)):
        make_runs(architecture, finals, climb=1 if architecture == rising else 0.4)
    advice = advise(comparison())
    assert advice.memory.short == memory
    assert advice.best.short.endswith("(so far)") and advice.cheapest.long.startswith("So far, the cheapest")
    assert cautions(comparison())[0].startswith(f"Still rising at the end: {rising}.")


@pytest.mark.parametrize("observed", [False, True])
def test_no_better_than_random_play(observed):
    for architecture in ("ppo-1", "lstm"):
        make_runs(architecture, LOW, start=20, observe_action=observed, observe_reward=observed)
    bandit = comparison(random_return=48, random_error=1)
    assert cautions(bandit) == ["Not clearly better than random play (48.0): ppo-1 and lstm."]
    assert "nothing clearly learned" in advise(bandit).memory.long
    assert ("--observe-action --observe-reward" in advise(bandit).memory.long) != observed


def test_an_edited_script_gives_no_verdict_on_memory():
    make_runs("ppo-1", LOW)
    make_runs("lstm", HIGH, config=EDITED)
    assert "is open, as an edited script" in advise(comparison()).memory.long
    make_runs("gru", LOW)
    assert advise(comparison()).memory.short == "cannot say"


def test_seeds_that_solved_it_are_counted_on_the_page_and_in_the_terminal(capsys):
    make_runs("ppo-1", [0.5] * 5, start=0.5)
    make_runs("lstm", [1, 1, 0.5, 1, 1], start=0.5)
    write_report()
    assert "| 0 of 5 |" in markdown() and "| 4 of 5 |" in markdown()
    for text in (markdown(), capsys.readouterr().out):
        assert "lstm solved it on 4 of 5." in text


def test_solved_and_then_lost():
    make_runs("lstm", [1, 1, 0.4], rows=50)
    path = Path("runs/0002/metrics.jsonl")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    for row in rows[20:35]:
        row["charts/episodic_return"] = 1
    path.write_text("\n".join(map(json.dumps, rows)))
    assert "lost on some seeds: lstm on 1 of 3." in " ".join(cautions(comparison()))


def test_a_window_or_a_rollout_that_is_too_short():
    def notes(length):
        return " ".join(cautions(comparison(episode_length=length)))

    make_runs("trxl", [0.5] * 3, start=0.5, num_steps=128, trxl_memory_length=16, trxl_num_layers=2)
    assert "too short" not in notes(33)
    assert "window may be too short for trxl (33 steps)" in notes(100) and "rollout" not in notes(100)
    assert "raise --num-steps" in notes(200)
    make_runs("lstm", [1] * 3, start=0.5, num_steps=128)
    assert "window" in notes(200) and "rollout" not in notes(200)
    store_look_back("runs/0003", {1: 0.5, 2: 0.5, 4: 1})
    assert "too short" not in notes(200)
    store_look_back("runs/0003", {1: 0.5, 32: 0.5, 64: 1})
    assert "trxl (33 steps), as an agent here uses between 33 and 64 steps" in notes(200)


def test_large_updates_are_named_only_where_they_could_explain_a_gap():
    make_runs("ppo-1", [9] * 3, kls=[0.2] * 10)  # the best
    make_runs("lstm", [1] * 3, kls=[0.04] * 6 + [5] * 4)  # a few spikes
    make_runs("mamba", [1] * 3)  # not logged
    make_runs("ppo-4", [1] * 3, kls=[0.2] * 10, config={"script": "maml"})
    assert "too high" not in " ".join(cautions(comparison()))
    make_runs("gru", [1] * 2, kls=[0.1] * 5 + [None] * 5)
    make_runs("gru", [1], first_seed=3, kls=[0.04] * 10)
    assert "may be too high for gru (0.08), whose approx_kl is over 0.05." in " ".join(cautions(comparison()))


@pytest.mark.parametrize(("mlp", "envs", "named"), [(9, 16, True), (9, 24, False), (3, 16, False)])
def test_narrow_minibatches_are_named_only_where_the_mlp_leads(mlp, envs, named):
    for architecture, final in {"ppo-1": mlp, "ppo-4": 2, "lstm": 1, "gru": 5}.items():
        make_runs(architecture, [final] * 3, num_envs=envs, num_minibatches=8)
    notes = [note for note in cautions(comparison()) if "minibatches may favour" in note]
    assert len(notes) == named
    assert all("favour ppo-1," in note and "Those of lstm and gru hold" in note for note in notes)


def test_only_a_whole_look_back_of_the_last_step_is_shown():
    make_runs("lstm", [1] * 3)
    store_look_back("runs/0000", {1: 0.5, 2: 0.6, 4: 0.98})
    store_look_back("runs/0001", {1: 0.5}, step=500)
    store_look_back("runs/0002", {})
    report.main(["runs"])
    assert "lstm, seed 1: 4 steps give 96% of what the whole history adds" in markdown()
    assert "seed 2" not in markdown() and "seed 3" not in markdown()
    assert len(list(Path("runs/report/figures").glob("*-look-back.png"))) == 1


def test_stored_advice_is_at_the_top(capsys):
    Path("runs/report").mkdir(parents=True)
    stored = Path("runs/report/advice.json")
    stored.write_text(json.dumps({"sentences": ["Use gru."], "command": "train '<b>```'", "best": "gru"}))
    report.publish(Path("runs"), quiet=True)
    assert markdown().split("\n\n")[1:3] == ["> Use gru.", "````\ntrain '<b>```'\n````"]
    assert "<pre><code>train &#x27;&lt;b&gt;" in Path("runs/report/index.html").read_text("utf-8")
    assert capsys.readouterr().out == ""
    stored.write_text("{")
    report.publish(Path("runs"))
    assert "The stored advice is not shown" in markdown()
