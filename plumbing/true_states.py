"""Gives MB-MPO's models the task's states in all the digits that they need."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import require
from .lesson import Tensors
from .observations import Observer
from .statistics import RunningStats, is_usual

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

    def show(self, stats: Any, x: np.ndarray, learn: bool, wanted: bool) -> np.ndarray:
        return super().show(
            stats, x.clip(-1e30, 1e30) if self.allows_inf else x, learn, wanted
        )  # `Senses` scales an inf


def show_true_states(envs: Any) -> None:
    """Give `envs` a StateObserver. Its statistics change only between rounds, when `gather` updates them."""
    envs.observer = StateObserver(envs.args, envs.vector)
    envs.normalisers["obs"] = envs.observer.stats
    envs.shows_true_ends = envs.observer.frozen = True


def rows_to_model(obs: Tensor, next_obs: Tensor) -> Tensor:
    """The number of each step, but that of another for a step with a rare outlier, which no model could predict."""
    states = torch.cat([obs, next_obs]).numpy()
    is_outlier = ~is_usual(states)
    is_rare = is_outlier.mean(0) < 0.25
    is_spoilt = torch.from_numpy((is_outlier & is_rare | np.isinf(states)).any(1)).reshape(2, -1).any(0)
    whole = torch.arange(len(obs))[~is_spoilt]
    require(
        len(whole) > 0, "each step has an inf or an outlier in its observations, so none can be modelled: use sac.py"
    )
    rows = torch.arange(len(obs))
    return torch.where(is_spoilt, whole[rows % len(whole)], rows)


def deviations_of(stats: RunningStats) -> np.ndarray:
    """What `stats.scale` divides by. It is huge for an entry that has never varied, which so shows as 0."""
    return np.where((stats.var != 0) & (stats.count > 0), np.sqrt(abs(stats.var)), 1e30)


def precision_for(inputs: Tensor, envs: Any) -> torch.dtype:
    """float32, unless its rounding would blur some column of these float64 rows, such as 1e5 ± 1e-5."""
    blurred = ((inputs - inputs.float()).abs().amax(0) > 1e-3 * inputs.std(0)) & (inputs != inputs[0]).any(0)
    if not blurred.any():
        return torch.float32
    require(envs.device.type != "mps", f"--gym-id {envs.args.gym_id} needs float64, which MPS lacks: give --device cpu")
    return torch.float64
