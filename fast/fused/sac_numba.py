"""The gradients of SAC's losses for a part of a batch, differentiated by hand. The kernels release Python's lock.

A network is a pair of tuples: its layers' weights [G, K, N] and biases [G, 1, N]. G is 2 for the critics and 1 for the
actor. `share` is each transition's weight in a mean over the whole batch.

Shapes: B transitions, O entries of an observation, A of an action.
"""

import math
from typing import Any

import numpy as np

from rightnet.fast.kernels.numba_common import Array, empty, kernel

from .relu_numba import Layers, Network, backward, forward

LOWEST, HIGHEST = -20, 2  # of log σ


def concurrent_kernel(function: Any) -> Any:
    return kernel(function, nogil=True)


@kernel
def squash(outputs: Array, noise: Array) -> tuple[Array, Array]:
    """The actions [B, A] and their log-densities [B], from the actor's outputs [B, 2 A]."""
    B, A = noise.shape
    actions, logprobs = empty((B, A)), np.zeros(B)
    for i in range(B):
        for j in range(A):
            log_std = min(max(outputs[i, A + j], LOWEST), HIGHEST)
            u = outputs[i, j] + math.exp(log_std) * noise[i, j]
            log_slope = 2 * (math.log(2) - abs(u) - math.log1p(math.exp(-2 * abs(u))))
            actions[i, j] = math.tanh(u)
            logprobs[i] -= noise[i, j] ** 2 / 2 + log_std + log_slope + math.log(2 * math.pi) / 2
    return actions, logprobs


@kernel
def squash_backward(outputs: Array, noise: Array, actions: Array, dactions: Array, dlogprob: float) -> Array:
    """The outputs' gradient, [1, B, 2 A]. Every log-density has the same gradient, `dlogprob`."""
    B, A = noise.shape
    doutputs = empty((1, B, 2 * A))
    for i in range(B):
        for j in range(A):
            action, log_std = actions[i, j], outputs[i, A + j]
            du = dactions[i, j] * (1 - action * action) + dlogprob * 2 * action
            is_clamped = log_std < LOWEST or log_std > HIGHEST
            doutputs[0, i, j] = du
            doutputs[0, i, A + j] = 0 if is_clamped else du * math.exp(log_std) * noise[i, j] - dlogprob
    return doutputs


@kernel
def joined(obs: Array, actions: Array) -> Array:
    """The critics' input, [1, B, O + A]."""
    return np.concatenate((obs, actions), 1).reshape(1, len(obs), -1)


@concurrent_kernel
def critic_gradients(
    actor: Network, critics: Network, transposed: Layers, target: Network, batch: Any, alpha: float, share: float
) -> tuple[list[Array], Array]:
    """Those of the critics' weights and biases, and this part's terms of the loss and of the mean value."""
    obs, actions, rewards, discounts, next_obs, noise = batch
    next_actions, logprobs = squash(forward(next_obs.reshape(1, len(obs), -1), actor)[-1][0], noise)
    next_q = forward(joined(next_obs, next_actions), target)[-1]
    targets = rewards + discounts * (np.minimum(next_q[0, :, 0], next_q[1, :, 0]) - alpha * logprobs)
    activations = forward(joined(obs, actions), critics)
    errors = activations[-1] - targets.reshape(1, -1, 1)  # [2, B, 1]
    gradients = backward(activations, transposed, (share * errors).astype(np.float32), False)
    return gradients, share / 2 * np.array([(errors * errors).sum(), activations[-1].sum()])


@concurrent_kernel
def actor_gradients(
    actor: Network, critics: Network, transposed: tuple[Layers, Layers], batch: Any, alpha: float, share: float
) -> tuple[list[Array], Array]:
    """Those of the actor's weights and biases, and this part's terms of the entropy and of the lower critic's mean."""
    obs, noise = batch
    acting = forward(obs.reshape(1, len(obs), -1), actor)
    actions, logprobs = squash(acting[-1][0], noise)
    judging = forward(joined(obs, actions), critics)
    q = judging[-1]
    lower = np.minimum(q[0], q[1])
    dq = np.where(q == lower, -share / (1 + (q[0] == q[1])), 0).astype(np.float32)  # the higher one's rows are skipped
    dactions = backward(judging, transposed[1], dq, True)[0][0, :, obs.shape[1] :]
    doutputs = squash_backward(acting[-1][0], noise, actions, dactions, alpha * share)
    return backward(acting, transposed[0], doutputs, False), share * np.array([-logprobs.sum(), lower.sum()])
