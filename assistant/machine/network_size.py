"""Measures a script's networks by building them on torch's meta device, where that takes no memory."""

from __future__ import annotations

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from .probe import Profile

FEW_LAYERS = 3  # each layer takes time to build, so more than these are extrapolated


class NetworkSize(NamedTuple):
    """In bytes."""

    weights: float = 0
    buffers: float = 0
    activations: float = 0  # what one step of a batch leaves for the backward pass, at least
    state: float = 0  # the memory of one environment


def network_size(script: Any, args: Any, task: Profile) -> NetworkSize | None:
    """None if the script cannot build its agent for these settings, which it will explain itself."""
    deep = {name: count for name, count in vars(args).items() if name.endswith("layers") and count > FEW_LAYERS}
    shallow = replace(args, **dict.fromkeys(deep, FEW_LAYERS))
    for actions in task.action_spaces:
        try:
            size = total = np.array(measure(script, shallow, task, actions), float)
            for name, count in deep.items():
                layer = size - measure(script, replace(shallow, **{name: FEW_LAYERS - 1}), task, actions)
                total = total + (count - FEW_LAYERS) * layer
            return NetworkSize(*total.tolist())
        except Exception as error:
            if "overflow" in str(error).lower():  # torch cannot even count that far
                return NetworkSize(weights=2.0**63)
    return None


def measure(script: Any, args: Any, task: Profile, actions: gym.Space) -> NetworkSize:
    shapes = {name: part.shape for name, part in task.observed(args).items()}
    args = replace(args, device="cpu", **({"scan": "torch"} if hasattr(args, "scan") else {}))  # no kernel is loaded
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        observer = SimpleNamespace(stacks={name: torch.empty(1, *shape) for name, shape in shapes.items()})
        envs = SimpleNamespace(args=args, shapes=shapes, observer=observer, action_space=actions, units=(0, 1, None))
        envs.privileged_size = 0  # one small layer
        agent = script.Agent(args, envs)
        networks = nn.ModuleList([agent])
        if hasattr(script, "Models"):  # MB-MPO's
            networks.append(script.Models(args, shapes["vector"][0], math.prod(actions.shape or ())))
        state = agent.core.initial_state(1) if hasattr(agent, "core") else {}
    sizes = (sum(x.nbytes for x in tensors) for tensors in (networks.parameters(), networks.buffers(), state.values()))
    weights, buffers, memory = sizes
    return NetworkSize(weights, buffers, 4 * kept_features(agent), memory)


def kept_features(agent: nn.Module) -> float:
    """A pass keeps each layer's output, whichever kernels it uses. Only an actor-critic's goes through all layers."""
    linear = [layer for layer in agent.modules() if isinstance(layer, nn.Linear)]
    recurrent = [layer for layer in agent.modules() if isinstance(layer, nn.RNNBase | nn.RNNCellBase)]
    plain = [layer for layer in agent.modules() if isinstance(layer, (nn.ParameterList, nn.ParameterDict))]
    biases = [
        x for layer in plain for x in layer.parameters() if x.shape[-2:-1] == (1,)
    ]  # SAC's critics, MAML's policy
    widths = [layer.out_features for layer in linear] + [3 * layer.hidden_size for layer in recurrent]
    return (sum(widths) + sum(bias.numel() for bias in biases)) / (1 if hasattr(agent, "distribution") else 2)
