"""Action masks. The task's mask travels as the part "mask" of the observation, so rollouts and replays store it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from .actions import count_numbers, count_options
from .lesson import Tensors


def legal_actions(space: gym.Space, masks: list[Any]) -> np.ndarray:
    """Each environment's mask, laid out as the policy's outputs are: [B, numbers + choices × most options].

    None allows all. So does a choice with nothing legal, which some tasks have where any action ends the episode.
    """
    flat = np.array([flat_mask(space, mask) for mask in masks], bool)
    if isinstance(space, spaces.Discrete):
        return flat | ~flat.any(1, keepdims=True)
    options = np.array(count_options(space))
    exists = np.arange(options.max()) < options[:, None]
    legal = np.zeros((len(masks), *exists.shape), bool)
    legal[:, exists] = flat
    legal |= exists & ~legal.any(-1, keepdims=True)
    numbers = np.ones((len(masks), count_numbers(space)), bool)
    return np.hstack([numbers, legal.reshape(len(masks), -1)])


def flat_mask(space: gym.Space, mask: Any) -> np.ndarray:
    """An entry for each option of each choice. A Tuple's or a Dict's mask may have its parts, with None for a Box."""
    if mask is None or isinstance(space, spaces.Box):
        return np.ones(sum(count_options(space)), bool)
    if type(mask) is np.ndarray:
        return mask.ravel()
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        return np.hstack([flat_mask(part, mask.get(key)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple) and has_parts_of(space, mask):
        return np.hstack([flat_mask(part, own) for part, own in zip(space, mask)])
    return np.hstack(mask) if isinstance(mask, (tuple, list)) else np.ravel(mask)


def has_parts_of(space: spaces.Tuple, mask: Any) -> bool:
    return isinstance(mask, (tuple, list)) and len(mask) == len(space) and not np.isscalar(mask[0])


def mask_illegal(scores: Tensor, obs: Tensors) -> Tensor:
    """Logits or Q-values, with -1e9 for each action that the newest mask in `obs` forbids."""
    if "mask" not in obs:
        return scores
    newest = obs["mask"][..., -scores.shape[-1] :]
    return torch.where(newest, scores, -1e9)
