"""Checkpoints, and going on from them."""

import json
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from tiny_runs import checkpoint, contents, faulty, logged, plotted, read, resume, same_weights, spawn, train

from rightnet import ppo, ppo_lstm


def stop_halfway(*flags):
    with pytest.raises(SystemExit, match="143"):
        train(*faulty("SIGTERM", 3), *flags)


def test_the_schedule_and_the_counters_go_on():
    stop_halfway("--learning-rate", 2.5e-4)
    first = read("summary")
    resume()
    rates = logged("charts/learning_rate")
    assert rates[3] == pytest.approx(1.25e-4) and rates == pytest.approx([2.5e-4 * n / 6 for n in range(6, 0, -1)])
    assert (first["episodes"], read("summary")["episodes"]) == (8, 16)
    assert sorted(seconds := logged("metrics/train_seconds")) == seconds


def test_a_run_that_stops_between_episodes_ends_as_if_it_had_not(monkeypatch):
    """Only restored weights, moments, statistics and generators give this. Each half is four whole episodes."""
    monkeypatch.setattr("rightnet.fast.traces.traced.Traced.patience", 999)  # or rounding would change at other steps
    stop_halfway("--no-norm-obs")  # which would count the first observation after the stop twice
    resume()
    train(*faulty("SIGTERM", 3), "--no-norm-obs", folder="unbroken")  # the fault strikes only once
    assert same_weights("run", "unbroken")


def test_two_resumes_of_one_checkpoint_are_identical_wherever_it_lies():
    train("--max-episode-steps", 5)
    shutil.copytree("run", "moved")
    for folder in ("run", "moved"):
        resume("--total-timesteps", 40, folder=folder)
    assert same_weights("run", "moved") and logged("losses/value_loss") == logged("losses/value_loss", "moved")
    assert logged("global_step", "moved") == [8, 16, 24, 32, 40]


def test_a_finished_run_is_untouched_until_it_is_extended(capsys):
    train()
    before = contents()
    resume()
    assert contents() == before and "run is finished" in capsys.readouterr().out
    resume("--total-timesteps", 32, "--save-interval", 1, "--threads", 1, "--hidden-dim", 8)
    assert logged("charts/learning_rate") == pytest.approx([3e-3, 1.5e-3, 1.5e-3, 0.75e-3])
    assert read("summary")["global_step"] == read("config")["args"]["total_timesteps"] == 32
    extended = contents()
    resume()
    assert contents() == extended


def test_what_was_logged_after_the_checkpoint_is_replaced():
    with pytest.raises(FloatingPointError):
        train(*faulty("exception", 4))
    assert logged("global_step") == [8, 16, 24] and checkpoint()["meters"]["global_step"] == 16
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"global_step": 32, "torn')
    resume()
    assert logged("global_step") == [step for step, _ in plotted("charts/SPS")] == [8, 16, 24, 32, 40, 48]


@pytest.mark.parametrize(
    "flag, value, saved",
    [
        ("--hidden-dim", 16, 8),
        ("--rnn-type", "gru", "lstm"),
        ("--gym-id", "Acrobot-v1", "CartPole-v1"),
        ("--frame-stack", 4, 1),
        ("--total-timesteps", 8, 16),
    ],
)
def test_a_contradiction_is_refused_by_name(flag, value, saved):
    train()
    before = contents()
    with pytest.raises(SystemExit, match=f"{flag} {value} contradicts the run in run, which has {saved}: drop"):
        resume(flag, value)
    assert contents() == before


def test_what_is_not_this_scripts_checkpoint_is_refused():
    with pytest.raises(SystemExit, match="run holds no checkpoint"):
        resume()
    train()
    with pytest.raises(SystemExit, match=r"--resume run is a run of ppo_lstm\.py"):
        ppo.main(["--resume", "run"])
    path, good = Path("run/checkpoint.pt"), checkpoint()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(SystemExit, match="cut off"):
        resume()
    for saved, message in [
        (good["agent"], "not rightnet's"),
        (good | {"format_version": 3}, "format 3, newer than 2"),
        (good | {"args": good["args"] | {"dropout": 0.1}}, r"lacks \(dropout\)"),
    ]:
        torch.save(saved, path)
        with pytest.raises(SystemExit, match=message):
            resume()


@pytest.mark.parametrize(
    "minutes, interval, saves", [(0, 3, [0, 3, 6, 9, 10]), (1, 50, [0, 4, 8, 10]), (2, 50, [0, 2, 4, 6, 8, 10])]
)
def test_checkpoints_come_at_the_interval_and_within_five_minutes(monkeypatch, minutes, interval, saves):
    updates, saved, update, write = [], set(), ppo_lstm.update, ppo_lstm.write_atomically

    def watch(path, data):
        write(path, data)
        saved.add(checkpoint()["meters"]["updates"])

    monkeypatch.setattr(ppo_lstm, "write_atomically", watch)
    monkeypatch.setattr(ppo_lstm, "update", lambda *inputs: updates.append(1) or update(*inputs))
    for clock in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, clock, lambda: len(updates) * (60 * minutes + 1))
    train("--total-timesteps", 80, "--save-interval", interval)
    assert sorted(saved) == saves


ACT = """
import numpy as np, torch
from rightnet import ppo_lstm as script
saved = torch.load("run/checkpoint.pt", weights_only=True)
args = script.saved_args(saved)
envs = script.set_up(args)
agent = script.Agent(args, envs)
agent.load_state_dict(saved["agent"])
envs.load_state_dict(saved["envs"])
obs = envs.observer(np.full((2, 11), 0.1), np.ones(2, bool), keep=False)
print(agent.act(obs, agent.core.initial_state(2), torch.ones(2, dtype=bool), greedy=True)[0][0].tolist())
"""


def test_a_new_process_acts_alike_on_the_same_raw_observation(monkeypatch):
    runs, conclude = [], ppo_lstm.Run.conclude
    monkeypatch.setattr(ppo_lstm.Run, "conclude", lambda run, *error: runs.append(run) or conclude(run, *error))
    train("--gym-id", "Hopper-v5")
    agent, starts = runs[0].agent, torch.ones(2, dtype=bool)
    obs = runs[0].envs.observer(torch.full((2, 11), 0.1, dtype=float).numpy(), starts.numpy(), keep=False)
    action, _ = agent.act(obs, agent.core.initial_state(2), starts, greedy=True)
    out, err = spawn(program=[sys.executable, "-c", ACT]).communicate()
    assert json.loads(out or "null") == pytest.approx(action[0].tolist()), err
