"""What a report writes for a paper, and what it says of unequal kernels."""

from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from made_up_runs import make_run, make_runs, markdown, results, write_report

from rightnet.stored.runs import read_run
from rightnet.tools.report.advice import on_kernels
from rightnet.tools.report.figures import view_of
from rightnet.tools.report.paper import escape_latex

EDITED = {"digest": "a" * 16, "edited": True}


def test_the_files_are_written_when_asked_for_and_then_kept_current():
    make_runs("gru", [1, 2, 3, 4, 10, 20, 30, 100])
    write_report()
    assert not Path("runs/report/paper").exists()
    assert float(results()[0]["iqm"]) == pytest.approx((3 + 4 + 10 + 20) / 4)
    write_report("runs", "--paper")
    paper = Path("runs/report/paper")
    (pdf,), (svg,), (table,) = (paper.glob(end) for end in ("*-curves.pdf", "*-curves.svg", "*-returns.tex"))
    assert pdf.read_bytes().startswith(b"%PDF") and b"/Type3" not in pdf.read_bytes()  # which journals refuse
    assert ElementTree.parse(svg).getroot().tag.endswith("svg")
    assert r"Final return (95\% interval)" in table.read_text() and "lstm" not in table.read_text()
    make_runs("lstm", [1, 2, 3])
    write_report()
    assert "\nlstm & 2.00 (" in table.read_text()
    assert table.read_text().startswith(r"\begin{tabular}{lrr")


@pytest.mark.parametrize(("start", "final", "lowest"), [(-7000, -800, -880), (-2000, -800, -2000), (20, 500, 20)])
def test_only_huge_early_costs_are_cut_from_the_curves(start, final, lowest):
    run = read_run(make_run("run", start=start, final=final, rows=100, climb=0.05))
    assert view_of([run]) == pytest.approx((lowest, final))


@pytest.mark.parametrize(
    ("text", "latex"),
    [
        ("my_core:A&B 5% #1 $", r"my\_core:A\&B 5\% \#1 \$"),
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("ppo-1 --flag", "ppo-1 -{}-flag"),
        ("-3.5 (-4 to 1e-05)", "$-$3.5 ($-$4 to 1e-05)"),
    ],
)
def test_a_name_stays_text_in_latex(text, latex):
    assert escape_latex(text) == latex


def test_neither_a_twentieth_of_the_time_nor_the_folder_of_an_edited_script_is_a_finding():
    make_runs("gru", [100, 101, 103], seconds=63)
    make_runs("lstm", [100, 101, 102], seconds=60, config={"git_commit": None, "source": EDITED})
    write_report()
    assert "is gru itself" in markdown() and "(edited" in markdown() and "differ in their software" not in markdown()


def test_a_comparison_of_costs_names_those_that_had_no_kernel():
    gru = SimpleNamespace(script="ppo_lstm", backend="numba+fused, native")
    own = SimpleNamespace(script="ppo_core", backend="torch, native")
    assert "overstate the cost of mine:Core," in on_kernels({"gru": gru, "mine:Core": own})
    assert not on_kernels({"gru": gru, "lstm": gru}) and not on_kernels({"mine:Core": own, "mine:Other": own})
