"""What a run writes, shows and measures."""

import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from meddling_tasks import write_task
from platforms import needs_peak_memory
from tiny_runs import TINY, checkpoint, contents, faulty, logged, plotted, read, resume, rows, same_weights, train

from rightnet import ppo_lstm

COUNTER = ["--gym-id", "toy_envs:Counter-v0"]
LOSSES = "policy_loss value_loss entropy old_approx_kl approx_kl clipfrac explained_variance grad_norm logprob_drift"
TAGS = {
    *(f"losses/{name}" for name in LOSSES.split()),
    *(f"charts/{name}" for name in ("episodic_return", "episodic_length", "SPS", "learning_rate", "mean_value")),
    *(f"metrics/{name}" for name in ("inference_latency", "training_time_per_update", "peak_rss_GB")),
}


@needs_peak_memory
def test_the_files_of_a_run():
    ppo_lstm.main([*TINY, *COUNTER, "--env-kwargs", '{"reward": 5}', "--seed", "7", "--total-timesteps", "23"])
    (folder,) = map(str, Path("runs").iterdir())
    assert re.fullmatch(r"runs/toy_envs-Counter-v0__ppo_lstm__7__[\d-]+", folder)
    names = {name.split(".")[0] for name in contents(folder)} - {""}
    assert names == {"config", "metrics", "summary", "checkpoint", "events", "ppo_lstm"}

    config = read("config", folder)
    assert (config["format_version"], config["script"], config["device"]) == (2, "ppo_lstm", "cpu")
    assert config["args"]["seed"] == 7 and config["args"]["gamma"] == 0.99
    assert config["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert config["backend"] == {"network": "torch+fused", "envs": "gymnasium.vector.sync_vector_env"}
    assert {"git_commit", "hardware"} <= config.keys()

    assert logged("global_step", folder) == [8, 16] and logged("charts/episodic_return", folder) == [15, 15]
    assert all(row.keys() >= TAGS and not any("GPU" in tag for tag in row) for row in rows(folder))
    for tag in TAGS:
        steps, values = zip(*plotted(tag, folder))
        assert steps == (8, 16) and values == pytest.approx(logged(tag, folder))

    summary, encoder, lstm, heads = read("summary", folder), 2 * 8 + 8, 8 * (8 * 8 + 8), 2 * (8 * 8 + 8) + 3 * 9
    assert summary == {
        "status": "finished",
        "global_step": 16,
        "final_return": 15,
        "final_return_std": 0,
        "episodes": 4,
        "parameters": encoder + lstm + heads,
        "train_seconds": logged("metrics/train_seconds", folder)[-1],
        "sps": pytest.approx(16 / summary["train_seconds"]),
        "inference_latency_ms": pytest.approx(500 * sum(logged("metrics/inference_latency", folder))),
        "peak_rss_gb": logged("metrics/peak_rss_GB", folder)[-1],
        "gpu_allocated_gb": None,
        "gpu_reserved_gb": None,
        "max_logprob_drift": max(logged("losses/logprob_drift", folder)),
    }
    assert 0.05 < summary["peak_rss_gb"] < 50


def test_no_return_is_reported_before_an_episode_has_ended():
    train(*COUNTER, "--env-kwargs", '{"length": 99}')
    assert logged("charts/episodic_return") == [] and read("summary")["final_return"] is None


def test_the_final_return_is_the_mean_of_the_last_100_episodes():
    flags = ["--env-kwargs", '{"length": 1}', "--num-steps", 50, "--total-timesteps", 200]
    train("--gym-id", "toy_envs:GlobalDice-v0", *flags)
    first_100, last_100 = logged("charts/episodic_return")
    assert read("summary")["final_return"] == pytest.approx(last_100) != first_100


def test_no_run_overwrites_another():
    ppo_lstm.main(TINY), ppo_lstm.main(TINY)
    assert len(list(Path("runs").iterdir())) == 2
    Path("run").mkdir()
    train()
    before = contents()
    with pytest.raises(SystemExit, match="--run-dir run is not empty"):
        train("--seed", 2)
    with pytest.raises(SystemExit, match=r"--run-dir run/config\.json/x cannot be written"):
        train(folder="run/config.json/x")
    assert contents() == before


def test_checkpoints_can_be_turned_off():
    train("--no-save-model")
    assert read("summary")["status"] == "finished" and "checkpoint.pt" not in contents()


@pytest.mark.parametrize(
    "task", [["CartPole-v1"], ["toy_envs:GlobalDice-v0"], ["ALE/Breakout-v5", "--max-episode-steps", 3, "--threads", 2]]
)
def test_a_seed_fixes_the_run(task):
    for folder, seed in (("a", 1), ("b", 1), ("c", 2)):
        train("--gym-id", *task, "--seed", seed, folder=folder)
    assert same_weights("a", "b") and not same_weights("a", "c")


@pytest.mark.parametrize(
    "line, cores, threads",
    [("", 64, 1), ("--threads 3", 64, 3), ("--minigrid-obs pixels", 64, 8), ("--minigrid-obs pixels", 2, 2)],
)
def test_a_run_does_not_take_every_core(monkeypatch, line, cores, threads):
    monkeypatch.setattr(ppo_lstm, "usable_cores", lambda: cores)
    torch.set_num_threads(5)
    ppo_lstm.set_up(ppo_lstm.parse_args(f"--gym-id MiniGrid-Empty-5x5-v0 --num-envs 1 {line}".split()))
    assert torch.get_num_threads() == threads


def test_timing_on_mps_waits_for_the_device_on_both_sides(monkeypatch):
    clock, queued = [0], [100]  # seconds of earlier work that the device has yet to do
    monkeypatch.setattr(time, "perf_counter", lambda: sum(clock))
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: clock.append(queued.pop()))
    stopwatch = ppo_lstm.Stopwatch(torch.device("mps"))
    with stopwatch:
        queued.append(3)
    assert stopwatch.read() == 3


