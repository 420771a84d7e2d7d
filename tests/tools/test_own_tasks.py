"""A user's own task under `load_policy`, `evaluate`, video and `collect`: masks, units, success, endless play."""

import json
import random
from dataclasses import replace
from pathlib import Path

import board_task  # noqa: F401 (registers the task)
import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tiny_runs import checkpoint, train
from toy_envs import Drift, register

from rightnet import dqn_atari, maml, ppo
from rightnet.assistant.playing import patience, video
from rightnet.assistant.playing.policy import UsageError, load_policy, read_run
from rightnet.tools.play import collect, evaluate


class Toy(gym.Env):
    """Four steps an episode, each of which pays its number. A length of 0 never ends."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(self, length=4, render_mode=None):
        self.length, self.render_mode = length, render_mode

    def show(self):
        return np.zeros(1, np.float32), {}

    def check(self, action):
        assert action in self.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def step(self, action):
        self.check(action)
        self.t += 1
        obs, info = self.show()
        return obs, float(self.t), self.t == self.length, False, info

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


class Locks(Toy):
    """One of five options is legal for each choice, and any other raises."""

    def __init__(self, via="info", choices=1, **kwargs):
        super().__init__(**kwargs)
        self.via, self.choices = via, choices
        self.action_space = spaces.Discrete(5, start=2) if choices == 1 else spaces.MultiDiscrete([5, 5], start=[2, 2])
        if via == "observation":
            self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(5 * choices))
        if via == "method":
            self.action_masks = lambda: self.mask

    def show(self):
        self.keys = self.np_random.integers(5, size=self.choices)
        self.mask = np.eye(5, dtype=np.int8)[self.keys].ravel()
        offer = {"action_mask": self.mask}
        return offer if self.via == "observation" else super().show()[0], offer if self.via == "info" else {}

    def check(self, action):
        assert np.ravel(action).tolist() == (self.keys + 2).tolist()


def scored(capsys, *flags):
    capsys.readouterr()
    evaluate.main(["run", "--json", "--episodes", "4", *map(str, flags)])
    return json.loads(capsys.readouterr().out)


def collected(*flags):
    collect.main([*map(str, flags), "--dataset-id", "toy-v0"])
    return list(minari.load_dataset("toy-v0").iterate_episodes())


def inputs_of(policy):
    """A list that grows by what the network is shown."""
    seen = []
    policy.agent.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    return seen


def edit(**parts):
    saved = checkpoint()
    torch.save(saved | {name: saved[name] | part for name, part in parts.items()}, "run/checkpoint.pt")


# ---- Masks


@pytest.mark.parametrize(("via", "choices"), [("info", 1), ("method", 2), ("observation", 1)])
def test_no_tool_takes_an_illegal_action(monkeypatch, capsys, via, choices):
    train("--gym-id", register(monkeypatch, Locks, via=via, choices=choices), "--frame-stack", 2)
    result = scored(capsys, "--video")
    assert result["returns"] == [10] * 4
    assert Path(result["video"]).exists()
    assert len(collected("run", "--steps", 12)) == 3


def test_dqns_random_actions_are_legal_too(monkeypatch, capsys):
    flags = ["--total-timesteps=16", "--hidden-dim=8", "--start-e=1", "--end-e=1", "--run-dir=run"]
    dqn_atari.main(["--gym-id", register(monkeypatch, Locks), *flags])
    assert scored(capsys)["returns"] == [10] * 4


@pytest.mark.parametrize(("via", "choices"), [("info", 2), ("method", 1), ("observation", 1)])
def test_random_collection_is_legal(monkeypatch, via, choices):
    assert len(collected("--gym-id", register(monkeypatch, Locks, via=via, choices=choices), "--steps", 12)) == 3


def test_a_loaded_policy_takes_a_mask_and_misses_one(monkeypatch):
    train("--gym-id", register(monkeypatch, Locks, via="method"), script=ppo)
    policy, obs = load_policy("run"), np.zeros(1)
    assert [policy.act(obs, action_mask=mask) for mask in np.eye(5)] == [2, 3, 4, 5, 6]
    assert policy.act(obs, {"action_mask": [0, 0, 0, 1, 0]}) == 5
    for info in (None, {}):
        with pytest.raises(UsageError, match="action_mask="):
            policy.act(obs, info)
    assert policy.act(obs, action_mask=np.zeros(5), greedy=True) == policy.act(obs, action_mask=np.ones(5), greedy=True)
    with pytest.raises(UsageError, match=r"has 1 entries.* 5 options"):
        policy.act(obs, action_mask=[1])


def test_a_mask_in_the_observation_needs_no_argument(monkeypatch):
    train("--gym-id", register(monkeypatch, Locks, via="observation"), script=ppo)
    assert load_policy("run").act({"action_mask": np.int8([0, 1, 0, 0, 0])}) == 3


def test_a_run_without_masks_asks_for_none(monkeypatch):
    monkeypatch.setattr(Locks, "check", Toy.check)
    train("--gym-id", register(monkeypatch, Locks), "--no-action-mask", script=ppo)
    policy = load_policy("run")
    assert len({policy.act(np.zeros(1), {"action_mask": np.eye(5)[0]}) for _ in range(20)}) > 1
    with pytest.raises(UsageError, match="without an action mask"):
        policy.act(np.zeros(1), action_mask=np.ones(5))


def test_the_run_says_whether_there_are_masks(monkeypatch, capsys):
    key = "action_mask"

    class Late(Toy):
        """Allows only action 1. With `late`, it says so only after the first step, which then takes any."""

        def __init__(self, late):
            super().__init__()
            self.late = late

        def show(self):
            return np.zeros(1, np.float32), {} if self.late and not self.t else {key: [0, 1]}

        def check(self, action):
            assert action == 1 or (self.late and not self.t)

    train("--gym-id", register(monkeypatch, Late, late=False), "--frame-stack", 2, script=ppo)
    assert scored(capsys, "--env-kwargs", '{"late": true}')["returns"] == [10] * 4


# ---- What the agent is shown, and its actions' units


@pytest.mark.parametrize(("flags", "shown"), [([], -3), (["--clip-rewards"], -1)])
def test_the_last_action_and_reward_are_shown(monkeypatch, flags, shown):
    flags = ["--observe-action", "--observe-reward", "--no-norm-obs", *flags]
    train("--gym-id", register(monkeypatch, Toy), *flags, script=ppo)
    policy, obs = load_policy("run"), np.ones(1)
    seen = inputs_of(policy)
    action = policy.act(obs)
    with pytest.raises(UsageError, match="reward=reward"):
        policy.act(obs)
    with pytest.raises(UsageError, match="finite"):
        policy.act(obs, reward=np.nan)
    policy.act(obs, reward=-3)
    policy.reset()
    policy.act(obs, reward=7)
    assert [x["vector"][0].tolist() for x in seen] == [[1, 0, 0, 0], [1, 1 - action, action, shown], [1, 0, 0, 0]]


def test_every_tool_shows_the_reward_by_the_runs_frozen_statistics(monkeypatch, capsys):
    train("--gym-id", register(monkeypatch, Toy), "--observe-reward", script=ppo)
    edit(envs={"last_stats": {"mean": [2.0], "var": [0.25], "count": 1}})
    seen, script = [], read_run(Path("run"), None).script
    forward = script.Encoder.forward
    monkeypatch.setattr(script.Encoder, "forward", lambda self, obs: seen.append(obs) or forward(self, obs))
    tools = (
        lambda: scored(capsys, "--num-envs", 1),
        lambda: video.film(read_run(Path("run"), None), Path("film.mp4"), seconds=5),
        lambda: collected("run", "--steps", 8),
    )
    for tool in tools:
        seen.clear()
        tool()
        assert [obs["vector"][0, 1].item() for obs in seen[:8]] == [0, -2, 0, 2] * 2


class Thermostat(Toy):
    action_space = spaces.Box(np.float32([16, -0.01]), np.float32([26, 0.01]))


@pytest.mark.parametrize(("flags", "expected"), [([], [23.5, -0.005]), (["--no-rescale-actions"], [16, -0.01])])
def test_actions_are_in_the_tasks_units(monkeypatch, flags, expected):
    train("--gym-id", register(monkeypatch, Thermostat), *flags, script=ppo)
    weights = checkpoint()["agent"]["actor.2.weight"]
    edit(agent={"actor.2.weight": 0 * weights, "actor.2.bias": torch.tensor([0.5, -0.5])})
    np.testing.assert_allclose(load_policy("run").act(np.zeros(1), greedy=True), expected, rtol=1e-6)
    np.testing.assert_allclose(collected("run", "--greedy", "--steps", 1)[0].actions, [expected], rtol=1e-6)


class Picture(Toy):
    """A black picture with one bright pixel."""

    observation_space = spaces.Box(0, 255, (36, 36, 1), np.uint8)

    def __init__(self, brightness):
        super().__init__()
        self.picture = np.zeros((36, 36, 1), np.uint8)
        self.picture[0, 0] = brightness

    def show(self):
        return self.picture * (self.t % 2 == 0), {}


@pytest.mark.parametrize(("trained", "played", "dtype"), [(9, 200, torch.float32), (200, 9, torch.uint8)])
def test_images_are_treated_as_in_the_run_whatever_the_first_one_shows(monkeypatch, trained, played, dtype):
    train("--gym-id", register(monkeypatch, Picture, brightness=trained), "--frame-stack", 2, script=ppo)
    seen = []
    for brightness in (trained, played):
        policy = load_policy("run", env_kwargs={"brightness": brightness})
        seen.append(inputs_of(policy))
        policy.act(np.ones((36, 36, 1), np.uint8))
    assert seen[1][0]["image0"].dtype == dtype
    assert torch.equal(seen[0][0]["image0"], seen[1][0]["image0"])


def test_a_discrete_value_out_of_range_is_refused():
    train("--gym-id", "FrozenLake-v1", script=ppo)
    policy = load_policy("run")
    policy.act(15)
    with pytest.raises(UsageError, match="is -1, outside the range 0 to 15"):
        policy.act(-1)


def test_loading_leaves_the_callers_generators_alone():
    def draws(between):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        between()
        return random.random(), np.random.rand(), torch.rand(()).item()

    train(script=ppo)
    assert draws(lambda: load_policy("run").make_env()) == draws(lambda: None)


def test_a_changed_atari_game_is_played_as_registered(monkeypatch):
    spec = replace(ppo.find_task("ALE/Pong-v5")[0], id="Short-v0", max_episode_steps=2)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    env = video.make_single_env(ppo, ppo.Args(gym_id=spec.id), "rgb_array")
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(2)] == [False, True]
    assert env.render().shape == (210, 160, 3)


# ---- Success


class Luck(Toy):
    """Of every four episodes one succeeds, two fail, and one does not say. Each claims success until its last step."""

    episodes = 0

    def step(self, action):
        *results, _ = super().step(action)
        if self.t < self.length:
            return *results, {"is_success": True}
        self.episodes += 1
        return *results, {"is_success": np.float32(self.episodes % 4 == 1)} if self.episodes % 4 else {}


def test_the_success_rate_is_that_of_the_last_infos(monkeypatch, capsys):
    train("--gym-id", register(monkeypatch, Luck), script=ppo)
    result = scored(capsys, "--episodes", 8, "--num-envs", 2)
    assert result["success_rate"] == 0.25
    assert "success_rate 0.25 (95% interval 0.03 to 0.65)" in evaluate.describe(result)  # Clopper and Pearson's
    result = scored(capsys, "--gym-id", register(monkeypatch, Toy))
    assert (result["success_rate"], result["success_ci95"]) == (None, None)
    assert "success" not in evaluate.describe(result)


@pytest.mark.filterwarnings("ignore:.*share an object")
def test_maml_has_a_success_rate_over_its_tasks(monkeypatch, capsys):
    class Graded(Drift):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": self.reward > 0.5}

    flags = ["--num-tasks=3", "--num-envs=2", "--max-episode-steps=3", "--hidden-dim=4", "--total-timesteps=36"]
    maml.main(["--gym-id", register(monkeypatch, Graded), *flags, "--run-dir=run"])
    result = scored(capsys, "--episodes", 7)
    assert 0 < result["success_rate"] == np.mean(np.array(result["returns"]) > 1.5) < 1


# ---- Episodes that never end


@pytest.fixture
def little_patience(monkeypatch):
    monkeypatch.setattr(patience, "LONGEST_EPISODE", 30)
    monkeypatch.setattr(patience, "LONGEST_IF_NONE_EVER_ENDED", 10)


@pytest.mark.parametrize(("length", "steps"), [(0, 10), (4, 30)])
def test_an_endless_episode_gets_a_message(monkeypatch, little_patience, length, steps):
    train("--gym-id", register(monkeypatch, Toy, length=length), script=ppo)
    message = f"not ended in {steps} steps.*--max-steps.*--max-episode-steps"
    for tool, flags in ((evaluate, []), (collect, ["--dataset-id", "toy-v0"])):
        with pytest.raises(SystemExit, match=message):
            tool.main(["run", "--env-kwargs", '{"length": 0}', *flags])


@pytest.mark.parametrize("flag", ["--max-steps", "--max-episode-steps"])
def test_either_flag_lets_an_endless_task_be_played(monkeypatch, capsys, little_patience, flag):
    train("--gym-id", register(monkeypatch, Toy, length=0), script=ppo)
    assert scored(capsys, flag, 40)["lengths"] == [40] * 4
    episodes = collected("--gym-id", "Toy-v0", flag, 40, "--steps", 80)
    assert [episode.truncations.tolist() for episode in episodes] == [[False] * 39 + [True]] * 2


def test_collect_names_a_mistake_in_the_task(monkeypatch):
    monkeypatch.setattr(Toy, "step", lambda self, action: (np.zeros(1, np.float32), None, False, False, {}))
    with pytest.raises(SystemExit, match="reward"):
        collected("--gym-id", register(monkeypatch, Toy))
