"""SAC's `learn` on the kernels of sac_numba.py.

A batch is computed in two halves. A helper thread takes the second if it finds a free core. It sleeps in between, where
PyTorch's own threads would spin and slow every other run. The result is the same whoever computes which half.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from rightnet.fast.helper import Helper
from rightnet.fast.kernels.numba_common import Array
from rightnet.fast.kernels.products import array
from rightnet.fast.stand_ins import Function, Stepping
from rightnet.fast.trust import Trust

from .relu_numba import Layers, Network, transposed
from .sac_numba import actor_gradients, critic_gradients

T = TypeVar("T")


@cache
def helper() -> Helper:
    return Helper()


def both(first: Callable[[], T], second: Callable[[], T], has_helper: bool) -> tuple[T, T]:
    """If the helper has not begun the second job when the first is done, this thread does that too."""
    offered = helper().submit(second) if has_helper else None
    return first(), offered.result() if offered and not offered.cancel() else second()


def over_batch(
    function: Any, networks: tuple[Any, ...], columns: list[Tensor], alpha: float, has_helper: bool
) -> tuple[list[Array], Array]:
    """A kernel's gradients and means, added up over the two halves of the columns."""
    arrays, size = list(map(array, columns)), len(columns[0])
    halves = (tuple(x[rows] for x in arrays) for rows in (slice(size // 2), slice(size // 2, None)))
    first, second = (partial(function, *networks, half, alpha, 1 / size) for half in halves)
    (gradients, means), (more_gradients, more_means) = both(first, second, has_helper)
    return [np.add(x, y, out=x) for x, y in zip(gradients, more_gradients)], means + more_means


def network_of(critics: Any) -> Network:
    return tuple(map(array, critics.weights)), tuple(map(array, critics.biases))


def each_transposed(weights: Layers) -> Layers:
    return tuple(map(transposed, weights))


def descend(optimizer: torch.optim.Optimizer, parameters: Iterable[Tensor], gradients: Iterable[Array]) -> None:
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = torch.from_numpy(gradient).view(parameter.shape) if parameter.requires_grad else None
    optimizer.step()


def learn(
    agent: Any, target: Any, optimizers: dict[str, Any], batch: Any, args: Any, has_helper: bool = False
) -> dict[str, Tensor]:
    """Takes and returns what the lesson's does, and draws the same random numbers."""
    linears = list(agent.actor.layers)[::2]
    actor_transposed = tuple(array(layer.weight)[None] for layer in linears)
    actor = each_transposed(actor_transposed), tuple(array(layer.bias)[None, None] for layer in linears)
    critics, alpha = network_of(agent.critics), agent.log_alpha.detach().exp().item()  # Adam changes these in place

    networks: tuple[Any, ...] = actor, critics, each_transposed(critics[0]), network_of(target)
    columns = [*batch, torch.randn(batch.actions.shape)]
    gradients, (critic_loss, mean_q) = over_batch(critic_gradients, networks, columns, alpha, has_helper)
    parameters = (x for pair in zip(agent.critics.weights, agent.critics.biases) for x in pair)
    descend(optimizers["critic_optimizer"], parameters, gradients)

    networks = actor, critics, (actor_transposed, each_transposed(critics[0]))
    columns = [batch.obs, torch.randn(batch.actions.shape)]
    gradients, (entropy, value) = over_batch(actor_gradients, networks, columns, alpha, has_helper)
    gradients = [*map(transposed, gradients), np.array(args.autotune * (entropy - agent.target_entropy), np.float32)]
    parameters = (x for layer in linears for x in (layer.weight, layer.bias))
    descend(optimizers["actor_optimizer"], [*parameters, agent.log_alpha], gradients)

    with torch.no_grad():
        torch._foreach_lerp_([*target.parameters()], [*agent.critics.parameters()], args.tau)
    stats = {"losses/qf_loss": critic_loss, "losses/q_values": mean_q, "losses/actor_loss": -alpha * entropy - value}
    stats |= {"losses/entropy": entropy, "losses/alpha": alpha, "charts/mean_value": value}
    return dict(zip(stats, torch.tensor(list(stats.values()), dtype=torch.float32)))


def stand_in(plain: Function, has_helper: bool) -> Stepping:
    return Stepping(plain, partial(learn, has_helper=has_helper), Trust("the fused update", "sparse"))
