"""The speed benchmark: its arithmetic on made-up records, its fairness, and its processes. No timing is asserted."""

import json
import os
import signal
import sys
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from scripts import cli, speed, speed_child, speed_clock, speed_peers, speed_report
from scripts.speed_cases import GROUPS, Case, Group, Job, jobs_of, on_cartpole, with_flags

OURS, PEER = Job("ours", "ppo", ""), Job("peer", "ppo", "", peer="PPO")
WITH_PEERS = {
    f"{name}-{case.job.name}": case for name in ("cartpole", "breakout", "dqn", "sac") for case in GROUPS[name].cases
}
settings = cache(speed.resolve_args)


def record(job, durations, repeat=0, threads=1, peaks=None, **fields):
    """Iterations of 100 steps, after a start-up of 7 seconds."""
    seconds = 7 + np.cumsum([0, *durations], dtype=float)
    peaks = peaks or [0.5] * len(seconds)
    marks = [{"step": 100 * (n + 1), "seconds": s, "peak_rss_gb": gb} for n, (s, gb) in enumerate(zip(seconds, peaks))]
    about = {"name": job.name, "peer": job.peer, "repeat": repeat, "threads": threads}
    return about | {"marks": marks, "peak_gpu_gb": None} | fields


# Arithmetic


@pytest.mark.parametrize("floor, verdict", [(4, "4× met"), (4.1, "4.1× **missed**"), (None, "–")])
def test_the_ratio_of_the_medians_decides_the_floor(floor, verdict):
    records = [record(OURS, [seconds], repeat) for repeat, seconds in enumerate([0.5, 1, 0.125])]
    row = speed_report.comparison_row(Case(OURS, PEER, floor), [*records, record(PEER, [2])])
    assert (row["Steps/s"], row["Its steps/s"]) == ("200 (100–800)", "50")
    assert (row["Ratio"], row["Floor"]) == ("4.00×", verdict)


def test_equal_steps_leave_out_what_only_the_faster_side_reached():
    row = speed_report.comparison_row(Case(OURS, PEER), [record(OURS, [1, 0.25, 0.25]), record(PEER, [2])])
    assert (row["Ratio"], row["On equal steps"]) == ("4.00×", "2.00×")


def test_start_up_is_apart_and_the_unmeasured_is_left_out():
    row = speed_report.detail_row(OURS, [record(OURS, [1, 1])])
    assert (row["Steps/s"], row["Start-up, s"]) == ("100", "7.0")
    assert "GPU" not in speed_report.table([row])


def test_growth_is_a_ratio_of_time_per_step_and_of_memory():
    grown = with_flags(OURS, "--num-envs 160")
    base = record(OURS, [1], peaks=[0.4, 0.4], idle_rss_gb=0.3)
    row = speed_report.growth_row(Case(grown, OURS), [base, record(grown, [1.5], peaks=[1, 1.2], idle_rss_gb=0.3)])
    assert (row["Time per step"], row["Peak memory"], row["Memory added by training"]) == ("1.50×", "3.00×", "9.00×")


def test_a_long_run_shows_its_memory_early_and_late():
    row = speed_report.long_run_row(Case(OURS), [record(OURS, [1] * 10, peaks=list(range(11)))])
    assert (row["Early: step"], row["Early: peak GB"], row["Late: peak GB"]) == ("200", "1.000", "10.000")


@pytest.mark.parametrize("args, update", [({"num_steps": 25}, 0.5), ({"train_frequency": 4}, 0.02)])
def test_shares_of_time(args, update):
    means = {"metrics/inference_latency": 0.01, "metrics/training_time_per_update": update}
    rows = [{"global_step": 100, "metrics/train_seconds": 60}]
    rows += [{"global_step": 100 + 100 * n, "metrics/train_seconds": 60 + n} | means for n in (1, 2)]
    expected = {"latency_ms": 10, "acting_share": 0.25, "update_share": 0.5, "environment_share": 0.25}
    assert speed_child.split_time(rows, args | {"num_envs": 4}) == pytest.approx(expected)


def test_the_clock_skips_the_warm_up_and_times_whole_iterations(monkeypatch):
    clock = speed_clock.Clock(launched=0, warm_up=2, seconds=3, device="cpu")
    monkeypatch.setattr(clock, "now", iter([10, 12, 14]).__next__)
    for step in (1, 2, 3):
        clock.tick(step)
    with pytest.raises(speed_clock.TimeIsUp):
        clock.tick(4)
    assert [mark["step"] for mark in clock.marks] == [2, 3, 4]


# Fairness


@pytest.mark.parametrize("best", [1, 8])
def test_sides_take_turns_and_the_peer_keeps_its_better_thread_count(monkeypatch, best):
    def measure(job, device, threads):
        made_up = record(job, [1 if threads == best else 2], threads=threads)
        return {name: value for name, value in made_up.items() if name != "repeat"}

    monkeypatch.setattr(speed, "measure", measure)
    monkeypatch.setattr(speed.load_script("ppo"), "usable_cores", lambda: 8)
    options = SimpleNamespace(repeats=2, seconds=None, device="cpu")
    records = list(speed.measure_group("group", Group("", [Case(OURS, PEER)]), options))
    turns = [(record["name"], record["threads"]) for record in records]
    assert turns == [("ours", None), ("peer", 1), ("peer", 8), ("ours", None), ("peer", best)]
    assert [record["threads"] for record in speed_report.counted(PEER, records)] == [best, best]


