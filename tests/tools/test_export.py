"""scripts/export.py on made-up runs."""

import json
from pathlib import Path

import numpy as np
import pytest
from made_up_runs import make_run, make_runs, results

from rightnet.stored.runs import read_run
from rightnet.tools.report import command as report
from rightnet.tools.report import export


def files(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


@pytest.mark.parametrize("rows", [10, 5000])
def test_a_copy_is_small_and_has_the_same_curve(rows):
    run = make_run("runs/a/b", final=321.0, rows=rows, total_timesteps=10**6)
    (run / "checkpoint.pt").write_bytes(b"weights")
    before = files("runs")
    assert export.main(["runs", "out"]) == 0
    assert files("runs") == before
    copy = files("out")
    assert copy.keys() == {"a/b/config.json", "a/b/summary.json", "a/b/metrics.jsonl"}
    assert len(copy["a/b/metrics.jsonl"]) < 10_000
    np.testing.assert_allclose(read_run(Path("out/a/b")).curve, read_run(run).curve, rtol=1e-4)


def test_a_copy_keeps_the_median_kl():
    make_run("runs/a", rows=301, kls=[n**2 / 1000 for n in range(301)])
    export.main(["runs", "out"])
    assert read_run(Path("out/a")).update_kl == 22.5


def test_a_copy_gives_the_same_report_and_keeps_the_tuning_apart():
    make_runs("ppo-1", [1, 2, 6], rows=300)
    make_runs("lstm", [100, 101, 102], rows=300)
    make_run("runs/rate-tuning/lstm", final=7.0, seed=1001)
    export.main(["runs", "out"])
    for folder in ("runs", "out", "out/rate-tuning"):
        report.main([folder])
    assert results("out") == results("runs")
    assert [row["by_seed"] for row in results("out/rate-tuning")] == ["seed 1001: 7"]


def test_a_second_export_adds_to_the_first(capsys):
    for source, seed in (("first", 1), ("second", 2)):
        make_run(f"{source}/{seed}", seed=seed)
        Path(source, "sweep.json").write_text(json.dumps({source: seed}))
        assert export.main([source, "out"]) == 0
    before = files("out")
    assert json.loads(before["sweep.json"]) == {"first": 1, "second": 2}
    assert export.main(["first", "out"]) == 0
    assert files("out") == before
    assert capsys.readouterr().out.splitlines()[-1] == "Runs copied into out: 0. There already: 1."


def test_another_run_of_the_same_name_is_not_replaced(capsys):
    make_run("runs/a", final=1.0)
    make_run("runs/b")
    make_run("out/a", final=2.0)
    before = files("out/a")
    assert export.main(["runs", "out"]) == 1
    assert files("out/a") == before
    assert Path("out/b/summary.json").exists()
    assert "holds something else" in capsys.readouterr().err


def test_unfinished_runs_are_named_and_left(capsys):
    make_run("runs/done")
    make_run("runs/cut", summary={"status": "interrupted"})
    assert export.main(["runs", "out"]) == 0
    assert [path.name for path in Path("out").iterdir()] == ["done"]
    assert "unfinished: interrupted" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [(["runs", "runs/copy"], "is within runs"), (["absent", "out"], "no finished runs"), (["runs", "file"], "written")],
)
def test_bad_folders_are_refused(words, message):
    make_run("runs/a")
    Path("file").touch()
    with pytest.raises(SystemExit, match=message):
        export.main(words)
