"""Action masks are checked, and no illegal action is taken."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from quirky_tasks import Plain, flags_for, quirky
from tiny_runs import logged, make_envs, train

from rightnet import ppo, ppo_lstm
from rightnet.plumbing.errors import UsageError

CHOICES = spaces.MultiDiscrete([2, 3], start=[5, -1])


def masking(via, mask_at, space=Plain.action_space, **members):
    """A task whose mask at step t is `mask_at(t)`."""
    if via == "info":
        members["tell"] = lambda self: {} if mask_at(self.t) is None else {"action_mask": mask_at(self.t)}
    elif via == "method":
        members["action_masks"] = lambda self: mask_at(self.t)
    else:
        members["observation_space"] = spaces.Dict({"action_mask": spaces.MultiBinary(len(mask_at(0)))})
        members["show"] = lambda self: {"action_mask": np.array(mask_at(self.t), np.int8)}
    return quirky(action_space=space, **members)


def masks_seen(*flags, steps=6):
    envs = make_envs(*flags)
    seen = [envs.obs.get("mask")]
    for _ in range(steps):
        envs.step(torch.zeros(2, *envs.action_space.shape, dtype=torch.long))
        seen.append(envs.obs.get("mask"))
    return [mask if mask is None else mask[0].int().tolist() for mask in seen]


@pytest.mark.parametrize("script", [ppo, ppo_lstm])
@pytest.mark.parametrize("via", ["info", "method", "observation"])
@pytest.mark.parametrize("many, limit", [(False, None), (False, 3), (True, 3)])
def test_no_illegal_action_is_taken(monkeypatch, script, via, many, limit):
    """One action is legal at each step, and none at the last, whether the task or the time limit ends the episode."""
    last, taken = limit or 5, []

    def mask_at(t):
        flat = [*np.eye(2)[t % 2], *np.eye(3)[t % 3]] if many else np.eye(3)[t % 3]
        return np.array(flat, np.int8) * (t < last)

    def step(self, action):
        taken.append((np.ravel(action).tolist(), [5 + self.t % 2, self.t % 3 - 1] if many else [self.t % 3]))
        return Plain.step(self, action)

    task = masking(via, mask_at, CHOICES if many else spaces.Discrete(3), step=step)
    train(*flags_for(monkeypatch, task, max_episode_steps=limit), "--total-timesteps", 32, script=script)
    assert len(taken) == 32 and all(action == legal for action, legal in taken)
    assert max(logged("losses/entropy")) < 1e-6


@pytest.mark.parametrize(
    "mask",
    [
        [1, 0, 0, 1, 1],
        np.array([1.0, 0, 0, 1, 1]),
        torch.tensor([True, False, False, True, True]),
        (np.array([1, 0], np.int8), np.array([0, 1, 1], np.int8)),
        [[True, False], [False, True, True]],
    ],
)
def test_the_forms_of_a_multidiscrete_mask(monkeypatch, mask):
    flags = flags_for(monkeypatch, masking("info", lambda t: mask, CHOICES))
    assert masks_seen(*flags, steps=1) == [[1, 0, 0, 0, 1, 1]] * 2  # each choice is padded to three options


@pytest.mark.parametrize("via, source", [("info", "info["), ("method", "action_masks()"), ("observation", "obs[")])
def test_a_mask_that_allows_nothing_names_the_step(monkeypatch, via, source):
    flags = flags_for(monkeypatch, masking(via, lambda t: [1, 1, 0] if t != 3 else [0, 0, 0]))
    with pytest.raises(SystemExit) as caught:
        train(*flags)
    where = "environment 0 of Quirky-v0, at step 3 of its episode (step 6 of the run)"
    assert f"{where}: the action mask from {source}" in str(caught.value) and "allows nothing" in str(caught.value)
    train(*flags, "--no-action-mask", folder="ignoring")


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize(
    "mask, words",
    [
        ([1, 1, 0, 0, 0], "allows nothing for choice 1"),
        (([0, 0], [1, 1, 1]), "allows nothing for choice 0"),
        ([1, 1, 1], "has 3 entries, not 5"),
        (True, "has 1 entries, not 5"),
        ([], "has 0 entries, not 5"),
        (([1, 1, 1], [1, 1]), "has parts of sizes [3, 2], not [2, 3]"),
        ([0, 3], "holds 3, as if it listed the legal actions"),
        (np.arange(5), "holds 2, as if it listed the legal actions"),
        ([0, -np.inf, 0, 0, 0], "holds -inf, as if it were to be added to the logits"),
        ([1, 0.5, 1, 1, 1], "holds 0.5"),
        ([1, np.nan, 1, 1, 1], "holds nan"),
        ({0, 3}, "is {0, 3}"),
        ("11111", "is '11111'"),
    ],
)
def test_a_faulty_mask(monkeypatch, mask, words, step):
    flags = flags_for(monkeypatch, masking("info", lambda t: mask if t == step else [1] * 5, CHOICES))
    with pytest.raises(UsageError) as caught:
        masks_seen(*flags)
    assert words in str(caught.value) and f"step {step} of its episode" in str(caught.value)
    assert masks_seen(*flags, "--no-action-mask") == [None] * 7


@pytest.mark.parametrize("via", ["info", "method"])
@pytest.mark.parametrize("missing", [0, 2])
def test_where_the_mask_is_missing_all_is_legal_and_that_is_said_once(monkeypatch, capsys, via, missing):
    seen = masks_seen(*flags_for(monkeypatch, masking(via, lambda t: None if t == missing else [0, 1, 0])))
    assert seen == [[1, 1, 1] if t % 5 == missing else [0, 1, 0] for t in range(7)]
    assert capsys.readouterr().err.count("gives an action mask only at times") == 1


def test_the_last_step_needs_no_mask(monkeypatch, capsys):
    masks_seen(*flags_for(monkeypatch, masking("info", lambda t: None if t == 3 else [0, 1, 0]), max_episode_steps=3))
    assert not capsys.readouterr().err


def test_a_mask_that_nothing_foretold_is_refused(monkeypatch):
    late = json.loads('{"action_mask": [0, 1, 0]}')
    with pytest.raises(UsageError, match=r"step 2 of its episode.*the first `reset` gave no mask"):
        masks_seen(*flags_for(monkeypatch, quirky(tell=lambda self: dict(late) if self.t == 2 else {})))


@pytest.mark.parametrize("via", ["info", "method", "observation"])
def test_a_mask_on_a_box_is_said_not_to_be_honoured(monkeypatch, capsys, via):
    flags = flags_for(monkeypatch, masking(via, lambda t: [1, 0], spaces.Box(-1, 1, (2,))))
    masks_seen(*flags)
    assert capsys.readouterr().err.count("action mask, which is not honoured") == 1
    masks_seen(*flags, "--no-action-mask")
    assert not capsys.readouterr().err
