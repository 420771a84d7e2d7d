"""The two policies and PPO's loss, each with its gradient worked out by hand. The lesson in ppo.py defines them.

Shapes: M steps, A outputs of the actor.
"""

import math

import numpy as np

from rightnet.fast.kernels.numba_common import Array, empty, kernel

FORBIDDEN = np.float32(-1e9)  # the logit of an action that the task's mask rules out
TAGS = ("policy_loss", "value_loss", "entropy", "old_approx_kl", "approx_kl", "clipfrac", "logprob_drift")


@kernel
def categorical(logits: Array, padding: Array, actions: Array) -> tuple[Array, ...]:
    """The log-probabilities and entropies [M], and their derivatives by the logits [M, A]."""
    (choices, options), M = padding.shape, len(logits)
    logprobs, entropies, dlogprobs, dentropies = np.zeros(M), np.zeros(M), empty(logits.shape), empty(logits.shape)
    shifted, weights = np.empty(options, np.float32), np.empty(options, np.float32)
    for m in range(M):
        for choice in range(choices):
            at, top, mass, entropy = choice * options, np.float32(-np.inf), np.float32(0), 0.0
            for n in range(options):
                top = max(top, logits[m, at + n] + padding[choice, n])
            for n in range(options):
                shifted[n] = logits[m, at + n] + padding[choice, n] - top
                weights[n] = math.exp(shifted[n])
                mass += weights[n]
            log_mass = math.log(mass)
            for n in range(options):
                entropy -= weights[n] / mass * (shifted[n] - log_mass)
            for n in range(options):
                taken = n == actions[m, choice]
                logprobs[m] += shifted[n] - log_mass if taken else 0
                dlogprobs[m, at + n] = taken - weights[n] / mass
                dentropies[m, at + n] = -weights[n] / mass * (shifted[n] - log_mass + entropy)
            entropies[m] += entropy
    return logprobs, entropies, dlogprobs, dentropies


@kernel
def gaussian(means: Array, log_std: Array, actions: Array) -> tuple[Array, ...]:
    """The log-probabilities and entropies [M], and the former's derivatives by the means and by log σ [M, A]."""
    M, A = means.shape
    log_norm, precision = log_std.sum() + A * math.log(2 * math.pi) / 2, np.exp(-log_std)
    logprobs, dmeans, dlog_std = np.full(M, -log_norm), empty(means.shape), empty(means.shape)
    for m in range(M):
        for a in range(A):
            z = (actions[m, a] - means[m, a]) * precision[a]
            logprobs[m] -= z * z / 2
            dmeans[m, a], dlog_std[m, a] = z * precision[a], z * z - 1
    return logprobs, np.full(M, log_norm + A / 2), dmeans, dlog_std


@kernel
def policy_loss(logprobs: Array, old_logprobs: Array, advantages: Array, eps: float) -> tuple[Array, tuple[float, ...]]:
    """The clipped loss's gradient by the log-probabilities [M, 1]; the loss, and the last four of TAGS."""
    M, gradient = len(logprobs), empty((len(logprobs), 1))
    loss = old_kl = kl = clipped = drift = 0.0
    for m in range(M):
        log_ratio = logprobs[m] - old_logprobs[m]
        ratio = math.exp(log_ratio)
        gain, capped_gain = ratio * advantages[m], min(max(ratio, 1 - eps), 1 + eps) * advantages[m]
        is_capped = capped_gain < gain  # never for NaN, which must reach the loss
        loss -= capped_gain if is_capped else gain
        gradient[m, 0] = 0 if is_capped else -gain / M
        old_kl, kl, drift = old_kl - log_ratio, kl + (ratio - 1 - log_ratio), max(drift, abs(log_ratio))
        clipped += abs(ratio - 1) > eps
    return gradient, (loss / M, old_kl / M, kl / M, clipped / M, drift)


@kernel
def value_loss(values: Array, old_values: Array, advantages: Array, eps: float) -> tuple[Array, float]:
    """The loss's gradient by the values [M, 1], and the loss. An infinite ε clips nothing."""
    M, gradient, loss = len(values), empty(values.shape), 0.0
    for m in range(M):
        target, old = advantages[m] + old_values[m], old_values[m]
        error, capped_error = values[m, 0] - target, min(max(values[m, 0], old - eps), old + eps) - target
        is_capped = abs(values[m, 0] - old) > eps and abs(capped_error) > abs(error)
        loss += capped_error**2 if is_capped else error**2
        gradient[m, 0] = 0 if is_capped else error / M
    return gradient, loss / M / 2


@kernel
def standardised(advantages: Array, floor: float) -> tuple[Array, float]:
    """The advantages, and the factor by which the floor shrinks the entropy bonus."""
    M, centred = len(advantages), advantages - np.sum(advantages.astype(np.float64)) / len(advantages)
    spread = math.sqrt(np.sum(centred * centred) / (M - 1)) + 1e-8
    return (centred / max(spread, floor)).astype(np.float32), spread / max(spread, floor)
