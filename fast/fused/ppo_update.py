"""PPO's `update` for a small network. Only the core goes through autograd; the rest is differentiated by hand.

Shapes: M steps in a minibatch, D features.
"""

import math
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rightnet.fast import lessons
from rightnet.fast.kernels import checks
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

from . import adam_numba
from .ppo_loss_numba import TAGS, categorical, gaussian, policy_loss, standardised, value_loss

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
    hiddens = [dense_tanh(features, *weights_of(head[0])) for head in heads]
    policy, values = (dense(hidden, *weights_of(head[2])) for head, hidden in zip(heads, hiddens))

    *doutputs, stats = loss_gradients(agent.distribution, policy, values, batch, ent_coef, args, gradients)
    dfeatures = zeros(features.shape)
    for (first, _, last), hidden, doutput in zip(heads, hiddens, doutputs):
        back_through(last, hidden, doutput, gradients, dhidden := zeros(hidden.shape))
        back_through(first, features, tanh_backward(hidden, dhidden), gradients, dfeatures)
    if core is not None:
        dfeatures = back_through_core(core, x, y, dfeatures, gradients)
    back_through(encoder, obs, tanh_backward(encoded, dfeatures), gradients)
    return gradients, stats


def update(agent: Any, optimizer: Any, rollout: Any, ent_coef: float, args: Any) -> dict[str, Tensor]:
    """Takes and returns what the lesson's does."""
    lesson = lessons.names_of(agent)
    is_stock = type(agent.distribution) in (lesson["Categorical"], lesson["Gaussian"]) and not lessons.has_hooks(agent)
    if "mask" in rollout.obs or not is_stock or not adam_numba.suits(optimizer, agent):
        return lesson["update"](agent, optimizer, rollout, ent_coef, args)
    descend, history = adam_numba.Descent(optimizer), []
    for _ in range(args.update_epochs):
        for batch in lesson["minibatches"](rollout, args.num_minibatches):
            gradients, stats = differentiate(agent, batch, ent_coef, args)
            history.append([*stats, descend(gradients, args.max_grad_norm)])
        if args.target_kl is not None and stats[TAGS.index("approx_kl")] > args.target_kl:
            break
    table = torch.from_numpy(np.array(history, np.float32))
    return lesson["summarise_update"]([dict(zip((*TAGS, "grad_norm"), row)) for row in table], rollout)


def example_rollout(agent: Any) -> Any:
    """Three short sequences, whose policy and values are so far from the agent's that some are clipped."""
    shapes = (3, 12, agent.encoder.parts["vector"].in_features), (3, 3, 12)
    (vector, noise), starts = checks.noise(shapes, seed=0), checks.example_starts(12)
    memory = (agent.core.initial_state(3), starts) if hasattr(agent, "core") else ()
    with torch.no_grad():
        policy, values, *_ = agent({"vector": vector}, *memory)
        actions = agent.distribution.sample(policy)
        logprobs, _ = agent.distribution.logprob_and_entropy(policy, actions)
    parts = [vector, actions, logprobs + 0.3 * noise[0], values + 0.3 * noise[1], 0.1 * noise[2]]
    vector, *parts = parts if memory else [part.flatten(0, 1) for part in parts]
    return lessons.names_of(agent)["Rollout"]({"vector": vector}, *parts, *reversed(memory))


def pick(agent: Any, args: Any) -> Any:
    """`update`, if on a copy of this agent it does what the lesson's does; otherwise None."""
    args = replace(args, update_epochs=1, num_minibatches=1)

    def results(function: Any) -> list[Tensor]:
        with torch.random.fork_rng([]):  # the run's random numbers stay as they were
            torch.default_generator.manual_seed(0)
            twin = deepcopy(agent)
            optimizer = torch.optim.Adam(twin.parameters(), 0.1, eps=0.1)  # a small ε would magnify rounding
            tags = function(twin, optimizer, example_rollout(twin), 0.1, args)
        weights = list(twin.parameters())
        means = [optimizer.state[weight]["exp_avg"] for weight in weights if optimizer.state[weight]]
        return [torch.cat([x.detach().flatten() for x in part]) for part in (weights, means, tags.values())]

    return checks.checked("update", update, lessons.names_of(agent)["update"], results)
