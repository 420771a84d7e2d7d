"""The look-back, against a plain rerun of each window and against agents whose needs are known."""

import itertools
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tiny_runs import TINY, train

from rightnet import ppo, ppo_lstm, ppo_mamba, ppo_trxl
from rightnet.stored.protocols import has_memory
from rightnet.tools.play import evaluate, look_back
from rightnet.tools.play.look_back_window import WindowedPlayer
from rightnet.tools.report.look_back_record import sentences

TMAZE = ["--gym-id", "TMaze-v0", "--env-kwargs"]


@pytest.mark.parametrize("window", [1, 2, 5])
@pytest.mark.parametrize("script", [ppo, ppo_lstm, ppo_trxl, ppo_mamba])
def test_a_window_acts_as_if_the_episode_had_begun_there(script, window):
    """The oracle shows the window's raw steps to a second observer, as a new episode. Greedy Box actions are exact."""
    flags = ["--gym-id=Pendulum-v1", "--max-episode-steps=8", "--frame-stack=3", "--observe-action", "--observe-reward"]
    flags += ["--no-norm-obs", *(["--trxl-memory-length=3"] if script is ppo_trxl else [])]
    args = script.parse_args([*TINY, *flags])
    envs, oracle = script.set_up(args), script.set_up(args).observer
    agent, episode = script.Agent(args, envs).eval(), []
    player = WindowedPlayer(agent, 2, window, frames=3, recalled=2)
    envs.reset()
    for _ in range(18):
        newest = envs.obs["vector"][:, -5:].numpy().copy()  # three entries, the last action and the last reward
        episode = [*([] if envs.starts[0] else episode), newest]
        state = agent.core.initial_state(2) if has_memory(agent) else None
        for age, frame in enumerate(episode[-window:]):
            oracle.last, starts = frame[:, 3:], np.full(2, age == 0)
            obs = oracle(frame[:, :3], starts)
            with torch.no_grad():
                result = agent.act(obs, state, torch.tensor(starts), True) if state else (agent.act(obs, True), None)
            expected, state = result
        actions = player.act(envs.obs, envs.starts, greedy=True)
        torch.testing.assert_close(actions, expected, atol=1e-6, rtol=1e-4)
        envs.step(actions + torch.randn_like(actions))


class Recall(torch.nn.Module):
    """Stands in for a network: it keeps the first cue that it sees, and without one turns left."""

    def __init__(self, args, envs):
        super().__init__()
        self.load_state_dict = lambda saved: None

    @property
    def core(self):
        return self

    def initial_state(self, batch):
        return {"cue": torch.zeros(batch)}

    def act(self, obs, state, starts, greedy):
        cue = torch.where(starts, 0, state["cue"]) + obs["vector"][:, 0]
        return (cue > 0).long()[:, None], {"cue": cue}


def train_and_replace_the_agent(monkeypatch, *flags):
    train(*flags, "--no-norm-obs")
    monkeypatch.setattr(look_back.read_run(Path("run"), None).script, "Agent", Recall)


@pytest.mark.parametrize(("length", "tried"), [(3, [1, 2]), (8, [1, 2, 4, 8])])
def test_a_cue_is_lost_one_step_short_of_it(length, tried, monkeypatch):
    train_and_replace_the_agent(monkeypatch, *TMAZE, json.dumps({"length": length}))
    record = look_back.measure(Path("run"), episodes=24)
    assert [window.steps for window in record.windows] == tried
    assert record.unlimited == [1] * 24
    assert all(window.returns == record.windows[0].returns for window in record.windows)  # the same mazes
    assert record.needed() == (tried[-1], length + 1)


class Delayed(gym.Env):
    """Shows one cue, and pays for repeating it three steps later. Its episodes go on for 12."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([0]), float(self.steps == 4 and action == self.cue), self.steps == 12, False, {}


gym.register("Delayed-v0", Delayed)


def test_evaluate_finds_the_window_that_is_enough(monkeypatch, capsys):
    train_and_replace_the_agent(monkeypatch, "--gym-id", "Delayed-v0")
    evaluate.main(["run", "--look-back", "--max-episode-steps", "6"])
    assert "4 steps give 100% of what the whole history adds" in capsys.readouterr().out
    assert not list(Path("run").glob("look_back.*"))  # that was another task
    evaluate.main(["run", "--look-back", "--json"])
    result = json.loads(capsys.readouterr().out)["look_back"]
    assert [(x["steps"], x["mean_return"] == 1) for x in result["windows"]] == [
        (steps, steps not in (1, 2)) for steps in (1, 2, 4, 8, None)
    ]
    assert result["steps_needed"] == 4
    assert Path(result["figure"]).read_bytes()[:4] == b"\x89PNG"
    assert json.loads(Path("run/look_back.json").read_text())["global_step"] == 16


def test_endless_episodes_keep_to_the_time(monkeypatch):
    train(*TMAZE, '{"length": 1000000}')
    clock = itertools.count()
    monkeypatch.setattr(look_back, "monotonic", lambda: next(clock))  # a second a step
    record = look_back.measure(Path("run"), seconds=160)
    assert next(clock) < 170
    assert "History makes no clear gain" in sentences(record)
    assert f"cut off after {record.cut_at} steps" in sentences(record)


def test_a_sweeps_best_run_is_measured_once_and_only_if_its_task_is_trusted(capsys):
    task = f"{__name__}:Delayed-v0"
    train("--gym-id", task, "--total-timesteps=32", folder="runs/lstm")
    train("--gym-id", task, "--total-timesteps=32", folder="runs/plain", script=ppo)
    assert look_back.measure_best(Path("runs"), [], [], 5) == []
    assert "would import the module" in capsys.readouterr().err
    assert look_back.measure_best(Path("runs"), [task], [], 1) == [Path("runs/lstm")]
    assert look_back.measure_best(Path("runs"), [task], [], 1) == []
