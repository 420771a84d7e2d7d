"""PPO's `learn_minibatch` for a small network. Only the core goes through autograd; the rest is differentiated by hand.

Shapes: M steps in a minibatch, D features.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rightnet.fast.kernels.numba_common import Array, zeros
from rightnet.fast.kernels.products import (
    add_product,
    array,
    dense,
    dense_tanh,
    layer_gradients,
    tanh_backward,
    weights_of,
)
from rightnet.fast.stand_ins import Function, Stepping
from rightnet.fast.tracing import Calls
from rightnet.fast.trust import Declined, Trust
from rightnet.plumbing.idle_steps import without_resets

from . import adam_numba
from .ppo_loss_numba import FORBIDDEN, TAGS, categorical, gaussian, policy_loss, standardised, value_loss

Gradients = dict[Any, Array]  # by parameter


def rows(tensor: Tensor) -> Array:
    """[..., D] → [M, D]"""
    return array(tensor).reshape(-1, tensor.shape[-1])


def loss_gradients(
    distribution: Any, policy: Array, values: Array, old: Any, ent_coef: float, args: Any, gradients: Gradients
) -> tuple[Array, Array, list[float]]:
    """The loss's gradients by the policy and the values, and the diagnostics that TAGS names."""
    advantages = raw = array(old.advantages).ravel()
    if args.norm_adv:
        advantages, shrink = standardised(raw, float(args.adv_floor))
        ent_coef *= shrink
    is_gaussian = hasattr(distribution, "log_std")
    function, constants = (gaussian, distribution.log_std) if is_gaussian else (categorical, distribution.padding)
    logprobs, entropies, by_policy, other = function(policy, array(constants), rows(old.actions))
    dlogprobs, (loss, *stats) = policy_loss(logprobs, array(old.logprobs).ravel(), advantages, float(args.clip_coef))
    dpolicy = dlogprobs * by_policy
    if is_gaussian:
        gradients[distribution.log_std] = (dlogprobs * other).sum(0) - ent_coef
    else:
        dpolicy -= ent_coef / len(policy) * other
    eps = float(args.clip_coef) if args.clip_vloss else math.inf
    dvalues, critic_loss = value_loss(values, array(old.values).ravel(), raw, eps)
    return dpolicy, args.vf_coef * dvalues, [loss, critic_loss, entropies.mean(), *stats]


def played_gradients(
    distribution: Any, policy: Array, values: Array, old: Any, *settings: Any
) -> tuple[Array, Array, list[float]]:
    """The same, without the steps that were spent on a reset. Their gradients are 0."""
    if "idle" not in old.obs:
        return loss_gradients(distribution, policy, values, old, *settings)
    played = ~old.obs["idle"].numpy().ravel()
    (old,) = without_resets(old._replace(obs={"idle": old.obs["idle"]}))
    dpolicy, dvalues = zeros(policy.shape), zeros(values.shape)
    dpolicy[played], dvalues[played], stats = loss_gradients(
        distribution, policy[played], values[played], old, *settings
    )
    return dpolicy, dvalues, stats


def back_through(layer: Any, x: Array, dy: Array, gradients: Gradients, dx: Array | None = None) -> None:
    """Note the gradients of a linear layer's weights, and add that of its inputs to dx."""
    gradients[layer.weight], gradients[layer.bias] = layer_gradients(x, dy)
    if dx is not None:
        add_product(dx, dy, array(layer.weight))


def back_through_core(core: Any, x: Tensor, y: Tensor, dy: Array, gradients: Gradients) -> Array:
    weights = list(core.parameters())
    dx, *others = torch.autograd.grad(y, [x, *weights], torch.from_numpy(dy).view(y.shape), allow_unused=True)
    gradients |= {weight: array(gradient) for weight, gradient in zip(weights, others) if gradient is not None}
    return rows(dx)


def differentiate(agent: Any, batch: Any, ent_coef: float, args: Any) -> tuple[Gradients, list[float]]:
    """The gradients of the loss on one minibatch, and its diagnostics."""
    encoder, heads, core = agent.encoder.parts["vector"], (agent.actor, agent.critic), getattr(agent, "core", None)
    obs, gradients = rows(batch.obs["vector"]), Gradients()
    features = encoded = dense_tanh(obs, *weights_of(encoder))
    if core is not None:
        x = torch.from_numpy(encoded).view(*batch.starts.shape, -1).requires_grad_()
        y, _ = core(x, batch.state, batch.starts)
        features = rows(y)
    inputs = [features, features]  # of the heads
    if "privileged" in batch.obs:
        insight = dense_tanh(rows(batch.obs["privileged"]), *weights_of(agent.insight.parts["vector"]))
        inputs[1] = features + insight
    hiddens = [dense_tanh(x, *weights_of(head[0])) for x, head in zip(inputs, heads)]
    policy, values = (dense(hidden, *weights_of(head[2])) for head, hidden in zip(heads, hiddens))

    legal = rows(batch.obs["mask"])[:, -policy.shape[1] :] if "mask" in batch.obs else None
    if legal is not None:
        policy = np.where(legal, policy, FORBIDDEN)
    *doutputs, stats = played_gradients(agent.distribution, policy, values, batch, ent_coef, args, gradients)
    if legal is not None:
        doutputs[0] *= legal
    dfeatures = zeros(features.shape)
    for n in (1, 0) if "privileged" in batch.obs else (0, 1):
        first, _, last = heads[n]
        back_through(last, hiddens[n], doutputs[n], gradients, dhidden := zeros(hiddens[n].shape))
        back_through(first, inputs[n], tanh_backward(hiddens[n], dhidden), gradients, dfeatures)
        if inputs[n] is not features:  # so far, dfeatures is the critic's alone
            dinsight = tanh_backward(insight, dfeatures.copy())
            back_through(agent.insight.parts["vector"], rows(batch.obs["privileged"]), dinsight, gradients)
    if core is not None:
        dfeatures = back_through_core(core, x, y, dfeatures, gradients)
    back_through(encoder, obs, tanh_backward(encoded, dfeatures), gradients)
    return gradients, stats


class FusedStep(Stepping):
    """Takes and returns what the lesson's `learn_minibatch` does."""

    def __init__(self, plain: Function) -> None:
        super().__init__(plain, self.step, Trust("the fused update", "fused"))

    def is_due(self, inputs: tuple[Any, ...], parts: list[Any]) -> bool:
        return super().is_due(inputs, parts) or adam_numba.has_extras(inputs[1])

    def prepare(self, inputs: tuple[Any, ...], parts: list[Any], calls: Calls) -> None:
        agent, optimizer, *_ = inputs
        if not adam_numba.suits(optimizer, agent):
            raise Declined("the optimiser is not plain Adam on all of the agent's weights")
        self.descend = adam_numba.Descent(optimizer)

    def step(self, agent: Any, optimizer: Any, batch: Any, ent_coef: float, args: Any) -> dict[str, Tensor]:
        gradients, stats = differentiate(agent, batch, float(ent_coef), args)
        norm = self.descend(gradients, args.max_grad_norm)
        return dict(zip((*TAGS, "grad_norm"), torch.from_numpy(np.array([*stats, norm], np.float32)).unbind()))
