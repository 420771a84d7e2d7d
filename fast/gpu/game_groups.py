"""A group of Atari games, and the CUDA graph that acts for them.

The graph uploads the frames from pinned memory, runs the lesson's agent, draws the actions, writes the step into the
rollout and downloads the actions. The host launches it, and waits once.

Shapes: G games, T steps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rightnet.fast.trust import paused

from . import graphs

Array = NDArray[Any]
Tensors = dict[str, Tensor]


def step_of(agent: Any, function: Any, image: Tensor, state: Tensors, starts: Tensor) -> tuple[Tensor, Tensor, Tensors]:
    """`function` is the agent's `step`, or an agent without memory itself. That one's state is empty."""
    if hasattr(agent, "core"):
        return function({"image0": image}, state, starts)
    policy, value = function({"image0": image})
    return policy, value, {}


def push(stacks: Array, frames: Array, starts: Array) -> None:
    """Make these frames [G, 1, height, width] the newest in their stacks [G, height, width, K], in place."""
    if stacks.shape[-1] > 1:
        flat = stacks.reshape(-1)  # far faster than a shift along the last axis
        flat[:-1] = flat[1:]
        stacks[starts] = 0
    stacks[..., -1] = frames[:, 0]


class Group:
    def __init__(self, agent: Any, games: range, shape: tuple[int, ...], steps: int) -> None:
        self.agent = agent
        self.games = games
        self.rows = slice(games.start, games.stop)
        self.steps = steps
        self.device = next(agent.parameters()).device
        pinned = partial(torch.zeros, pin_memory=self.device.type == "cuda")
        self.images = pinned((len(games), *shape), dtype=torch.uint8)
        self.starts = pinned(len(games), dtype=torch.bool)
        self.actions = pinned((len(games), 1), dtype=torch.long)
        self.has_acted = graphs.Mark(self.device)
        self.clock = torch.zeros(1, dtype=torch.long, device=self.device)  # the step that the graph writes next
        blank = agent.core.initial_state(len(games)) if hasattr(agent, "core") else {}
        self.state = {name: value.clone() for name, value in blank.items()}
        self.cache: Tensors = {}  # what the core adds to its state in a rollout's first step
        self.record: Tensors = {}  # the rollout, as [G, T, ...]
        self.first = self.capture(uses_cache=False)
        self.later = self.capture(uses_cache=True) if self.cache else self.first

    def capture(self, uses_cache: bool) -> Callable[[], None]:
        with paused():
            replay, _ = graphs.capture(partial(self.act, uses_cache), self.device)
        return replay

    @torch.no_grad()
    def act(self, uses_cache: bool) -> None:
        images = self.images.to(self.device, non_blocking=True)
        starts = self.starts.to(self.device, non_blocking=True)
        state = self.state | self.cache if uses_cache else dict(self.state)
        with self.device:  # a core may make its blank state without naming a device
            policy, value, state = step_of(self.agent, getattr(self.agent, "step", self.agent), images, state, starts)
        actions = self.agent.distribution.sample(policy)
        self.actions.copy_(actions, non_blocking=True)
        self.write(images=images, starts=starts, policies=policy, actions=actions, values=value)
        self.keep({name: x.clone() for name, x in state.items()})  # one entry may be a view of another's old value

    def write(self, **step: Tensor) -> None:
        for name, x in step.items():
            if name not in self.record:  # in the warm-up before the capture
                self.record[name] = x.new_zeros(len(x), self.steps, *x.shape[1:])
            self.record[name].index_copy_(1, self.clock, x[:, None])
        self.clock.add_(1).remainder_(self.steps)

    def keep(self, state: Tensors) -> None:
        for name, x in state.items():
            kept = self.state if name in self.state else self.cache
            kept.setdefault(name, x).copy_(x)

    def begin(self, images: Array, starts: Array, state: Tensors) -> None:
        """Take this group's part of what all the games begin a rollout with."""
        self.images.numpy()[:] = images[self.rows]
        self.starts.numpy()[:] = starts[self.rows]
        self.clock.zero_()
        for name, x in self.state.items():
            x.copy_(state[name][self.rows])

    def launch(self, step: int) -> None:
        (self.later if step else self.first)()
        self.has_acted.set()

    def wait(self) -> Tensor:
        """The actions of the last launch."""
        self.has_acted.wait()
        return self.actions

    def see(self, frames: Array, starts: Array) -> None:
        push(self.images.numpy(), frames, starts)
        self.starts.numpy()[:] = starts

    @torch.no_grad()
    def value_of(self, frames: Array) -> Tensor:
        """The critic's value of these frames as the next of the episodes under way. The state stays as it is."""
        stacks = self.images.numpy().copy()
        goes_on = np.zeros(len(stacks), bool)
        push(stacks, frames, goes_on)
        images, starts = (torch.from_numpy(x).to(self.device) for x in (stacks, goes_on))
        _, value, _ = step_of(self.agent, getattr(self.agent, "step", self.agent), images, dict(self.state), starts)
        return value
