"""Export a run, and play its file in ONNX Runtime."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tiny_runs import checkpoint

from rightnet.tools.deploy import command as deploy


class Noise(gym.Env):
    """Shows samples of its space for twelve steps, and pays noise in large units."""

    def __init__(self, sees=spaces.Box(-1, 1, (3,)), acts=spaces.Box(-9, 9, (2,))):  # noqa: B008
        self.observation_space, self.action_space = sees, acts

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), self.info()

    def info(self):
        return {}

    def step(self, action):
        assert action in self.action_space, action
        self.steps += 1
        return self.observation_space.sample(), 500 * self.np_random.normal(), self.steps == 12, False, self.info()


class Guarded(Noise):
    """Allows about half of the options, and insists on that."""

    def info(self):
        options = np.ravel(getattr(self.action_space, "nvec", getattr(self.action_space, "n", 0)))
        self.legal = [self.np_random.permutation(count) % 2 == 0 for count in options]
        return {"action_mask": np.concatenate(self.legal).astype(np.int8)}

    def step(self, action):
        assert all(legal[x] for legal, x in zip(self.legal, np.ravel(action - self.action_space.start)))
        return super().step(action)


def stir(folder="run"):
    """A barely trained agent does the same whatever it sees, which would hide most faults."""
    saved = checkpoint(folder)
    for x in saved["agent"].values():
        x.add_(torch.randn_like(x) * (x[0].numel() ** -0.5 if x.ndim > 1 else 0.1))
    torch.save(saved, f"{folder}/checkpoint.pt")


def export(*flags, folder="run"):
    import onnxruntime

    deploy.main([folder, "--episodes=3", *flags])
    return onnxruntime.InferenceSession("policy.onnx")


def inputs_of(session):
    return {given.name: (given.type.removeprefix("tensor"), *given.shape[1:]) for given in session.get_inputs()}


def blank_state(session, batch=1):
    return np.zeros((batch, inputs_of(session)["state"][1]), np.float32)
