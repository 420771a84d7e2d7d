"""The speed benchmark: its arithmetic on made-up records, its fairness, and its processes. No timing is asserted."""

import gc
import json
import os
import re
import signal
import sys
from dataclasses import fields, replace
from functools import cache
from pathlib import Path

import numba
import numpy as np
import pytest
from tiny_runs import ROOT

from rightnet.tools.speed import calls as speed_calls
from rightnet.tools.speed import clock as speed_clock
from rightnet.tools.speed import command as speed
from rightnet.tools.speed import launch as speed_launch
from rightnet.tools.speed import ours as speed_ours
from rightnet.tools.speed import report as speed_report
from rightnet.tools.speed import sb3 as speed_peers
from rightnet.tools.speed import turns as speed_turns
from rightnet.tools.speed.cases import (
    GROUPS,
    LEANRL_FILE,
    Case,
    Group,
    Job,
    jobs_of,
    on_cartpole,
    on_own_task,
    with_flags,
)
from rightnet.tools.speed.edits import EDITS, write_edited
from rightnet.tools.speed.launch import Setting

OURS, PEER = Job("ours", "ppo", ""), Job("peer", "ppo", "", peer="PPO")
WITH_PEERS = {
    f"{name}-{case.job.name}": case
    for name in ("cartpole", "breakout", "dqn", "sac", "jax")
    for case in GROUPS[name].cases
    if case.floor
}
settings = cache(speed_launch.resolve_args)


def write_files(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)
    return Path(folder).resolve()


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
    row = speed_report.comparison_row(Case(OURS, PEER, 3, 3), [record(OURS, [1, 0.25, 0.25]), record(PEER, [2])])
    assert (row["Ratio"], row["Equal steps"], row["On equal steps"]) == ("4.00×", "100", "2.00×")
    assert (row["Floor"], row["Aim"]) == ("3× **missed**", "3× not reached")


def test_equal_steps_hold_beside_a_peer_that_marks_only_its_end():
    whole = record(PEER, [1, 7])
    del whole["marks"][1]
    row = speed_report.comparison_row(Case(OURS, PEER), [record(OURS, [1.5, 0.5, 9]), whole])
    assert (row["Equal steps"], row["On equal steps"]) == ("200", "4.00×")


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
    assert speed_ours.split_time(rows, args | {"num_envs": 4}) == pytest.approx(expected)


@pytest.mark.parametrize("seconds, limit", [(3, None), (3, 9), (99, 2)])
def test_the_clock_skips_the_warm_up_and_times_whole_iterations(monkeypatch, seconds, limit):
    clock = speed_clock.Clock(launched=0, warm_up=2, seconds=seconds, device="cpu", limit=limit)
    monkeypatch.setattr(clock, "now", iter([10, 12, 14]).__next__)
    for step in (1, 2, 3):
        clock.tick(step)
    with pytest.raises(speed_clock.TimeIsUp):
        clock.tick(4)
    assert [mark["step"] for mark in clock.marks] == [2, 3, 4]


# Fairness


@pytest.mark.parametrize("best", [1, 8])
def test_sides_take_turns_and_the_peer_keeps_its_better_thread_count(monkeypatch, best):
    def measure(job, setting, threads):
        made_up = record(job, [1 if threads == best else 2], threads=threads)
        return {name: value for name, value in made_up.items() if name != "repeat"}

    monkeypatch.setattr(speed, "measure", measure)
    monkeypatch.setattr(speed.load_script("ppo"), "usable_cores", lambda: 8)
    options = speed.make_parser().parse_args(["--repeats", "2"])
    records = list(speed.measure_group("group", Group("", [Case(OURS, PEER)]), options))
    turns = [(record["name"], record["threads"]) for record in records]
    assert turns == [("ours", None), ("peer", 1), ("peer", 8), ("ours", None), ("peer", best)]
    assert [record["threads"] for record in speed_report.counted(PEER, records)] == [best, best]


def test_cases_share_a_job_and_its_baselines_follow_it():
    other, plain = Job("other", "ppo", ""), Job("plain", "ppo", "")
    assert jobs_of(Group("", [Case(OURS, PEER), Case(other, PEER), Case(OURS, plain)])) == [OURS, PEER, plain, other]


def test_a_group_without_baselines_is_a_plain_timing():
    records = [record(case.job, [0.5], group="own-task") for case in GROUPS["own-task"].cases]
    text = speed_report.describe(GROUPS, records)
    assert text.count("| --- |\n") == 1 and "| gtrxl | 1 | 200 | 7.0 |" in text


def test_a_name_stands_for_one_job_in_a_group():
    for group in GROUPS.values():
        names = [job.name for job in jobs_of(group)]
        assert len(set(names)) == len(names)


