"""What `speed_up` does for any network: torch's own layers get faster kernels, or --compile compiles it.

A layer becomes a subclass with the same weights and hooks. None of a script's code is bypassed.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from . import ledger
from .kernels import conv_shards, deconv, linear_onednn


def speed_up(network: nn.Module, compiled: bool) -> None:
    if compiled:
        compile_forward(network)
        ledger.offers["compile"].append(ledger.Always())
        return
    for layer in network.modules():
        is_patched = not getattr(layer.forward, "__globals__", {}).get("__name__", "").startswith("torch.")
        kind, label = (None, None) if is_patched else faster_kind(layer)
        if kind:
            layer.__class__ = kind
        if label:
            ledger.offers[label].append(ledger.Always())


def faster_kind(layer: Any) -> tuple[Any, str | None]:
    """A subclass for this layer, if there is one, and the label of that."""
    if not all(weight.is_cpu for weight in layer.parameters(recurse=False)):
        return None, None
    if type(layer) is nn.Linear and linear_onednn.suits(layer):
        return linear_onednn.Linear, "onednn"
    if type(layer) is nn.Conv2d and conv_shards.suits(layer):
        return conv_shards.Conv2d, None
    if type(layer) is nn.ConvTranspose2d and deconv.fits(layer):
        return deconv.ConvTranspose2d, "deconv"
    if type(layer) is nn.Tanh and linear_onednn.pays_here():
        return Tanh, None
    return None, None


class Tanh(nn.Tanh):
    """MKL's tanh is slow on the same processors as its products, and PyTorch's own sigmoid is not."""

    def forward(self, x: Tensor) -> Tensor:
        return TanhBySigmoid.apply(x) if x.is_cpu and x.numel() >= 2**14 else x.tanh()


class TanhBySigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = (x + x).sigmoid_().mul_(2).sub_(1)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(grad, *ctx.saved_tensors)


def compile_forward(network: nn.Module) -> None:
    """Acting and training each get a graph for their own shapes; on CUDA, a CUDA graph."""
    cuda = next(network.parameters()).is_cuda
    forward = torch.compile(network.forward, dynamic=False, mode="reduce-overhead" if cuda else None)

    def replay_graph(*inputs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        outputs = forward(*inputs)
        return tree_map_only(Tensor, Tensor.clone, outputs)  # the next replay overwrites them, and a rollout keeps them

    network.forward = replay_graph if cuda else forward