@pytest.mark.parametrize("case", WITH_PEERS.values(), ids=WITH_PEERS)
def test_a_peer_is_given_our_settings(case):
    ours, theirs = settings(case.job), settings(case.baseline)
    for name in ours.keys() & theirs.keys() - {"exp_name", "rnn_type", "threads"}:  # a peer tries several threads
        assert ours[name] == theirs[name], name


@pytest.mark.parametrize("name", ["cartpole-ppo-1", "cartpole-lstm", "breakout-ppo-4", "dqn-dqn", "sac-sac"])
def test_a_peer_does_our_work_with_our_network(name):
    on_atari = name.startswith(("breakout", "dqn"))
    pytest.importorskip("cv2" if on_atari else "sb3_contrib")
    job = with_flags(WITH_PEERS[name].baseline, "--num-envs 2 --hidden-dim 16 --device cpu")
    script = speed.load_script(job.script)
    args = script.parse_args(job.flags.split())
    envs = script.set_up(args)
    envs.vector.close()
    model = speed_peers.PEERS[job.peer](args)
    assert speed_peers.count_parameters(model) == sum(p.numel() for p in script.Agent(args, envs).parameters())
    assert [sorted(model.observation_space.shape)] == [sorted(shape) for shape in envs.shapes.values()]
    if job.peer in ("DQN", "SAC"):
        assert model.train_freq.frequency * model.n_envs / model.gradient_steps == args.train_frequency
        assert model.batch_size == args.batch_size
    else:
        work = (model.n_envs, model.n_steps, model.n_epochs, model.n_envs * model.n_steps / model.batch_size)
        assert work == (args.num_envs, args.num_steps, args.update_epochs, args.num_minibatches)
    if on_atari:
        ale = model.env.get_attr("unwrapped")[0].ale
        model.env.reset()
        before = ale.getFrameNumber()
        model.env.step(np.zeros(args.num_envs, int))
        assert (ale.getFrameNumber() - before, ale.getFloat("repeat_action_probability")) == (4, 0.25)
    else:
        assert getattr(model.env, "norm_obs", False) == args.norm_obs
        assert getattr(model.env, "norm_reward", False) == args.norm_reward


@pytest.mark.parametrize("name", GROUPS)
def test_jobs_have_names_of_their_own_and_flags_that_their_scripts_take(name):
    jobs = jobs_of(GROUPS[name])
    assert len({job.name for job in jobs}) == len(jobs)
    for job in jobs:
        known = {field.name for field in fields(speed.load_script(job.script).Args)}
        assert {word[2:].replace("-", "_") for word in job.flags.split() if word.startswith("--")} <= known


# The command


def test_only_the_tool_itself_is_a_command():
    assert [name for name in cli.find_tools() if name.startswith("speed")] == ["speed"]


@pytest.mark.parametrize(
    "argv, message",
    [
        ("pong", "there is no group pong: choose from cartpole"),
        ("growth --only nothing", "--only nothing matches no case"),
        ("growth --repeats 0", "at least 1"),
        ("growth --seconds nan", "give a number of seconds"),
        ("growth --device tpu", "--device tpu is not available"),
        ("growth --json .", "--json . cannot be written"),
        ("cartpole", "the peers need sb3_contrib: in rightnet's checkout, pip install -e '.[speed]'"),
    ],
)
def test_bad_input_is_explained(argv, message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "sb3_contrib", None)
    with pytest.raises(SystemExit) as stop:
        speed.main(argv.split())
    assert message in f"{stop.value} {capsys.readouterr().err}"


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_keeps_the_records_and_ends_the_child(number, tmp_path, monkeypatch, capsys):
    """The first child fails. The second notes its id, signals this process, and would then sleep."""
    (tmp_path / "child.py").write_text(f"""
import os, pathlib, sys, time
note = pathlib.Path({str(tmp_path / "pid")!r})
first = not note.exists()
note.write_text(str(os.getpid()))
if first:
    sys.exit("error: no luck")
time.sleep(0.3)
os.kill({os.getpid()}, {int(number)})
time.sleep(60)
""")
    monkeypatch.setattr(speed, "CHILD", tmp_path / "child.py")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    try:
        assert speed.main(["growth", "--json", "speed.json"]) == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert [record["error"] for record in json.loads(Path("speed.json").read_text())["records"]] == ["error: no luck"]
    assert "failed**: error: no luck" in capsys.readouterr().out
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_real_run_goes_on_after_a_failure(monkeypatch, capsys):
    tiny = replace(with_flags(on_cartpole("ppo-1"), "--num-envs 2 --num-steps 8"), name="tiny")
    broken, peer = Job("broken", "ppo", "--gamma 2"), replace(tiny, name="peer", peer="PPO")
    monkeypatch.setitem(GROUPS, "tiny", Group("Tiny", [Case(broken, peer, 2), Case(tiny, peer, 0)]))
    monkeypatch.setattr(speed.load_script("ppo"), "usable_cores", lambda: 1)
    assert speed.main(["tiny", "--repeats", "1", "--seconds", "0", "--json", "speed.json"]) == 1
    failure, theirs, ours = json.loads(Path("speed.json").read_text())["records"]
    assert "--gamma 2.0 is out of range" in failure["error"]
    for side in (ours, theirs):
        assert [mark["step"] for mark in side["marks"]] == [16, 32]
    assert ours["parameters"] == theirs["parameters"]
    report = capsys.readouterr().out
    for text in ("2× not measured", "0× met", "**broken failed**", "Hardware:", "stable-baselines3"):
        assert text in report