def test_seconds_replaces_the_count_of_iterations(monkeypatch):
    monkeypatch.setattr(speed, "measure", lambda job, *_: vars(job))
    first = next(speed.measure_group("cartpole", GROUPS["cartpole"], speed.make_parser().parse_args(["--seconds=60"])))
    assert (first["seconds"], first["iterations"]) == (60, None)


@pytest.mark.parametrize("compilations, kept", [([2, 0], 1), ([0], 0), ([2, 2], 1)])
def test_a_try_that_compiled_kernels_is_made_once_more(monkeypatch, compilations, kept):
    tries = iter({"compilations": count, "try": number} for number, count in enumerate(compilations))
    monkeypatch.setattr(speed_launch, "carry_out", lambda order: next(tries))
    assert speed_launch.measure(OURS, Setting())["try"] == kept


def test_numbas_compilations_are_counted():
    kernel = numba.njit(lambda: 1)
    gc.collect()  # of other tests' kernels, which would lower the count midway
    before = speed_ours.count_compilations()
    kernel()
    assert speed_ours.count_compilations() > before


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
def test_jobs_have_flags_that_their_scripts_take(name):
    for job in jobs_of(GROUPS[name]):
        known = {field.name for field in fields(speed.load_script(job.script).Args)}
        assert {name.replace("-", "_") for name in re.findall(r"--(?:no-)?(\S+)", job.flags)} <= known


# The JAX peer, on stand-ins for the interpreter, JAX and the checkout

JAX_STAND_INS = {
    "site/torch.py": "raise ImportError('this interpreter has only JAX')",
    "site/jax.py": """
import os
from types import SimpleNamespace as Space
assert len(os.sched_getaffinity(0)) == 1
random, tree = Space(PRNGKey=int), Space(leaves=list)
jit = lambda function: Space(lower=lambda key: Space(compile=lambda: function))
block_until_ready = lambda outcome: outcome
""",
    "checkout/purejaxrl/ppo_rnn.py": """
from types import SimpleNamespace as Space
import navix
import numpy as np
nn = Space(GRUCell=np.ones, initializers=Space(zeros=lambda key, shape: np.zeros(shape)))
UNTOUCHED = {"steps": 128}

def make_train(config):
    assert [config[name] for name in ("NUM_ENVS", "NUM_STEPS", "UPDATE_EPOCHS", "NUM_MINIBATCHES")] == [16, 128, 4, 4]
    assert (config["TOTAL_TIMESTEPS"], config["DEBUG"], UNTOUCHED["steps"]) == (204_800, False, 128)
    weights = [np.ones(128), nn.GRUCell(), nn.GRUCell.initialize_carry(None, (3,), 128)]
    log = {"returned_episode_returns": [[[10, 99, 30]]], "returned_episode": [[[True, False, True]]]}
    return lambda key: {"runner_state": [Space(params=weights)], "metric": log}
""",
} | {f"site/{name}-9.dist-info/METADATA": f"Name: {name}\nVersion: 9" for name in ("jax", "flax", "gymnax")}


@pytest.mark.skipif(sys.platform != "linux", reason="pins a process to a core")
def test_the_jax_peer_does_our_work_at_our_width_on_one_core(tmp_path):
    python = f'#!/bin/sh\nPYTHONPATH="{tmp_path / "site"}" exec "{sys.executable}" "$@"\n'
    write_files(tmp_path, JAX_STAND_INS | {"python": python})
    (tmp_path / "python").chmod(0o755)
    setting = Setting(jax_python=str(tmp_path / "python"), purejaxrl=str(tmp_path / "checkout"))
    result = speed_launch.measure(GROUPS["jax"].cases[0].baseline, setting, threads=1)
    assert "error" not in result, result["log"]
    assert [mark["step"] for mark in result["marks"]] == [0, 100 * 16 * 128]
    assert (result["parameters"], result["return"], result["versions"]["jax"]) == (64 + 64 + 3 * 64, 20, "9")


LEANRL_STAND_IN = """
import sys
import envpool, gym, numpy, torch, wandb
import tqdm
Categorical.logits = "a patch that fails"
if __name__ == "__main__":
    assert {"--num-envs=2", "--num-steps=8", "--num-minibatches=8", "--update-epochs=4", "--no-cuda"} <= {*sys.argv}
    wandb.init()
    envs, agent = gym.Wrapper(envpool.make("Breakout-v5")), torch.nn.Linear(3, 1)
    assert isinstance(envs.action_space, gym.spaces.Discrete) and envs.reset().shape == (2, 4, 84, 84)
    results = [envs.step(numpy.ones(2, int)) for _ in range(60)]
    assert any(dones[0] and info["lives"][0] == 4 and not info["terminated"][0] for _, _, dones, info in results)
    agent_inference = torch.nn.Linear(3, 1)
    for iteration in tqdm.tqdm(range(1, 1000)):
        assert not agent_inference.bias.requires_grad and agent_inference.bias == agent.bias
"""


