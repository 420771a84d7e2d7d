"""The convolutions of small images as matrix products, with a row for each patch. Channels come last in memory."""

from itertools import product
from typing import Any

import torch.nn.functional as F
from torch import Tensor

MOST_ENTRIES = 2**23  # in all patches; beyond this, torch's kernel is the faster


def suits(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, transposed: bool, *others: Any) -> bool:
    is_plain = x.ndim == 4 and len(stride) == len(padding) == 2 and set(dilation) == {1} and not transposed
    is_small = x.numel() * weight[0, 0].numel() <= MOST_ENTRIES * stride[0] * stride[-1]
    return is_plain and is_small and others[1] == 1 and x.is_floating_point()  # that is the number of groups


def patches(x: Tensor, weight: Tensor, stride: Any, padding: Any) -> Tensor:
    """[B, C, height, width] → [B, rows, columns, the kernel's height × its width × C]"""
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    windows = padded.unfold(1, weight.shape[2], stride[0]).unfold(2, weight.shape[3], stride[1])
    return windows.movedim(3, 5).flatten(3)


def laid_out_like(y: Tensor, x: Tensor) -> Tensor:
    """From channels last to torch's axes. The caller may take a view, so the layout must be torch's too."""
    y = y.permute(0, 3, 1, 2)
    return y if x.permute(0, 2, 3, 1).stride(3) == 1 and not x.is_contiguous() else y.contiguous()


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    if not suits(x, weight, *geometry):
        return NotImplemented
    y = F.linear(patches(x, weight, *geometry[:2]), weight.permute(0, 2, 3, 1).flatten(1), bias)
    return laid_out_like(y, x)


def convolution_backward(dy: Tensor, x: Tensor, weight: Tensor, _: Any, *geometry: Any) -> Any:
    if not suits(x, weight, *geometry):
        return NotImplemented
    (down, across), (top, left), *_, wanted = geometry
    filters, channels, height, width = weight.shape
    dy = dy.permute(0, 2, 3, 1).contiguous()
    dweight = patches(x, weight, *geometry[:2]).flatten(0, 2).T @ dy.flatten(0, 2)
    dweight = dweight.view(height, width, channels, filters).permute(3, 2, 0, 1).contiguous()
    dx = None
    if wanted[0]:
        dpatches = (dy @ weight.permute(0, 2, 3, 1).flatten(1)).unflatten(3, (height, width, channels))
        padded = x.new_zeros(len(x), x.shape[2] + 2 * top, x.shape[3] + 2 * left, channels)
        for i, j in product(range(height), range(width)):
            padded[:, i::down, j::across][:, : dy.shape[1], : dy.shape[2]].add_(dpatches[:, :, :, i, j])
        dx = padded[:, top : top + x.shape[2], left : left + x.shape[3]].permute(0, 3, 1, 2)
    return dx, dweight if wanted[1] else None, dy.sum((0, 1, 2)) if wanted[2] else None
