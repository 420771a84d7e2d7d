"""Action masks. The task's mask travels as the part "mask" of the observation, so rollouts and replays store it."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from .actions import discrete_range
from .lesson import Tensors


def legal_actions(space: gym.Space, masks: list[Any]) -> np.ndarray:
    """Each environment's mask, laid out as the policy's logits are: [B, choices × most options]. None allows all."""
    _, options = discrete_range(space)
    exists = np.ravel(np.arange(options.max()) < options[:, None])
    legal = np.tile(exists, (len(masks), 1))
    for row, mask in zip(legal, masks):
        if mask is not None:
            row[exists] = np.hstack(mask) if isinstance(mask, (tuple, list)) else np.ravel(mask)
    return legal


def mask_illegal(scores: Tensor, obs: Tensors) -> Tensor:
    """Logits or Q-values, with -1e9 for each action that the newest mask in `obs` forbids."""
    if "mask" not in obs:
        return scores
    newest = obs["mask"][..., -scores.shape[-1] :]
    return torch.where(newest, scores, -1e9)
