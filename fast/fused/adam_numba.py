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
def adam(weight: Array, state: tuple[Array, ...], grad: Array, scale: float, settings: Any) -> None:
    """The state is as STATE names it. Without AMSGrad, `largest` is `square` itself."""
    (step, mean, square, largest), (rate, beta1, beta2, epsilon) = state, settings
    step[0] += 1
    size, correction = float32(rate / (1 - beta1 ** step[0])), float32((1 - beta2 ** step[0]) ** -0.5)
    new1, new2 = float32(1 - beta1), float32(1 - beta2)
    for j in range(len(weight)):
        g = float32(scale) * grad[j]
        mean[j] += new1 * (g - mean[j])
        square[j] = (ONE - new2) * square[j] + new2 * g * g
    for j in range(len(weight)):
        largest[j] = max(largest[j], square[j])
    for j in range(len(weight)):
        weight[j] -= size * np.divide(mean[j], np.sqrt(largest[j]) * correction + float32(epsilon))


def suits(optimizer: Any, agent: Any) -> bool:
    """Whether it is Adam or AMSGrad and no more, and trains all of the agent's weights."""
    groups = optimizer.param_groups
    extras = any(group.get(name) for group in groups for name in ("weight_decay", "maximize"))
    weights = {x for group in groups for x in group["params"]}
    all_learn = weights == set(agent.parameters()) and all(x.requires_grad and x.is_contiguous() for x in weights)
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer)
    return type(optimizer) is torch.optim.Adam and all_learn and not extras and not hooked


class Descent:
    """Steps an optimiser's weights in place, with the rates that it has now."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.views = optimizer, dict[Any, tuple[Any, ...]]()
        self.groups = {weight: group for group in optimizer.param_groups for weight in group["params"]}

    def view(self, weight: Any) -> tuple[Any, ...]:
        state, group = self.optimizer.state[weight], self.groups[weight]
        if not state:
            state["step"] = torch.tensor(0.0)
            state.update({name: torch.zeros_like(weight) for name in STATE[1 : 3 + group["amsgrad"]]})
        moments = tuple(state.get(name, state["exp_avg_sq"]).view(-1).numpy() for name in STATE)
        arrays = weight.detach().view(-1).numpy(), moments
        self.views[weight] = arrays, tuple(map(float, (group["lr"], *group["betas"], group["eps"])))
        return self.views[weight]

    def __call__(self, gradients: dict[Any, Array], max_norm: float) -> float:
        """The lesson's `descend`, given each weight's gradient. Returns their norm before clipping."""
        flat = [gradient.ravel() for gradient in gradients.values()]
        norm = math.sqrt(sum(map(sum_of_squares, flat)))
        scale = min(1.0, (max_norm or math.inf) / (norm + 1e-6))
        for weight, gradient in zip(gradients, flat):
            arrays, settings = self.views.get(weight) or self.view(weight)
            adam(*arrays, gradient, scale, settings)
        return norm
