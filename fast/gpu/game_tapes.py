"""A tape of one rollout of Atari games. It stands in for them, so that the lesson can play that rollout again."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]


class Tape:
    """`envs` is a copy of the script's `Envs` from before the rollout, which plays from this tape."""

    def __init__(self, envs: Any, steps: int) -> None:
        def blank(*names: str) -> dict[str, Array]:
            arrays = {name: getattr(envs.vector, name) for name in names}
            return {name: np.zeros((steps, *x.shape), x.dtype) for name, x in arrays.items()}

        self.actions = np.zeros((steps, envs.vector.num_envs), np.int64)
        self.stepped = blank("frames", "rewards", "terminated", "truncated", "lives")
        self.after_reset = blank("frames", "lives")
        self.position = 0
        self.envs = deepcopy(envs, {id(envs.vector): self})

    def note_step(self, step: int, rows: slice, games: Any) -> None:
        for name, x in self.stepped.items():
            x[step, rows] = getattr(games, name)[rows]

    def note_reset(self, step: int, rows: slice, games: Any) -> None:
        for name, x in self.after_reset.items():
            x[step, rows] = getattr(games, name)[rows]

    def step(self, actions: Array) -> tuple[Any, ...]:
        frames, rewards, terminated, truncated, lives = (x[self.position] for x in self.stepped.values())
        self.position += 1
        return frames, rewards, terminated, truncated, {"lives": lives}

    def reset(self, options: dict[str, Any]) -> tuple[Array, dict[str, Array]]:
        frames, lives = (x[self.position - 1] for x in self.after_reset.values())
        return frames, {"lives": lives}

    def dub(self, agent: Any) -> Any:
        return Dubbed(agent, self)


class Dubbed:
    """The agent, but it takes the actions that the games were sent."""

    def __init__(self, agent: Any, tape: Tape) -> None:
        self.agent = agent
        self.tape = tape
        self.step = getattr(agent, "step", None)
        self.distribution = self
        self.logprob_and_entropy = agent.distribution.logprob_and_entropy

    def __call__(self, obs: dict[str, Tensor]) -> Any:
        return self.agent(obs)

    def sample(self, policy: Tensor) -> Tensor:
        return torch.from_numpy(self.tape.actions[self.tape.position, :, None]).to(policy.device)
