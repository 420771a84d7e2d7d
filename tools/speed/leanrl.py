"""Times LeanRL's PPO for Atari, run from the user's own checkout, which is not changed.

It needs tensordict. It also imports envpool, the old Gym and W&B, and gets stand-ins for them. The one for envpool is
ALE's own batch, so that both sides have the same emulator. On CUDA it is compiled and has its CUDA graphs.
"""

from __future__ import annotations

import ast
import importlib.metadata
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import gymnasium as gym
import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv

from rightnet.stored.protocols import Json

from .cases import LEANRL_FILE
from .clock import ENDLESS, Clock, TimeIsUp

SAME_SETTINGS = ("num_envs", "num_steps", "num_minibatches", "update_epochs", "learning_rate", "clip_coef", "seed")


class Pool:
    """The run's game on four stacked frames, behind envpool's interface. A lost life ends an episode."""

    def __init__(self, args: Json, threads: int) -> None:
        registered = gym.spec(args["gym_id"]).kwargs
        sticky = registered["repeat_action_probability"]
        self.games = AtariVectorEnv(
            registered["game"], args["num_envs"], num_threads=threads, repeat_action_probability=sticky
        )
        self.num_envs = args["num_envs"]
        self.seed = args["seed"]
        self.action_space = self.games.single_action_space
        self.observation_space = self.games.single_observation_space

    def reset(self) -> np.ndarray:
        frames, info = self.games.reset(seed=self.seed)
        self.lives = info["lives"]
        return frames

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        frames, rewards, terminated, truncated, info = self.games.step(actions)
        dones = terminated | truncated | (info["lives"] < self.lives)
        self.lives = info["lives"]
        rewards = rewards.astype(np.float32)
        return frames, rewards, dones, {"reward": rewards, "terminated": terminated, "lives": self.lives}


class Wrapper:
    """The old Gym's."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self) -> Any:
        return self.env.reset()

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def close(self) -> None:
        pass


@dataclass
class TickingBar:
    """Stands in for the progress bar over its iterations, and ticks the clock at the end of each."""

    iterations: Iterable[int]
    clock: Clock
    steps: int

    def __iter__(self) -> Iterator[int]:
        for iteration in self.iterations:
            yield iteration
            self.clock.tick(iteration * self.steps)

    def set_description(self, text: str) -> None:
        pass


def its_flags(args: Json, device: str) -> list[str]:
    settings = [f"--{name.replace('_', '-')}={args[name]}" for name in SAME_SETTINGS]
    on_device = ["--compile", "--cudagraphs"] if device.startswith("cuda") else ["--no-cuda"]
    return [*settings, f"--total-timesteps={ENDLESS}", *on_device]


def adapted(path: Path) -> ast.Module:
    """Without its import of tqdm, and without its patch of torch's Categorical, which newer torch refuses."""
    tree = ast.parse(path.read_bytes())
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith(("Categorical.", "import tqdm"))]
    return tree


def detach(acting: torch.nn.Module, learning: torch.nn.Module) -> None:
    """It acts by the learning network's own weights, without gradients. Newer tensordict leaves those switched on."""
    for weight, source in zip(acting.parameters(), learning.parameters(), strict=True):
        weight.requires_grad_(False).data = source.data


def time_training(order: Json, clock: Clock) -> Json:
    args, path = order["args"], Path(order["leanrl"], LEANRL_FILE)
    if order["device"].startswith("cuda:"):
        torch.cuda.set_device(order["device"])
    torch.set_num_threads(order["threads"])
    pool = Pool(args, min(order["threads"], args["num_envs"]))
    stand_ins: dict[str, Any] = {
        "envpool": SimpleNamespace(make=lambda *_, **__: pool),
        "gym": SimpleNamespace(Wrapper=Wrapper, spaces=gym.spaces),
        "wandb": MagicMock(),
    }
    peer = ModuleType("__main__")
    vars(peer)["__file__"] = str(path)

    def begin_loop(iterations: Iterable[int]) -> TickingBar:
        detach(peer.agent_inference, peer.agent)
        return TickingBar(iterations, clock, args["num_envs"] * args["num_steps"])

    vars(peer)["tqdm"] = SimpleNamespace(tqdm=begin_loop)
    sys.modules.update(stand_ins, __main__=peer)
    sys.argv = [str(path), *its_flags(args, order["device"])]
    with suppress(TimeIsUp):
        exec(compile(adapted(path), path, "exec", dont_inherit=True), vars(peer))
    return {
        "parameters": sum(weight.numel() for weight in peer.agent.parameters()),
        "versions": {"tensordict": importlib.metadata.version("tensordict")},
    }
