"""scripts/export.py on made-up runs."""

import json
from pathlib import Path

import numpy as np
import pytest
from made_up_runs import make_run, make_runs, markdown, results, write_report

from rightnet.stored.runs import read_run, read_runs
from rightnet.tools.report import export


def files(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def finals(folder, part=""):
    return [run.final_return for run in read_runs(Path(folder), Path(part))[0]]


@pytest.mark.parametrize("rows", [10, 5000])
def test_a_copy_is_small_and_has_the_same_curve(rows):
    run = make_run("runs/a/b", final=321.0, rows=rows, total_timesteps=10**6)
    (run / "checkpoint.pt").write_bytes(b"weights")
    make_run("runs/c", gym_id="Other-v0")
    before = files("runs")
    assert export.main(["runs", "out"]) == 0
    assert files("runs") == before
    copy = files("out")
    assert copy.keys() == {"CartPole-v1.runs.jsonl", "Other-v0.runs.jsonl"}
    assert len(copy["CartPole-v1.runs.jsonl"]) < 6000
    np.testing.assert_allclose(read_runs(Path("out"))[0][0].curve, read_run(run).curve, rtol=1e-4)


def test_packing_and_unpacking_keep_all_that_a_report_reads():
    run = make_run("runs/sweep/task/lstm-seed-1", rows=301, kls=[n**2 / 1000 for n in range(301)])
    with (run / "metrics.jsonl").open("a") as file:
        last = {"global_step": 1100, "metrics/train_seconds": 61, "charts/episodic_length": 7, "charts/is_success": 0.5}
        file.write(json.dumps(last))
    (run / "look_back.json").write_text('{"history": 3}')
    Path("runs/sweep/sweep.json").write_text('{"task/lstm": {"tuned": {"gamma": 0.9}}}')
    export.main(["runs", "out"])
    export.main(["out", "again", "--unpack"])
    assert files("again").keys() == files("runs").keys()
    for folder in ("runs", "out", "again"):
        (found,), left_out = read_runs(Path(folder))
        assert (found.folder, left_out) == (Path(folder, "sweep/task/lstm-seed-1"), [])
        assert (found.update_kl, found.episode_length, found.success_rate) == pytest.approx((22.5, 7, 0.5))
        assert (found.tuned, found.record.look_back) == (("gamma",), {"history": 3})
        assert found.record.config == json.loads((run / "config.json").read_text())


def test_a_copy_gives_the_same_report_and_keeps_its_parts_apart():
    make_runs("ppo-1", [1, 2, 6], rows=300)
    make_runs("lstm", [100, 101, 102], rows=300)
    make_run("runs/rate-tuning/lstm", final=7.0, seed=1001)
    make_runs("lstm", [55], folder="more", first_seed=11)
    make_run("more/rate-tuning/lstm", final=8.0, seed=1001)
    export.main(["runs", "out"])
    export.main(["more", "out", "--part", "further"])
    for words in (["runs"], ["out"], ["out", "--part", "further"]):
        write_report(*words)
    assert results("out") == results("runs")
    assert "| further | these runs are kept apart: see them with --part further |" in markdown("out")
    assert "seed 11: 55" in Path("out/report/further/results.csv").read_text()
    assert [finals("out", part) for part in ("rate-tuning", "further", "further/rate-tuning")] == [[7], [55], [8]]
    with pytest.raises(SystemExit, match="Its parts are: further, further/rate-tuning, rate-tuning"):
        write_report("out", "--part", "../runs")
    export.main(["out", "again", "--unpack", "--part", "further"])
    assert files("again").keys() == files("more").keys()
    assert (finals("again"), finals("again", "rate-tuning")) == ([55], [8])


def test_a_second_export_adds_to_the_first(capsys):
    for source, seed in (("first", 1), ("second", 2)):
        make_run(f"{source}/{seed}", seed=seed, final=seed)
        Path(source, "sweep.json").write_text(json.dumps({source: seed}))
        assert export.main([source, "out"]) == 0
    before = files("out")
    assert json.loads(before["sweep.json"]) == {"first": 1, "second": 2}
    assert export.main(["first", "out"]) == 0
    assert (files("out"), finals("out")) == (before, [1, 2])
    assert capsys.readouterr().out.splitlines()[-1] == "Runs copied into out: 0. There already: 1."


@pytest.mark.parametrize("first", [[], ["--unpack"]])
@pytest.mark.parametrize("second", [[], ["--unpack"]])
def test_another_run_of_the_same_name_is_not_replaced(first, second, capsys):
    make_run("other/a", final=2.0)
    export.main(["other", "out", *first])
    make_run("runs/a", final=1.0)
    make_run("runs/b", final=3.0)
    assert export.main(["runs", "out", *second]) == 1
    assert finals("out") == [2, 3]
    assert "holds something else" in capsys.readouterr().err


def test_unfinished_runs_are_named_and_left(capsys):
    make_run("runs/done", final=5)
    make_run("runs/cut", summary={"status": "interrupted"})
    assert export.main(["runs", "out"]) == 0
    assert finals("out") == [5]
    assert "unfinished: interrupted" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ('"folder":"a"', '"folder":"../a"'),
        ('"folder":"a"', '"folder":"..\\\\a"'),
        ('"folder":"a"', '"folder":"C:/a"'),
        ('"folder":"a"', '"folder":"a","part":"elsewhere"'),
        ('"steps":[100,', '"steps":['),
        ('"steps":[100,', '"steps":[999,'),
        ('"returns":[0.0,', '"returns":[NaN,'),
        ('"summary"', ""),
    ],
)
def test_a_damaged_line_costs_only_its_own_run(good, bad, capsys):
    make_run("runs/a", seed=1)
    make_run("runs/b", seed=2)
    export.main(["runs", "out"])
    path = Path("out/CartPole-v1.runs.jsonl")
    path.write_text(path.read_text().replace(good, bad, 1))
    export.main(["out", "again/here", "--unpack"])
    assert {name.rpartition("/")[0] for name in files("again")} == {"here/b"}
    assert "CartPole-v1.runs.jsonl: damaged: line 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["runs", "runs/copy"], "is within runs"),
        (["absent", "out"], "no finished runs"),
        (["runs", "file"], "written"),
        (["runs", "out", "--part", "../up"], "is no name"),
    ],
)
def test_bad_folders_are_refused(words, message):
    make_run("runs/a")
    Path("file").touch()
    with pytest.raises(SystemExit, match=message):
        export.main(words)
