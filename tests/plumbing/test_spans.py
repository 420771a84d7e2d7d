"""A core's default rollout and window grow to span the task's episodes."""

from dataclasses import replace

import pytest
import torch

from rightnet import ppo, ppo_lstm, ppo_trxl


def maze(length):
    return ["--gym-id", "TMaze-v0", "--env-kwargs", f'{{"length": {length}}}', "--device", "cpu"]


def sized(script, args):
    envs = script.set_up_for_memory(args)
    envs.vector.close()
    assert envs.vector.num_envs == args.num_envs
    return args.num_envs, args.num_steps, getattr(args, "trxl_memory_length", None)


@pytest.mark.parametrize(
    ("length", "flags", "expected"),
    [
        (8, "", (16, 128, 64)),
        (70, "", (16, 128, 80)),
        (100, "", (16, 256, 112)),
        (500, "", (8, 1024, 512)),
        (1500, "", (8, 1024, 512)),
        (500, "--num-steps 128", (16, 128, 64)),
        (500, "--num_steps=128", (16, 128, 64)),
        (500, "--num-envs 16 --trxl-memory-length 64", (16, 1024, 64)),
        (500, "--total-timesteps 150000", (8, 512, 512)),  # 1,024 would leave 18 updates
        (500, "--total-timesteps 50000", (16, 128, 64)),
        (500, "--max-episode-steps 300", (16, 128, 64)),  # the task ends no episode itself
    ],
)
def test_the_spans_follow_the_episodes_except_where_a_flag_gives_them(length, flags, expected):
    assert sized(ppo_trxl, ppo_trxl.parse_args([*maze(length), *flags.split()])) == expected


def test_settings_that_a_program_changes_count_as_given_and_the_others_stay_open():
    args = ppo_lstm.parse_args(maze(500))
    assert sized(ppo_lstm, replace(args, seed=7)) == (8, 1024, None)
    assert sized(ppo_lstm, replace(args, num_steps=128)) == (16, 128, None)


def test_a_suite_with_a_preset_and_an_agent_without_memory_keep_their_rollouts():
    assert sized(ppo_lstm, ppo_lstm.parse_args(["--gym-id", "MiniGrid-MemoryS11-v0"])) == (64, 64, None)
    assert type(ppo.parse_args(maze(500)).num_steps) is int


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1", "Taxi-v4"])
def test_the_look_at_the_episodes_leaves_no_trace_in_the_run(task, monkeypatch):
    monkeypatch.setattr(ppo_lstm, "FEWEST_UPDATES", 0.1)
    flags = ["--gym-id", task, "--total-timesteps", "2048", "--update-epochs", "1", "--device", "cpu"]
    ppo_lstm.main([*flags, "--run-dir", "looked"])
    ppo_lstm.main([*flags, "--run-dir", "told", "--num-steps", "128"])
    looked, told = (torch.load(f"{name}/checkpoint.pt") for name in ("looked", "told"))
    torch.testing.assert_close(looked["agent"], told["agent"], rtol=0, atol=0)
    assert looked["envs"]["episodes"] == told["envs"]["episodes"]


def test_a_rollout_that_stays_shorter_than_an_episode_says_so(capsys):
    ppo_lstm.set_up_for_memory(ppo_lstm.parse_args(maze(1500)))
    assert "--num-steps 1024 --num-envs 8. Gradients still span less than an episode" in capsys.readouterr().err


def test_a_run_stores_its_spans_says_so_and_resumes_with_them(monkeypatch, capsys):
    monkeypatch.setattr(ppo_lstm, "FEWEST_UPDATES", 1)
    ppo_lstm.main([*maze(200), "--total-timesteps", "4096", "--update-epochs", "1", "--run-dir", "run"])
    assert "up to 201 steps, so this run has --num-steps 512 --num-envs 8\n" in capsys.readouterr().err
    ppo_lstm.main(["--resume", "run", "--total-timesteps", "8192"])
    saved = torch.load("run/checkpoint.pt")
    assert (saved["args"]["num_steps"], saved["args"]["num_envs"], saved["meters"]["updates"]) == (512, 8, 2)
