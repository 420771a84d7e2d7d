"""What the user registered is what is played."""

import random
from dataclasses import replace

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import WrapperSpec
from minigrid.envs import EmptyEnv
from quizzes import Dial, Quiz
from tiny_runs import make_envs, read, train
from toy_envs import Counter, register


def like(monkeypatch, stock, **changes):
    """Register a variant of a stock task until the test ends."""
    monkeypatch.setitem(gym.registry, "Variant-v0", replace(gym.spec(stock), id="Variant-v0", **changes))
    return "Variant-v0"


def first_return(gym_id):
    envs = make_envs("--gym-id", gym_id, "--num-envs", 1, "--num-minibatches", 1)
    while not envs.recent_returns:
        envs.step(torch.zeros(1, 1, dtype=torch.long))
    return envs.recent_returns[0]


def test_a_wrapper_and_a_time_limit_on_a_game(monkeypatch):
    pay = WrapperSpec("ClipReward", "gymnasium.wrappers:ClipReward", {"min_reward": 3, "max_reward": 3})
    assert first_return(like(monkeypatch, "ALE/Pong-v5", additional_wrappers=(pay,), max_episode_steps=6)) == 18


def test_a_patched_game(monkeypatch):
    step = ale_py.AtariEnv.step
    monkeypatch.setattr(ale_py.AtariEnv, "step", lambda env, action: (step(env, action)[0], 4.0, True, False, {}))
    assert first_return("ALE/Pong-v5") == 4


def test_a_stock_game_under_another_id_keeps_the_batched_emulator(monkeypatch):
    assert make_envs("--gym-id", like(monkeypatch, "ALE/Pong-v5")).atari


@pytest.mark.parametrize(
    "wrapper, shapes",
    [
        ("ImgObs", {"image0": (7, 7, 3)}),
        ("FullyObs", {"image0": (5, 5, 3), "vector": (4,)}),
        ("RGBImgPartialObs", {"image0": (56, 56, 3), "vector": (4,)}),
        ("OneHotPartialObs", {"image0": (7, 7, 20), "vector": (4,)}),
        ("FlatObs", {"vector": (7 * 7 * 3 + 96 * 28,)}),
    ],
)
def test_minigrids_own_wrappers_choose_what_is_shown(monkeypatch, wrapper, shapes):
    added = WrapperSpec(f"{wrapper}Wrapper", f"minigrid.wrappers:{wrapper}Wrapper", {})
    gym_id = like(monkeypatch, "MiniGrid-Empty-5x5-v0", additional_wrappers=(added,))
    assert make_envs("--gym-id", gym_id).shapes == shapes
    train("--gym-id", gym_id)
    assert read("summary")["max_logprob_drift"] < 1e-3


class Lamp(EmptyEnv):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.observation_space["lamp"] = gym.spaces.Discrete(3)

    def gen_obs(self):
        return super().gen_obs() | {"lamp": 2}


def test_a_key_that_is_added_to_minigrid_is_shown(monkeypatch):
    seen = make_envs("--gym-id", register(monkeypatch, Lamp), "--no-norm-obs").obs["vector"][0]
    stock = make_envs("--gym-id", "MiniGrid-Empty-8x8-v0", "--no-norm-obs").obs["vector"][0]
    assert seen.tolist() == [*stock.tolist(), 0, 0, 1]


class Compass(EmptyEnv):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.observation_space = gym.spaces.Box(0, 8, (2,))

    def gen_obs(self):
        return np.float32(self.agent_pos)


def test_a_minigrid_task_may_show_something_else(monkeypatch):
    assert make_envs("--gym-id", register(monkeypatch, Compass), "--no-norm-obs").obs["vector"][0].tolist() == [1, 1]


class Tally(Counter):
    """Pays the count that it keeps in the list that it was given."""

    def __init__(self, book):
        super().__init__()
        self.book = book

    def step(self, action):
        self.book.append(action)
        self.reward = len(self.book)
        return super().step(action)


def test_environments_share_no_arguments(monkeypatch):
    assert make_envs("--gym-id", register(monkeypatch, Tally, book=[])).vector.num_envs == 2
    for flags in ([], ["--env-kwargs", '{"book": []}']):
        envs = make_envs("--gym-id", "Toy-v0", *flags)
        for _ in range(3):
            envs.step(torch.zeros(2, 1, dtype=torch.long))
        assert list(envs.recent_returns) == [1 + 2 + 3] * 2


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1).item()])
def test_the_seed_fixes_what_a_constructor_draws(monkeypatch, draw):
    gym_id = register(monkeypatch, lambda: Quiz(wage=draw()))
    for folder, seed in (("first", 1), ("again", 1), ("other", 2)):
        train("--gym-id", gym_id, "--seed", seed, "--total-timesteps", 24, folder=folder)
    first, again, other = (read("summary", folder)["final_return"] % 1 for folder in ("first", "again", "other"))
    assert first == again != other


def test_every_reset_has_no_options(monkeypatch):
    given = []

    class Listener(Counter):
        def reset(self, *, seed=None, options=None):
            given.append(options)
            return super().reset(seed=seed)

    train("--gym-id", register(monkeypatch, Listener))
    assert len(given) > 4 and all(options is None for options in given)


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("wage", [np.array([100.0]), np.array([[100]]), torch.tensor(100.0)], ids=repr)
def test_a_reward_may_be_an_array_of_one_number(monkeypatch, wage):
    def make():
        env = Dial([-1], [1])
        env.wage, env.mark = wage, lambda action: 0
        return env

    train("--gym-id", register(monkeypatch, make), "--total-timesteps", 24)
    assert read("summary")["final_return"] == 1000
