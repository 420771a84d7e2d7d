"""Speed-ups that apply to any script's network. None changes its weights or their names."""

from typing import Any

import torch
from torch import nn

from . import linear_onednn


def speed_up(network: nn.Module, compiled: bool) -> list[str]:
    """Change the network in place, and return the names of what was applied."""
    if compiled:
        compile_forward(network)
        return ["compile"]
    return ["onednn"] if linear_onednn.convert(network) else []


def compile_forward(network: nn.Module) -> None:
    """Acting and training each get a graph for their own shapes; on CUDA, a CUDA graph."""
    cuda = next(network.parameters()).is_cuda
    for module in network.modules():
        for name in ("kernel", "run_pieces", "scan", "conv"):
            if (function := getattr(module, name, None)) and not is_traceable(function):
                setattr(module, name, torch.compiler.disable(function))
    forward = torch.compile(network.forward, dynamic=False, mode="reduce-overhead" if cuda else None)

    def replay_graph(*inputs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return copy(forward(*inputs))  # the next replay overwrites the graph's outputs, and a rollout keeps them

    network.forward = replay_graph if cuda else forward


def is_traceable(function: Any) -> bool:
    """A core's own kernels, and its loops over time, would break the graph or unroll into a huge one."""
    loops = getattr(function, "__name__", "") in ("run_pieces", "selective_scan")
    return not loops and not function.__module__.startswith(f"{__package__}.")


def copy(outputs: Any) -> Any:
    if isinstance(outputs, dict):
        return {name: copy(value) for name, value in outputs.items()}
    return tuple(map(copy, outputs)) if isinstance(outputs, tuple) else outputs.clone()
