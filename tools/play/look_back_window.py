"""Let an agent act on only the last few observations of its episode.

A window of k steps is k copies of the agent's memory, called lanes, that are wiped in turn, one at each step. So at any
step one lane has seen exactly the last k observations, and that lane acts. A lane is wiped as an episode's start wipes
it, which every core must honour, so nothing here depends on what a core keeps in its state.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rightnet.stored.protocols import ScriptAgent, Tensors, has_memory


def forget(obs: Tensors, ages: Tensor, frames: int, recalled: int) -> Tensors:
    """Observations [B, ...] as they would be had their episodes begun `ages` [B] steps ago.

    Each stacks `frames` on its last axis, oldest first. A frame of the vector ends in `recalled` entries for the last
    action and reward, which belong to the step before that frame.
    """
    if frames == 1 and not recalled:
        return obs
    frame_ages = torch.arange(frames - 1, -1, -1, device=ages.device)
    shown = dict(obs)
    for name in obs.keys() - {"mask"}:  # only the newest mask is used
        part = obs[name]
        entry_ages = frame_ages[:, None].repeat(1, part.shape[-1] // frames)
        if name == "vector" and recalled:
            entry_ages[:, -recalled:] += 1
        shown[name] = part * (entry_ages.flatten() <= ages.view(-1, *[1] * (part.ndim - 1)))
    return shown


class WindowedPlayer:
    """Plays a batch of environments on the last `steps` observations of each, or on all of them if that is None."""

    def __init__(self, agent: ScriptAgent, batch: int, steps: int | None, frames: int = 1, recalled: int = 0) -> None:
        self.agent, self.batch, self.steps, self.frames, self.recalled = agent, batch, steps, frames, recalled
        self.state = agent.core.initial_state(batch * (steps or 1)) if has_memory(agent) else {}
        self.clock = 0

    @torch.no_grad()
    def act(self, obs: Tensors, starts: Tensor, greedy: bool) -> Tensor:
        if not has_memory(self.agent):
            if self.steps:
                obs = forget(obs, torch.full_like(starts, self.steps - 1, dtype=torch.long), self.frames, self.recalled)
            return self.agent.act(obs, greedy)
        oldest = 0
        if self.steps:
            obs, starts = self.for_each_lane(obs, starts, self.steps)
            self.clock += 1
            oldest = self.clock % self.steps  # the next to be wiped
        actions, self.state = self.agent.act(obs, self.state, starts, greedy)
        return actions[oldest * self.batch : (oldest + 1) * self.batch]

    def for_each_lane(self, obs: Tensors, starts: Tensor, lanes: int) -> tuple[Tensors, Tensor]:
        """[B, ...] → [lanes × B, ...]. A real start wipes every lane, and the observer has then blanked the past."""
        ages = ((self.clock - torch.arange(lanes, device=starts.device)) % lanes).repeat_interleave(self.batch)
        copies = {name: part.repeat(lanes, *[1] * (part.ndim - 1)) for name, part in obs.items()}
        return forget(copies, ages, self.frames, self.recalled), starts.repeat(lanes) | (ages == 0)
