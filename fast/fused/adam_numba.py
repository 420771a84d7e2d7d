"""Clipping and Adam's step on arrays. The state stays in the torch optimiser, so checkpoints are the same."""

import math
from typing import Any

import numpy as np
import torch
from numpy import float32

from rightnet.fast.kernels.numba_common import ONE, Array, kernel

STATE = ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")


@kernel
def sum_of_squares(x: Array) -> float:
    total = float32(0)
    for j in range(len(x)):
        total += x[j] * x[j]
    return float(total)


@kernel
def adam(weight: Array, clipped: Array, state: tuple[Array, ...], grad: Array, scale: float, settings: Any) -> None:
    """`clipped` gets the scaled gradient. The state is as STATE names it; without AMSGrad, `largest` is `square`."""
    (step, mean, square, largest), (rate, beta1, beta2, epsilon) = state, settings
    step[0] += 1
    size, correction = float32(rate / (1 - beta1 ** step[0])), float32((1 - beta2 ** step[0]) ** -0.5)
    new1, new2 = float32(1 - beta1), float32(1 - beta2)
    for j in range(len(weight)):
        clipped[j] = float32(scale) * grad[j]
    for j in range(len(weight)):
        g = clipped[j]
        mean[j] += new1 * (g - mean[j])
        square[j] = (ONE - new2) * square[j] + new2 * g * g
    for j in range(len(weight)):
        largest[j] = max(largest[j], square[j])
    for j in range(len(weight)):
        weight[j] -= size * np.divide(mean[j], np.sqrt(largest[j]) * correction + float32(epsilon))


def has_extras(optimizer: Any) -> bool:
    return any(group.get("weight_decay") or group.get("maximize") for group in optimizer.param_groups)


def suits(optimizer: Any, agent: Any) -> bool:
    """Whether it is Adam or AMSGrad and no more, and trains all of the agent's weights."""
    weights = {x for group in optimizer.param_groups for x in group["params"]}
    all_learn = weights == set(agent.parameters()) and all(x.requires_grad and x.is_contiguous() for x in weights)
    return type(optimizer) is torch.optim.Adam and all_learn and not has_extras(optimizer)


class Descent:
    """Steps an optimiser's weights in place. Like the lesson's `descend`, it leaves the clipped gradients in `grad`."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.groups = {weight: n for n, group in enumerate(optimizer.param_groups) for weight in group["params"]}
        self.views: dict[Any, tuple[Any, ...]] = {}

    def view(self, weight: Any) -> tuple[Any, ...]:
        """The number of the weight's group, a tensor for its gradient, and the arrays that `adam` changes."""
        state, number = self.optimizer.state[weight], self.groups[weight]
        if not state:
            names = STATE[1 : 3 + self.optimizer.param_groups[number]["amsgrad"]]
            state["step"] = torch.tensor(0.0)
            state.update({name: torch.zeros_like(weight) for name in names})
        moments = tuple(state.get(name, state["exp_avg_sq"]).view(-1).numpy() for name in STATE)
        grad = torch.zeros_like(weight)
        self.views[weight] = number, grad, (weight.detach().view(-1).numpy(), grad.view(-1).numpy(), moments)
        return self.views[weight]

    def __call__(self, gradients: dict[Any, Array], max_norm: float) -> float:
        """Takes each weight's gradient, and returns their norm before clipping."""
        flat = [gradient.ravel() for gradient in gradients.values()]
        norm = math.sqrt(sum(map(sum_of_squares, flat)))
        scale = min(1.0, (max_norm or math.inf) / (norm + 1e-6))
        settings = [tuple(map(float, (x["lr"], *x["betas"], x["eps"]))) for x in self.optimizer.param_groups]
        for weight, gradient in zip(gradients, flat):
            number, grad, arrays = self.views.get(weight) or self.view(weight)
            adam(*arrays, gradient, scale, settings[number])
            if weight.grad is not grad:
                weight.grad = grad
        return norm
