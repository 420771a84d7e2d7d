"""What a script's `Envs` and `Observer` gain on a batched task. Each class here goes in front of the script's own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .on_device import DeviceSteps, first_step

if TYPE_CHECKING:
    from rightnet.plumbing.envs import Envs
    from rightnet.plumbing.observations import Observer
else:
    Envs = Observer = object


def for_batches(kind: Any) -> Any:
    observer_kind = type("BatchObserver", (CountsPlayedRows, kind.observer_kind), {})
    return type("BatchEnvs", (KnowsItsBatch, kind), {"observer_kind": observer_kind})


class CountsPlayedRows(Observer):
    """Its statistics leave the idle rows out."""

    def __init__(self, args: Any, vector: Any) -> None:
        self.batch = vector
        super().__init__(args, vector)

    def show(self, stats: Any, x: np.ndarray, learn: bool, wanted: bool) -> np.ndarray:
        if learn and stats and self.batch.idle.any():
            if not self.batch.idle.all():
                stats.update(x[~self.batch.idle])
            learn = False
        return super().show(stats, x, learn, wanted)

    def remember(self, actions: Any, reward: np.ndarray) -> None:
        was_frozen, self.frozen = self.frozen, True
        super().remember(actions, reward)
        self.frozen = was_frozen
        played = ~self.batch.was_idle
        if self.last.size and played.any() and not self.frozen:
            self.last_stats.update(self.last[played])


class KnowsItsBatch(Envs):
    """Marks the idle steps and counts nothing of them. Tensors that the simulator has on a GPU stay there."""

    observer: CountsPlayedRows
    on_device: DeviceSteps | None = None

    def reset(self, step: int = 0) -> None:
        super().reset(step)
        self.on_device = None
        self.is_first_step = True
        self.mark_idle()

    def step(self, actions: Tensor) -> Any:
        if self.on_device:
            return self.on_device.step(actions)
        if self.is_first_step:
            self.is_first_step = False
            result, self.on_device = first_step(self, super().step, actions)
        else:
            result = super().step(actions)
        self.mark_idle()
        return result

    def mark_idle(self) -> None:
        if self.observer.batch.may_idle and not self.observer.frozen:
            self.obs["idle"] = torch.tensor(self.observer.batch.idle, device=self.deliver_to)

    def book_reward(self, reward: np.ndarray, terminated: np.ndarray, over: np.ndarray, done: np.ndarray) -> np.ndarray:
        idle = self.observer.batch.was_idle
        learned = super().book_reward(reward, terminated, over & ~idle, done)
        self.length[idle] = 0
        return learned

    def scale_reward(self, reward: np.ndarray, terminated: np.ndarray, lengths: Any, done: np.ndarray) -> np.ndarray:
        played = ~self.observer.batch.was_idle
        if played.all():
            return super().scale_reward(reward, terminated, lengths, done)
        scaled = np.zeros(len(reward), np.float32)
        if played.any():
            whole, self.discounted = self.discounted, self.discounted[played]
            scaled[played] = super().scale_reward(reward[played], terminated[played], lengths, done[played])
            whole[played], self.discounted = self.discounted, whole
        return scaled
