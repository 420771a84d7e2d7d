"""Action masks in the PPO scripts."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from architectures import ARCHITECTURES
from gymnasium import spaces
from tiny_runs import logged, read, train
from toy_envs import register

from rightnet import ppo
from rightnet.plumbing.masks import legal_actions, mask_illegal


class Doors(gym.Env):
    """Two doors of each row are open, and a shut one raises. The higher pays 1. Nothing is open after five steps."""

    def __init__(self, source="info", rows=(6,)):
        self.source, self.rows = source, rows
        self.action_space = spaces.MultiDiscrete(rows) if len(rows) > 1 else spaces.Discrete(rows[0], start=3)
        mask = {"action_mask": spaces.MultiBinary(sum(rows))} if source == "observation" else {}
        self.observation_space = spaces.Dict({"step": spaces.Discrete(6)} | mask)
        self.mask = np.zeros(sum(rows), np.int8)  # always the same buffer
        if source == "method":
            self.action_masks = lambda: [bool(x) for x in self.mask]

    def show(self):
        self.open = [self.np_random.choice(size, 2, replace=False) for size in self.rows]
        rows = [np.isin(np.arange(size), doors) & (self.t < 5) for size, doors in zip(self.rows, self.open)]
        self.mask[:] = np.concatenate(rows)
        obs = {"step": self.t} | ({"action_mask": self.mask} if self.source == "observation" else {})
        infos = {"info": {"action_mask": self.mask}, "tuple": {"action_mask": tuple(rows)}}
        return obs, infos.get(self.source, {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def step(self, action):
        chosen = np.ravel(action - self.action_space.start)
        if any(door not in doors for door, doors in zip(chosen, self.open)):
            raise PermissionError(f"{action} is shut")
        reward = float(chosen[0] == self.open[0].max())
        self.t += 1
        obs, info = self.show()
        return obs, reward, self.t == 5, False, info


pytestmark = pytest.mark.filterwarnings("ignore:.*share an object")


def test_the_layout_is_that_of_the_logits():
    space = spaces.MultiDiscrete([2, 3])
    legal = legal_actions(space, [np.array([0, 1, 1, 0, 1]), ([1, 0], [0, 1, 0]), None])
    assert legal.astype(int).tolist() == [[0, 1, 0, 1, 0, 1], [1, 0, 0, 0, 1, 0], [1, 1, 0, 1, 1, 1]]


def test_illegal_actions_have_no_probability_no_entropy_and_no_gradient():
    logits = torch.tensor([[math.log(1), 50.0, math.log(3)]], requires_grad=True)
    masked = mask_illegal(logits, {"mask": torch.tensor([[True, False, True]])})
    logprob, entropy = ppo.Categorical([3]).logprob_and_entropy(masked, torch.tensor([[2]]))
    assert logprob.item() == pytest.approx(math.log(0.75))
    assert entropy.item() == pytest.approx(-0.25 * math.log(0.25) - 0.75 * math.log(0.75))
    assert torch.autograd.grad(logprob, logits)[0][0].tolist() == pytest.approx([-0.25, 0, 0.25])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_acts_and_trains_under_the_mask(monkeypatch, name):
    script, flags = ARCHITECTURES[name]
    train("--gym-id", register(monkeypatch, Doors), *flags, "--total-timesteps", 48, script=script)
    assert read("summary")["max_logprob_drift"] < 1e-4
    assert logged("losses/entropy")[0] == pytest.approx(math.log(2), abs=0.01)  # two doors, not six


@pytest.mark.parametrize("limit", [[], ["--max-episode-steps", 3]])
@pytest.mark.parametrize("source", ["info", "tuple", "method", "observation"])
def test_each_source_masks_each_choice(monkeypatch, source, limit):
    train("--gym-id", register(monkeypatch, Doors, source=source, rows=(3, 7)), *limit, "--total-timesteps", 48)
    assert logged("losses/entropy")[0] == pytest.approx(2 * math.log(2), abs=0.01)


def test_it_learns_the_best_legal_action(monkeypatch):
    flags = ["--num-envs", 8, "--num-steps", 32, "--update-epochs", 4, "--hidden-dim", 32, "--learning-rate", 1e-2]
    train("--gym-id", register(monkeypatch, Doors), *flags, "--total-timesteps", 4096, script=ppo)
    assert read("summary")["final_return"] > 4.5  # chance is 2.5, and the best 5


def test_the_mask_can_be_turned_off(monkeypatch):
    with pytest.raises(PermissionError):
        train("--gym-id", register(monkeypatch, Doors), "--no-action-mask")


def test_action_masks_may_be_an_attribute(monkeypatch):
    def make():
        env = Doors(source="attribute")
        env.action_masks = env.mask
        return env

    train("--gym-id", register(monkeypatch, make))
    assert logged("losses/entropy")[0] == pytest.approx(math.log(2), abs=0.01)


def test_a_mask_that_a_wrapper_has_flattened_away_is_pointed_out(monkeypatch, capsys):
    with pytest.raises(PermissionError):
        train("--gym-id", register(monkeypatch, lambda: gym.wrappers.FlattenObservation(Doors("observation"))))
    assert "action_mask in its observation, but under a wrapper" in capsys.readouterr().err


def test_a_stack_of_masks_is_refused(monkeypatch):
    with pytest.raises(SystemExit, match="a stack of 2 masks"):
        train("--gym-id", register(monkeypatch, lambda: gym.wrappers.FrameStackObservation(Doors("observation"), 2)))
