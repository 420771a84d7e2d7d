"""Gives MB-MPO's models the task's states in all the digits that they need."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import require
from .lesson import Tensors
from .observations import Observer
from .statistics import RunningStats

SCRIPTS = ("mbmpo",)


class StateObserver(Observer):
    """Also keeps the raw vectors in float64: the `states` to act in, and the `last_states` of episodes that ended."""

    def __call__(self, raw: Any, starts: np.ndarray, keep: bool = True) -> Tensors:
        states = torch.from_numpy(self.split(raw)["vector"])
        if keep:
            self.states = states
        else:
            self.last_states = states
        return super().__call__(raw, starts, keep)


def show_true_states(envs: Any) -> None:
    """Give `envs` a StateObserver. Its statistics change only between rounds, when `gather` updates them."""
    envs.observer = StateObserver(envs.args, envs.vector)
    envs.normalisers["obs"] = envs.observer.stats
    envs.shows_true_ends = envs.observer.frozen = True


def deviations_of(stats: RunningStats) -> np.ndarray:
    """What `stats.scale` divides by. It is infinite for an entry that has never varied, which so shows as 0."""
    return np.where((stats.var != 0) & (stats.count > 0), np.sqrt(abs(stats.var)), np.inf)


def precision_for(inputs: Tensor, envs: Any) -> torch.dtype:
    """float32, unless its rounding would blur some column of these float64 rows, such as 1e5 ± 1e-5."""
    blurred = ((inputs - inputs.float()).abs().amax(0) > 1e-3 * inputs.std(0)) & (inputs != inputs[0]).any(0)
    if not blurred.any():
        return torch.float32
    require(envs.device.type != "mps", f"--gym-id {envs.args.gym_id} needs float64, which MPS lacks: give --device cpu")
    return torch.float64
