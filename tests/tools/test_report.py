"""scripts/report.py on made-up and on stored runs."""

import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from made_up_runs import SCRIPTS, STORED, make_run, make_runs, markdown, results, write_report
from matplotlib.backends.backend_agg import FigureCanvasAgg
from platforms import needs_links

from rightnet.stored import runs as report_runs
from rightnet.tools.report import command as report
from rightnet.tools.report import export
from rightnet.tools.report import figures as report_figures
from rightnet.tools.report.across import common_ground
from rightnet.tools.report.caveats import caveats
from rightnet.tools.report.document import number
from rightnet.tools.report.groups import compare
from rightnet.tools.report.published import published_for


def comparisons(pool_machines=False):
    return compare(report_runs.read_runs(Path("runs"))[0], pool_machines, [])


class Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(Path("runs/report/index.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_figures_of_a_task(capsys):
    make_runs("ppo-1", [1, 2, 6], seconds=30)
    make_runs("lstm", [100, 101, 102], seconds=120, summary={"gpu_allocated_gb": 0.25, "gpu_reserved_gb": 0.5})
    report.main(["runs"])
    memoryless, lstm = results()
    columns = ("seeds", "final_return", "ci95_low", "ci95_high", "train_minutes")
    margin = 4.302653 * (7 / 3) ** 0.5  # Student's t for three seeds, whose variance is 7
    assert [float(memoryless[name]) for name in columns] == pytest.approx([3, 3, 3 - margin, 3 + margin, 0.5])
    assert (memoryless["gpu_allocated_gb"], lstm["gpu_allocated_gb"], lstm["gpu_reserved_gb"]) == ("", "0.25", "0.5")
    assert "| ppo-1 | 3.00 (-3.57 to 9.57) | 3 | 1.00 / 2.00 / 6.00 |" in markdown()
    assert "success_rate" not in lstm and "Success rate" not in markdown()
    assert "The task needs memory" in capsys.readouterr().out
    figures = re.findall(r"\]\((figures/.*)\)", markdown())
    assert [Path("runs/report", name).read_bytes()[:4] for name in figures] == [b"\x89PNG"] * 2
    links = [value for name, value in Page().attributes if name in ("src", "href")]
    assert links
    assert all(link.startswith(("data:image/png", "#")) for link in links)


def test_the_stored_runs_are_reported():
    shutil.copytree(STORED.parent, "runs")
    stored = [json.loads(path.read_text()) for path in Path("runs").glob("*/summary.json")]
    write_report()
    finished = [summary["final_return"] for summary in stored if summary["status"] == "finished"]
    assert sorted(float(row["final_return"]) for row in results()) == sorted(finished)
    assert "damaged" not in markdown()


@pytest.mark.parametrize(
    ("other", "labels"),
    [
        ({"learning_rate": 0.5}, ["lstm (learning_rate 0.001)", "lstm (learning_rate 0.5)"]),
        ({"exp_name": "mine"}, ["lstm (exp_name ppo_lstm)", "lstm (exp_name mine)"]),
        ({"config": {"backend": {"network": "torch"}}}, 2),
        ({"config": {"backend": {"network": "renamed"}, "source": {"digest": "newer", "edited": False}}}, ["lstm"]),
        ({"config": {"hardware": {"cpu": "M3"}}}, 2),
        ({"config": {"earlier_starts": [{"hardware": {"cpu": "M3"}}]}}, 2),
        ({"track": True, "save_interval": 7, "a_later_flag": None}, ["lstm"]),
        ({"norm_images": False}, ["lstm"]),
        ({"observe_reward": True}, ["lstm", "lstm with the last reward"]),
        ({"norm_images": True}, ["lstm (norm_images False)", "lstm (norm_images True)"]),
    ],
)
def test_only_runs_that_are_alike_are_averaged(other, labels):
    make_runs("lstm", [1, 2])
    make_runs("lstm", [10, 20], first_seed=3, **other)
    (comparison,) = comparisons()
    found = [entry.label for entry in comparison.entries]
    assert (len(set(found)) if isinstance(labels, int) else found) == labels
    assert [entry.final_return.value for entry in comparison.entries] == ([1.5, 15] if len(found) == 2 else [8.25])


@pytest.mark.parametrize("other", [{"masked_indices": [1]}, {"total_timesteps": 2000}, {"env_kwargs": '{"a": 1}'}])
def test_another_task_or_budget_is_another_comparison(other):
    make_runs("lstm", [1])
    make_runs("gru", [1], **other)
    assert len({comparison.title for comparison in comparisons()}) == 2


def test_one_task_spelt_two_ways_is_one():
    make_runs("lstm", [1], masked_indices=[3, 1], env_kwargs='{"a": 1, "b": 2}')
    make_runs("gru", [1], masked_indices=[1, 3], env_kwargs='{"b":2,"a":1}')
    assert [comparison.task for comparison in comparisons()] == ["CartPole-v1 (a 1, b 2, masked 1,3)"]


def test_pooled_machines_are_named_and_their_times_kept_apart():
    make_runs("lstm", [1, 2], seconds=60)
    make_runs("lstm", [6], first_seed=3, seconds=6000, config={"hardware": {"cpu": "M3"}})
    assert any("--pool-machines" in caveat for caveat in caveats(comparisons()[0]))
    write_report("runs", "--pool-machines")
    assert [(row["final_return"], row["train_minutes"]) for row in results()] == [("3.0", "1.0")]
    assert re.search("lstm pools its returns over .*M3", markdown())


def test_other_threads_are_named_and_their_times_kept_apart():
    make_runs("lstm", [1, 2], seconds=60)
    make_runs("lstm", [6], first_seed=3, seconds=6, config={"threads": 8})
    (comparison,) = comparisons()
    assert [(len(entry.runs), entry.minutes) for entry in comparison.entries] == [(3, 1)]
    assert any("threads 8" in caveat for caveat in caveats(comparison))


def test_unequal_terms_are_pointed_out():
    make_runs("lstm", [1], summary={"parameters": 1000, "max_logprob_drift": 0.3})
    make_runs("lstm", [1], first_seed=2, summary={"parameters": 1000}, config={"git_commit": "abc"})
    make_runs("ppo-4", [1], gamma=0.5, summary={"parameters": 2000})
    notes = " ".join(caveats(comparisons()[0]))
    for expected in (
        "architecture: gamma.",
        "from 1,000 to 2,000",
        "(commit)",
        "episodes, so",
        "logprob_drift reached 0.3",
    ):
        assert expected in notes


DAMAGE = {
    "unfinished: it is still running": lambda run: (run / "summary.json").unlink(),
    "config.json cannot be read": lambda run: (run / "config.json").unlink(),
    "metrics.jsonl cannot be read": lambda run: (run / "metrics.jsonl").unlink(),
    "damaged: summary.json": lambda run: (run / "summary.json").write_text('{"status": "fini'),
    "damaged: config.json": lambda run: (run / "config.json").write_text("[1]"),
    "damaged: metrics.jsonl": lambda run: (run / "metrics.jsonl").write_bytes(b"\xff\x00\n"),
    "lacks some of the run": lambda run: (run / "metrics.jsonl").write_text(""),
    "out of order": lambda run: (run / "metrics.jsonl").write_text((run / "metrics.jsonl").read_text() * 2),
}
ODD = {
    "unfinished: interrupted at step 1,000": {"summary": {"status": "interrupted"}},
    "failed at step 1,000: it blew up": {"summary": {"status": "failed", "error": "it blew up"}},
    "no episode ended": {"summary": {"final_return": None}},
    "damaged: summary.json: JSON is malformed": {"summary": {"final_return": float("nan")}},
    "damaged: summary.json: Expected": {"summary": {"sps": "fast"}},
    "its format, 99, is newer": {"config": {"format_version": 99}},
    "damaged: the args": {"env_kwargs": "[1"},
    "repeats seed 1": {"seed": 1},
}


def test_bad_runs_are_listed_and_left_out():
    make_runs("lstm", [5])
    for place, harm in enumerate(DAMAGE.values()):
        harm(make_run(f"runs/bad/{place}", final=1000, seed=9))
    for place, options in enumerate(ODD.values(), len(DAMAGE)):
        make_run(f"runs/bad/{place}", final=1000, **{"seed": 9} | options)
    write_report()
    assert [(row["seeds"], row["final_return"]) for row in results()] == [("1", "5.0")]
    for place, reason in enumerate(DAMAGE | ODD):
        assert re.search(rf"\| bad/{place} \| .*{reason}", markdown())


def edit_lines(run, edit):
    lines = (run / "metrics.jsonl").read_bytes().splitlines()
    (run / "metrics.jsonl").write_bytes(b"\n".join(edit(lines)))


@pytest.mark.parametrize("place", [0, 4, 9])
@pytest.mark.parametrize("damage", [b'{"global_step": 5', b"\x00\xff", b"[1]"])
def test_a_damaged_line_is_passed_over_and_mentioned(place, damage):
    edit_lines(make_run("runs/a", final=9.0), lambda lines: [*lines[:place], damage, *lines[place + 1 :]])
    (comparison,) = comparisons()
    assert comparison.runs[0].curve.returns.tolist() == [n for n in range(10) if n != place]
    assert any("damaged lines in the metrics.jsonl of a" in caveat for caveat in caveats(comparison))


def test_metrics_that_stop_early_in_a_damaged_line_are_not_whole():
    edit_lines(make_run("runs/a"), lambda lines: [*lines[:7], b'{"glo'])
    assert not comparisons()


def test_a_runs_earlier_states_are_no_runs():
    for name, seed in (("a", 1), ("a/before-500", 2), ("a/before-undo-900", 3), ("before-tuning/b", 4)):
        make_run(f"runs/{name}", seed=seed)
    runs, left_out = report_runs.read_runs(Path("runs"))
    assert ([run.seed for run in runs], left_out) == ([1, 4], [])
    assert [run.seed for run in report_runs.read_runs(Path("runs/a/before-500"))[0]] == [2]


def log_success(run, *tail):
    """Give the last rows, which have 100 steps each, these episode lengths and success rates. The rest all fail."""
    tags = [
        {"charts/episodic_length": x, "charts/is_success": rate} for x, rate in [(1, 0)] * (10 - len(tail)) + [*tail]
    ]
    edit_lines(run, lambda lines: [json.dumps(json.loads(x) | more).encode() for x, more in zip(lines, tags)])


def test_the_success_rate_is_that_of_the_last_hundred_episodes():
    log_success(make_run("runs/a", seed=1), (1.25, 0.25), (5, 1))  # 20 of 80 episodes, and then 20 of 20
    log_success(make_run("runs/b", seed=2), (1, 0.8))
    log_success(make_run("runs/c", "gru", seed=1), (1, 1))
    make_run("runs/d", "gru", seed=2)
    export.main(["runs", "copy"])
    for folder in ("runs", "copy"):
        write_report(folder)
        lstm, gru = results(folder)
        assert (float(lstm["success_rate"]), gru["success_rate"]) == (pytest.approx(0.6), "")
        assert "| 0.600 (too few seeds) |" in markdown(folder)
        assert "gru has no success rate" in markdown(folder)


def test_files_that_an_editor_saved_are_read():
    for path in make_run("runs/a", final=7).iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert comparisons()[0].entries[0].final_return.value == 7


@needs_links
def test_links_are_followed_once_and_tuning_runs_are_not_reported():
    make_run("elsewhere/a", seed=1)
    make_run("runs/rate-tuning/b", seed=2)
    Path("runs/link").symlink_to("../elsewhere")
    Path("runs/loop").symlink_to(".")
    runs, left_out = report_runs.read_runs(Path("runs"))
    assert ([run.seed for run in runs], [folder.name for folder, _ in left_out]) == ([1], ["rate-tuning"])
    assert [run.seed for run in report_runs.read_runs(Path("runs/rate-tuning"))[0]] == [2]


def test_a_folder_without_runs_is_refused_and_one_without_good_runs_is_not():
    Path("runs").mkdir()
    for folder, message in (("nowhere", "is no folder"), ("runs", "holds no run folders")):
        with pytest.raises(SystemExit, match=message):
            write_report(folder)
    make_run("runs/a", summary={"status": "failed"})
    write_report()
    assert results() == []
    assert "| a | failed" in markdown()


def test_a_new_report_drops_old_figures_but_not_the_users():
    make_runs("lstm", [1])
    write_report()
    Path("runs/report/figures/mine.png").touch()
    shutil.rmtree("runs/0000")
    make_run("runs/other", gym_id="Other-v0")
    write_report()
    names = {path.stem for path in Path("runs/report/figures").iterdir()}
    assert names == {"mine", "task-Other-v0-1000-curves", "task-Other-v0-1000-cost"}


def test_users_names_stay_text():
    name = '=1+1|<script>alert("x")</script>$\\frac$ ../../[a](b) 迷路'
    make_runs("lstm", [1], gym_id=name, exp_name="<img src=x onerror=y>")
    make_runs("lstm", [1], gym_id=name, config={"script": "@cmd\n# head"})
    make_run("runs/<b>\udcff", summary={"status": "failed", "error": "</table><script>"})
    report.main(["runs"])
    page = Page()
    assert name in page.text
    assert not {"script", "b"} & page.tags
    assert not {"onerror"} & {attribute for attribute, _ in page.attributes}
    assert {row["gym_id"] for row in results()} == {f"'{name}"}
    assert results()[1]["architecture"] == "'@cmd\\n# head"
    assert not re.search(r"<|[^\\]\]\(b|1\|&|^# head", markdown(), re.MULTILINE)
    assert {path.parent for path in Path().rglob("*.png")} == {Path("runs/report/figures")}


def test_a_long_curve_is_averaged_over_stretches():
    curve = report_runs.read_run(make_run("run", final=999, rows=1000)).curve  # the return is the step less 1
    assert len(curve.steps) == 101
    assert (curve.returns[0], curve.returns[2], curve.returns[-1]) == pytest.approx((0, 14.5, 994.5))
    np.testing.assert_allclose(curve.seconds, 0.06 * curve.steps)


def test_curves_against_time_stop_where_the_shortest_run_does():
    make_runs("lstm", [90], seconds=10, climb=1)
    make_runs("lstm", [90], seconds=20, first_seed=2, climb=1)
    times, returns = report_figures.align(comparisons()[0].runs, "seconds")
    assert (times[0], times[-1], *returns[:, -1]) == pytest.approx((2, 10, 90, 40))


@pytest.mark.parametrize("rates", [[1e-3], [1e-3, 2e-3, 3e-3]])
def test_each_architecture_has_its_own_colour_and_the_legend_covers_nothing(rates):
    for architecture in SCRIPTS:
        for rate in rates:
            make_runs(architecture, [1], learning_rate=rate)
    entries = comparisons()[0].entries
    with report_figures.drawing():
        figure = report_figures.learning_curves("title", entries)
        renderer = FigureCanvasAgg(figure).get_renderer()
        legend = figure.legends[0].get_window_extent(renderer)
        assert not any(legend.overlaps(axes.get_tightbbox(renderer)) for axes in figure.axes)
    assert 0 <= legend.x0 < legend.x1 <= figure.bbox.x1
    looks = [(line.get_color(), line.get_marker(), line.get_markerfacecolor()) for line in figure.axes[0].lines]
    assert len(set(looks)) == len(entries)
    assert len({colour for colour, *_ in looks[:: len(rates)]}) == len(SCRIPTS)


def test_scores_across_tasks():
    """Scaled, gru has 0.5 and 0.5 on A and 1 and 1 on B; lstm has 1 and 1, and then 0.2 and 0.2."""
    for task, start, gru, lstm in (("A-v0", 0, 50, 100), ("B-v0", -200, -100, -180)):
        make_runs("gru", [gru] * 2, gym_id=task, start=start)
        make_runs("lstm", [lstm] * 2, gym_id=task, start=start)
    make_runs("mamba", [1e6] * 2, gym_id="A-v0")
    report.main(["runs"])
    assert "| lstm | 0.600 (too few seeds) |\n| gru | 0.750 (too few seeds) |" in markdown()
    assert "| lstm | – | 0.50 (too few seeds) |" in markdown()
    assert "on each task: mamba." in markdown()


def test_across_tasks_a_task_counts_once_and_only_if_something_learned():
    for architecture in ("gru", "lstm"):
        make_runs(architecture, [0.45, 0.5, 0.56], gym_id="C-v0", start=0.5)
    for task, steps in (("A-v0", 2000), ("A-v0", 1000), ("B-v0", 1000)):
        for architecture in ("gru", "lstm"):
            make_runs(architecture, [1], gym_id=task, total_timesteps=steps)
    assert sorted((task.task, task.steps) for task in common_ground(comparisons())[1]) == [
        ("A-v0", 2000),
        ("B-v0", 1000),
    ]


@pytest.mark.parametrize("trained_on", [["gru"], ["gru", "lstm"]])
def test_training_the_best_for_longer_costs_the_scores_across_tasks_nothing(trained_on):
    for task in ("A-v0", "B-v0"):
        for architecture in ("gru", "lstm", "mamba"):
            make_runs(architecture, [1], gym_id=task, total_timesteps=1000)
    for architecture in trained_on:
        make_runs(architecture, [2], gym_id="A-v0", total_timesteps=3000)
    names, tasks = common_ground(comparisons())
    assert names == ["lstm", "gru", "mamba"]
    assert sorted((task.task, task.steps) for task in tasks) == [("A-v0", 1000), ("B-v0", 1000)]


def test_the_t_mazes_count_as_one_task():
    """gru has 1 on A, and 1, 0 and 0.2 on the mazes, so 0.4. lstm has 0.5 on A, and 1 on the mazes."""
    for architecture, on_a, on_mazes in (("gru", 10, [1, 0, 0.2]), ("lstm", 5, [1, 1, 1])):
        make_runs(architecture, [on_a] * 2, gym_id="A-v0")
        for length, final in zip((8, 16, 32), on_mazes):
            finals = [final] * 2 + [0.9] * (length == 8)  # a seed that ran on one length only
            make_runs(architecture, finals, gym_id="TMaze-v0", env_kwargs=f'{{"length": {length}}}')
    write_report()
    assert "Over 2 tasks" in markdown() and "| lstm | – | 0.50 (too few seeds) |" in markdown()
    assert "| lstm | 0.750 (too few seeds) |\n| gru | 0.700 (too few seeds) |" in markdown()


def test_the_steps_to_a_solution_are_the_median_of_the_seeds_that_found_it():
    for seed, (final, climb) in enumerate([(1, 0.1), (1, 0.4), (1, 0.8), (0, 1)], 1):
        make_runs("gru", [final], first_seed=seed, climb=climb, rows=101, total_timesteps=10_100)
    write_report()
    assert "| 3 of 4 | 3,100 |" in markdown()  # the 31st row is three quarters up a climb over 40


def test_popgym_is_met_by_the_best_epoch_and_its_best_model_by_ours():
    task = {"gym_id": "popgym-CountRecallEasy-v0", "rows": 4, "total_timesteps": 2 * 65_536, "climb": 1}
    make_runs("gru", [0.0], start=0.6, **task)  # 0.6 and 0.4 in the first epoch, 0.2 and 0 in the second
    make_runs("lstm", [0.3], **task)  # 0 and 0.1, then 0.2 and 0.3
    write_report()
    text = markdown().replace(" (too few seeds)", "")
    assert re.search(r"\| gru \| 0[.0]* \| 0.500 \| 0.177 \|", text)
    assert "| lstm | 0.300 | 0.250 | 0.509 (the best of 13 models) |" in text


def test_the_memory_horizon():
    for kwargs, success in (('{"length": 128}', 0.5), ("{}", 1), ('{"length": 16}', 0.75)):
        make_runs("gru", [success], gym_id="TMaze-v0", env_kwargs=kwargs, num_steps=512)
    report.main(["runs"])
    assert "| 8 | 1,000 | 512 | 1.00 |\n| 16 | 1,000 | 512 | 0.75 |\n| 128 | 1,000 | 512 | 0.50 |" in markdown()
    assert Path("runs/report/figures/memory-horizon.png").exists()


@pytest.mark.parametrize(
    ("architecture", "task", "values"),
    [
        ("ppo-1", {}, ["490"]),
        ("ppo-1", {"masked_indices": [1, 3]}, ["50"]),
        ("ppo-1", {"masked_indices": [0]}, []),
        ("gru", {}, []),
        ("gru", {"gym_id": "LunarLander-v3", "masked_indices": [2, 3, 5]}, ["205"]),
        ("ppo-4", {"gym_id": "ALE/Breakout-v5"}, ["261.9"]),
        ("ppo-4", {"gym_id": "ALE/Breakout-v5", "sticky_actions": 0}, ["414.7", "104"]),
        ("mamba2", {"gym_id": "MiniGrid-MemoryS11-v0"}, []),
        ("mamba2", {"gym_id": "MiniGrid-MemoryS11-v0", "agent_view_size": 3, "max_episode_steps": 96}, ["0.96"]),
    ],
)
def test_published_figures_need_the_same_task_and_algorithm(architecture, task, values):
    make_runs(architecture, [1], **task)
    assert [row["value"] for row in published_for(comparisons()[0].entries[0])] == values


def test_a_published_figure_comes_with_its_protocol_and_source():
    make_runs("lstm", [400], masked_indices=[1, 3])
    write_report()
    row = "| 485 (read off a plot) | CartPole-v1; 5,000,000 steps; masked | BenchNetRL: github.com/SafeRL-Lab/"
    assert row in markdown()


def test_numbers():
    values = (0, 0.5, -12.345, 99.96, 42115, 1e-5, None)
    assert list(map(number, values)) == ["0", "0.500", "-12.3", "100", "42,115", "1e-05", "–"]
