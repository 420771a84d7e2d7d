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
    legal = np.tile(np.ravel(np.arange(options.max()) < options[:, None]), (len(masks), 1))
    for row, mask in zip(legal, masks):
        row[row.copy()] = mask is None or (np.hstack(mask) if isinstance(mask, (tuple, list)) else np.ravel(mask))
    return legal


def mask_illegal(scores: Tensor, obs: Tensors) -> Tensor:
    """Logits or Q-values, with -1e9 for each action that the newest mask in `obs` forbids."""
    return torch.where(obs["mask"][..., -scores.shape[-1] :], scores, -1e9) if "mask" in obs else scores