def test_the_leanrl_peer_does_our_work_on_our_emulator(tmp_path, monkeypatch):
    files = {
        f"checkout/{LEANRL_FILE}": LEANRL_STAND_IN,
        "site/tensordict-9.dist-info/METADATA": "Name: tensordict\nVersion: 9",
    }
    write_files(tmp_path, files)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    peer = with_flags(GROUPS["leanrl"].cases[0].baseline, "--num-envs 2 --num-steps 8")
    result = speed_launch.measure(peer, Setting(leanrl=str(tmp_path / "checkout")), threads=1)
    assert "error" not in result, result["log"]
    assert [mark["step"] for mark in result["marks"]] == list(range(3 * 16, 24 * 16, 16))
    assert (result["parameters"], result["versions"]) == (4, {"tensordict": "9"})


def test_the_rollout_is_timed_beside_the_emulator(monkeypatch, capsys):
    monkeypatch.setattr(speed_turns, "WARM_UP", 0)
    assert speed_turns.main(["--num-envs", "2", "--repeats", "1"]) == 0
    together, half, ours, ratio = map(
        float, re.findall(r"(?:: |reaches )([\d.]+)", capsys.readouterr().out.replace(",", ""))
    )
    assert ratio == pytest.approx(ours / max(together, half), abs=0.01)


# The command


def test_groups_that_lack_something_are_left_out_with_a_note(capsys):
    kept = speed.keep_possible(GROUPS, speed.make_parser().parse_args([]))
    assert GROUPS.keys() - kept.keys() == {"jax", "leanrl", "sac-core", "cuda-graphs", "gpu-or-cpu"}
    assert capsys.readouterr().err.count("is left out, as it needs --") == 5
    options = speed.make_parser().parse_args(["--device", "cuda:1"])
    options.jax_python = options.purejaxrl = options.leanrl = options.pomdp_baselines = "given"
    assert GROUPS.keys() - speed.keep_possible(GROUPS, options).keys() == {"jax"}


@pytest.mark.parametrize(
    "argv, message",
    [
        ("pong", "there is no group pong: choose from cartpole"),
        ("growth --only nothing", "--only nothing matches no case"),
        ("growth --repeats 0", "at least 1"),
        ("growth --seconds nan", "give a number of seconds"),
        ("growth --device tpu", "--device tpu is not available"),
        ("growth --json .", "--json . cannot be written"),
        ("jax", "the group jax needs --jax-python PATH and --purejaxrl DIR"),
        ("jax --jax-python ./nothing", "./nothing is no program"),
        ("jax --purejaxrl .", ". has no purejaxrl/ppo_rnn.py"),
        ("leanrl", "the group leanrl needs --leanrl DIR"),
        ("leanrl --leanrl .", ". has no leanrl/ppo_atari_envpool_torchcompile.py"),
        ("cuda-graphs", "the group cuda-graphs needs --device cuda"),
        ("--only cuda-graphs", "the group gpu-or-cpu needs --device cuda"),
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
    monkeypatch.setattr(speed_launch, "CHILD", tmp_path / "child.py")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    try:
        assert speed.main(["growth", "--json", "speed.json"]) == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert [record["error"] for record in json.loads(Path("speed.json").read_text())["records"]] == ["error: no luck"]
    assert "failed**: error: no luck" in capsys.readouterr().out
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_real_run_times_a_users_own_task_in_a_worker():
    job = with_flags(on_own_task("ppo-1", "SlowPuck"), "--num-envs 2 --num-steps 8 --env-workers 1")
    result = speed_launch.measure(replace(job, iterations=2, seconds=600), Setting())
    assert "error" not in result, result["log"]
    assert [mark["step"] for mark in result["marks"]] == [16, 32, 48]
    assert speed_report.speed(result) < 1 / 0.002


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


@pytest.mark.parametrize("name", EDITS)
def test_each_edit_of_the_benchmark_still_fits_the_script(name):
    edits = EDITS[name][1]
    source = write_edited(ROOT / "ppo_lstm.py", edits).read_text("utf-8")
    compile(source, "edited", "exec")
    assert all(line in source for _, new in edits for line in new.splitlines())


def test_a_calls_two_times_give_its_fixed_cost_and_that_of_a_unit():
    row = speed_calls.row_of(speed_calls.Call("it", "steps", 100, lambda steps: 3 + steps / 500))
    assert [*row.values()] == ["it", "100 steps", "3.20", "5.00", "3.0", "2.000"]
