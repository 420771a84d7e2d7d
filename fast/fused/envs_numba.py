"""The bookkeeping of `Envs.step` for a plain vector observation, in one pass for that and one for the rewards.

The results are the plumbing's, bit for bit. Shapes: B environments, D entries.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rightnet.fast import lessons
from rightnet.fast.kernels.numba_common import Array
from rightnet.fast.kernels.statistics_numba import exact_kernel, merge, scale


@exact_kernel
def observed(raw: Array, is_hidden: Array, mean: Array, var: Array, count: float) -> Array:
    """raw [B, D], standardised by the statistics, which it joins first. Empty, if any entry is not finite."""
    x = raw.astype(np.float64)
    for i in range(len(x)):
        for j in range(len(mean)):
            x[i, j] = 0 if is_hidden[j] else x[i, j]
            if not np.isfinite(x[i, j]):
                return np.empty((0, 0), np.float32)
    mean[:], var[:] = merge(mean, var, count, x)
    return scale(x - mean, var, 0.0).astype(np.float32)


@exact_kernel
def shaped(reward: Array, done: Array, discounted: Array, gamma: float, mean: Array, var: Array, count: float) -> Array:
    """The rewards over the deviation of the discounted returns, which move on a step."""
    for i in range(len(reward)):
        discounted[i] = gamma * discounted[i] + reward[i]
    mean[:], var[:] = merge(mean, var, count, discounted.reshape(-1, 1))
    for i in range(len(reward)):
        discounted[i] = 0 if done[i] else discounted[i]
    return scale(reward.reshape(-1, 1), var, abs(mean[0]) / 8).ravel().astype(np.float32)


def suits(envs: Any, names: dict[str, Any]) -> bool:
    args, observer = envs.args, envs.observer
    is_stock = type(envs) is names["Envs"] and type(observer) is names["Observer"]
    if not is_stock or {"observe", "shape_reward"} & vars(envs).keys() or not lessons.are_unedited(names, lessons.STEP):
        return False
    space = observer.space
    is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1 and space.dtype in (np.float32, np.float64)
    has_more = args.frame_stack > 1 or observer.last.size or observer.maskers or observer.frozen or args.clip_rewards
    is_usual = args.norm_obs and args.norm_reward and envs.deliver_to.type == "cpu"
    return bool(is_vector and is_usual and not has_more and observer.stats.count and envs.return_stats.count)


def own_arrays(stats: Any) -> tuple[Array, Array]:
    """The mean and the variance as flat views, for a kernel to change."""
    stats.mean, stats.var = np.array(stats.mean, float), np.array(stats.var, float)
    return stats.mean.reshape(-1), stats.var.reshape(-1)


class Books:
    """Stands in for two methods of `Envs` during one rollout."""

    def __init__(self, envs: Any) -> None:
        self.envs, self.plain_observe, self.gamma = envs, envs.observe, float(envs.args.gamma)
        self.of_obs, self.of_returns = own_arrays(envs.observer.stats), own_arrays(envs.return_stats)
        self.is_hidden = np.zeros(envs.observer.space.shape, bool)
        self.is_hidden[list(envs.args.masked_indices)] = True

    def observe(self, raw: Array, starts: Array, rewards: Array, cuts: Array) -> list[torch.Tensor]:
        envs, stats = self.envs, self.envs.observer.stats
        vector = observed(raw, self.is_hidden, *self.of_obs, float(stats.count))
        if not len(vector):  # it says where
            return self.plain_observe(raw, starts, rewards=rewards, cuts=cuts)
        stats.count = stats.count + len(raw)
        envs.observer.stacks = {"vector": vector}
        envs.obs, envs.starts = {"vector": torch.from_numpy(vector)}, torch.from_numpy(starts)
        return [torch.from_numpy(rewards), torch.from_numpy(cuts)]

    def shape_reward(self, reward: Array, done: Array) -> Array:
        stats = self.envs.return_stats
        result = shaped(reward, done, self.envs.discounted, self.gamma, *self.of_returns, float(stats.count))
        stats.count = stats.count + len(reward)
        return result


def compile_now() -> None:
    """The first rollout has no statistics yet and goes without these kernels, but start-up is the time to load them."""
    mean, var, flags = np.zeros(1), np.ones(1), np.zeros(1, bool)
    observed(np.zeros((1, 1), np.float32), flags, mean, var, 1.0)
    shaped(np.zeros(1), flags, np.zeros(1), 1.0, mean, var, 1.0)


@contextmanager
def fused_books(envs: Any, names: dict[str, Any]) -> Iterator[None]:
    """`names` are the script's globals."""
    if not suits(envs, names):
        yield
        return
    books = Books(envs)
    envs.observe, envs.shape_reward = books.observe, books.shape_reward
    try:
        yield
    finally:
        del envs.observe, envs.shape_reward