def test_timing_on_cuda_counts_the_devices_work_and_waits_only_when_read(monkeypatch):
    queued, waits = [100], []  # milliseconds of work

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.time = sum(queued)

        def synchronize(self):
            waits.append(self)

        def elapsed_time(self, later):
            assert later in waits
            return later.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    stopwatch = ppo_lstm.Stopwatch(torch.device("cuda"))
    for work in (200, 50):
        with stopwatch:
            queued.append(work)
        queued.append(1000)
    assert not waits
    assert (stopwatch.read(), stopwatch.read(), stopwatch.calls) == (0.25, 0.25, 2)


def test_drift_is_warned_of_once(monkeypatch, capsys):
    train(folder="exact")
    assert "warning" not in capsys.readouterr().err
    forward = ppo_lstm.Core.forward

    def otherwise_when_acting(core, x, state, starts):
        y, state = forward(core, x, state, starts)
        return y + 50 * (x.shape[1] == 1), state

    monkeypatch.setattr(ppo_lstm.Core, "forward", otherwise_when_acting)
    train()
    assert capsys.readouterr().err.count("warning: logprob_drift") == 1


def test_progress_off_a_terminal_is_plain_lines(capsys):
    train(*COUNTER)
    out, err = capsys.readouterr()
    first, _, progress, *_, last = out.splitlines()
    assert (first, last) == ("run: training on cpu from step 0", "run: finished at step 16, final return 3.00")
    assert re.fullmatch(r"step 8 of 16, return 3.00, [\d,]+ steps/s, [\d:]+ left", progress)
    assert "\r" not in out and err == ""


def test_progress_on_a_terminal_is_a_bar(monkeypatch, capsys):
    termios = pytest.importorskip("termios")
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with open(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        train(*COUNTER)
    shown = b""
    with open(screen, "rb", buffering=0) as reader, suppress(OSError):  # which is how Linux says that it has ended
        while chunk := reader.read(4096):
            shown += chunk
    assert re.search(r"\rreturn 3.00: 100%.*<00:00, .*steps", shown.decode())
    assert "steps/s" not in capsys.readouterr().out


@pytest.fixture
def wandb(monkeypatch):
    """A stand-in for the W&B client, with a user who is logged in."""
    monkeypatch.setitem(sys.modules, "wandb", client := MagicMock(Error=type("Error", (Exception,), {})))
    return client


def test_a_resumed_run_goes_on_in_the_same_wandb_run(wandb):
    with pytest.raises(SystemExit):
        train(*faulty("SIGTERM", 2), "--track", "--wandb-project-name", "bench", "--wandb-entity", "lab")
    resume()
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first == second and (first["project"], first["entity"], first["resume"]) == ("bench", "lab", "allow")
    run = wandb.init.return_value
    assert [call.args[0] for call in run.log.call_args_list] == rows()
    assert [call.kwargs["exit_code"] for call in run.finish.call_args_list] == [1, 0]


def test_a_missing_wandb_login_is_reported_before_the_run(wandb, tmp_path):
    wandb.login.side_effect = wandb.Error
    with pytest.raises(SystemExit, match=r"--track .*wandb login.*WANDB_MODE=offline"):
        train("--track")
    assert not any(tmp_path.iterdir())


def test_the_real_wandb_client_records_the_run_offline(monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    train(*COUNTER, "--track", "--wandb-project-name", "atari-bench")
    wandb.teardown()
    (record,) = Path("run/wandb").glob(f"offline-run-*/run-{checkpoint()['run_id']}.wandb")
    assert all(text.encode() in record.read_bytes() for text in (*TAGS, "atari-bench", "toy_envs:Counter-v0"))


def test_wandb_gets_the_rows_after_a_kill_over_the_runs_own_steps(wandb):
    with pytest.raises(SystemExit):
        train(*faulty("reward", 4), "--track")  # its checkpoint is at step 16, and its last row at 24
    resume()
    run = wandb.init.return_value
    assert [call.args[0]["global_step"] for call in run.log.call_args_list][:5] == [8, 16, 24, 24, 32]
    assert not any(call.kwargs for call in run.log.call_args_list)  # W&B drops a row whose `step` does not rise
    run.define_metric.assert_any_call("*", step_metric="global_step")


def test_no_secret_reaches_wandbs_files(monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    task = write_task("step", "print(self.options)")
    flags = ["--gym-id", task, "--env-kwargs", '{"api_key": "swordfish77", "level": "mezzanine"}', "--track"]
    monkeypatch.setattr(sys, "argv", ["ppo_lstm.py", *flags])
    train(*flags, "--exp-name=swordfish77", folder="swordfish77")
    wandb.teardown()
    (record,) = Path("swordfish77/wandb").glob("offline-run-*/*.wandb")
    uploads = b"".join(path.read_bytes() for path in [record, *record.parent.glob("files/*.*")])
    assert b"mezzanine" in uploads
    assert b"swordfish77" not in uploads
