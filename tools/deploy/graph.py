"""One step of a trained agent as a single module: raw observations and a flat state in, an action and a state out.

The state is [B, n] float32. It holds a 1 once the episode has begun, the last action, the earlier frames, and the
core's own state. So zeros start an episode, whatever the core starts from.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rightnet.assistant.frozen.actions import ShownAction, TaskActions
from rightnet.assistant.frozen.inputs import Frames, Scale, flatten
from rightnet.plumbing.actions import count_numbers, count_options
from rightnet.plumbing.masks import legal_actions
from rightnet.stored.protocols import Tensors, has_memory

from .task import RawTask


class Layout:
    """Packs named tensors [B, ...] of any type into one float32 matrix, and unpacks them."""

    def __init__(self, examples: Tensors) -> None:
        self.kinds = {name: (x.shape[1:], x.dtype) for name, x in examples.items()}
        self.sizes = [math.prod(shape) * (1 + dtype.is_complex) for shape, dtype in self.kinds.values()]

    def pack(self, parts: Tensors) -> Tensor:
        reals = (torch.view_as_real(x) if x.is_complex() else x for x in map(parts.__getitem__, self.kinds))
        return torch.cat([flatten(x).float() for x, size in zip(reals, self.sizes) if size], 1)

    def unpack(self, state: Tensor) -> Tensors:
        parts = {}
        for (name, (shape, dtype)), x in zip(self.kinds.items(), state.split(self.sizes, 1)):
            x = torch.complex(x[:, ::2], x[:, 1::2]) if dtype.is_complex else x
            parts[name] = x.reshape(state.shape[0], *shape).to(dtype)
        return parts


class Step(nn.Module):
    """`inputs` has the type and the shape of each argument of `forward`, without the batch axis."""

    blank: Tensor  # [n], the state as an episode begins
    option: Tensor  # for each of the policy's logits, its place in the task's mask
    is_option: Tensor  # which of those logits are not padding

    def __init__(self, script: Any, task: RawTask, agent: Any, envs: Any) -> None:
        super().__init__()
        self.script, self.task, self.agent, self.args = script, task, agent, envs.args
        self.frames = Frames(script, envs.observer)
        self.task_actions = TaskActions(envs.action_space, envs.units)
        self.inputs = {leaf.name: (np.dtype(leaf.space.dtype), leaf.space.shape) for leaf in task.leaves}
        self.lay_out_state(envs.observer, self.prepare_last_step(envs.observer))
        self.has_mask = "mask" in envs.observer.stacks
        if self.has_mask:
            self.prepare_mask(envs.action_space)
        if self.args.observe_reward:
            self.inputs["reward"] = np.dtype(np.float32), ()

    def prepare_last_step(self, observer: Any) -> int:
        """Returns the size of the last action, as the agent sees it."""
        size = spaces.flatdim(observer.actions) * self.args.observe_action
        normaliser = self.script, observer.last_stats, self.args.norm_obs
        if self.args.observe_action:
            self.show_action = nn.Sequential(
                ShownAction(self.script, observer.actions), Scale(*normaliser, slice(size))
            )
        if self.args.observe_reward:
            self.show_reward = Scale(*normaliser, slice(size, None))
        return size

    def lay_out_state(self, observer: Any, action_size: int) -> None:
        parts = {"begun": torch.zeros(1, 1)}
        if action_size:
            parts["action"] = torch.zeros(1, action_size)
        if self.args.frame_stack > 1:
            for name, stack in observer.stacks.items():
                earlier = stack[:1, ..., stack.shape[-1] // self.args.frame_stack :]
                parts[f"earlier.{name}"] = torch.from_numpy(np.zeros_like(earlier))
        core = self.agent.core.initial_state(1) if has_memory(self.agent) else {}
        parts |= {f"core.{name}": x.detach() for name, x in core.items()}
        self.layout = Layout(parts)
        self.register_buffer("blank", self.layout.pack(parts)[0])
        self.inputs["state"] = np.dtype(np.float32), tuple(self.blank.shape)

    def prepare_mask(self, space: Any) -> None:
        self.numbers, self.choices = count_numbers(space), len(count_options(space))
        is_option = legal_actions(space, [None])[0, self.numbers :]
        self.register_buffer("is_option", torch.tensor(is_option))
        self.register_buffer("option", torch.tensor(is_option.cumsum() - 1))
        self.inputs.setdefault("action_mask", (np.dtype(bool), (int(is_option.sum()),)))  # it may be a key already

    def forward(self, *arrays: Tensor) -> tuple[Tensor, ...]:
        """Each part of the action, and then the next state."""
        given = dict(zip(self.inputs, arrays))
        has_begun = given["state"][:, :1] != 0
        state = self.layout.unpack(torch.where(has_begun, given["state"], self.blank))
        obs = self.observe(given, state, has_begun)
        if self.args.frame_stack > 1:
            for name, frame in obs.items():
                obs[name] = torch.cat([state[f"earlier.{name}"], frame], -1)
                state[f"earlier.{name}"] = obs[name][..., frame.shape[-1] :]
        parts = self.task_actions(self.act(obs, state, never(has_begun[:, 0])))
        if self.args.observe_action:
            state["action"] = self.show_action(parts)
        return *parts, self.layout.pack(state | {"begun": torch.ones_like(state["begun"])})

    def observe(self, given: Tensors, state: Tensors, has_begun: Tensor) -> Tensors:
        obs: Tensors = self.frames(self.task.show(given))
        vector = [part for part in (obs.get("vector"), state.get("action")) if part is not None]
        if self.args.observe_reward:
            reward = given["reward"].sign() if self.args.clip_rewards else given["reward"]
            vector.append(torch.where(has_begun, self.show_reward(reward[:, None]), 0))
        obs |= {"vector": torch.cat(vector, 1)} if vector else {}
        if self.has_mask:
            obs["mask"] = self.legal(flatten(given["action_mask"]).bool())
        return obs

    def legal(self, mask: Tensor) -> Tensor:
        """As `legal_actions` lays it out."""
        legal = (mask.index_select(1, self.option) & self.is_option).unflatten(1, (self.choices, -1))
        is_empty = legal.float().sum(2, keepdim=True) == 0
        legal = (legal | (is_empty & self.is_option.view(self.choices, -1))).flatten(1)
        return torch.cat([mask.new_ones(mask.shape[0], self.numbers), legal], 1) if self.numbers else legal

    def act(self, obs: Tensors, state: Tensors, starts: Tensor) -> Tensor:
        """The greedy action. The core's part of `state` is replaced; the reset has been done."""
        if hasattr(self.agent, "q_values"):  # DQN's own `act` would put its random draws into the graph
            return self.script.mask_illegal(self.agent.q_values(self.agent(obs)), obs).argmax(1)
        if not has_memory(self.agent):
            return self.agent.act(obs, greedy=True)
        memory = {name.removeprefix("core."): x for name, x in state.items() if name.startswith("core.")}
        agent: Any = self.agent
        actions, memory = agent.act(obs, memory, starts, greedy=True)
        state |= {f"core.{name}": x for name, x in memory.items()}
        return actions


def never(like: Tensor) -> Tensor:
    """False for each row. The mark tells the exporter so, which cannot follow a core that branches on its starts."""
    starts = torch.zeros_like(like)
    vars(starts)["is_never"] = True
    return starts
