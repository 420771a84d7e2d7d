"""The plumbing's modules themselves, under the smallest lesson, with no script in between."""

import pytest
import torch
from tiny_runs import logged, read

from rightnet.plumbing import command_line, tensors

COUNTER = ["--env-id", "toy_envs:Counter-v0", "--log-interval", "6", "--no-cuda"]


def test_it_plays_logs_and_resumes():
    command_line.main([*COUNTER, "--total-timesteps", "12", "--run-dir", "run"])
    command_line.main(["--resume", "run", "--total-timesteps", "2.4e1"])
    assert logged("global_step") == [6, 12, 18, 24] and logged("charts/episodic_return") == [3] * 4
    assert (read("summary")["status"], read("summary")["episodes"]) == ("finished", 8)


def test_bad_input_gets_one_message():
    with pytest.raises(SystemExit, match=r"--gamma 2\.0 is out of range"):
        command_line.main([*COUNTER, "--gamma", "2"])


def test_steps_are_split_and_stacked_along_time():
    x, y = torch.tensor([[1, 2, 3], [4, 5, 6]]), torch.tensor([[7, 8, 9], [0, 1, 2]])
    steps = tensors.each_step(x, y)
    assert [part.tolist() for part in steps[1]] == [[2, 5], [8, 1]]
    stacked = tensors.stack_steps([{"x": x_t, "y": y_t} for x_t, y_t in steps])
    assert torch.equal(stacked["x"], x) and torch.equal(stacked["y"], y)
    assert tensors.take(stacked, torch.tensor([1]))["x"].tolist() == [[4, 5, 6]]
