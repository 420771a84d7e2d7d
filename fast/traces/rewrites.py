"""torch's larger operations, in terms of those that a trace compiles. Most come from torch's own table.

A rewrite takes the operation's arguments. It may return NotImplemented, and the trace then calls torch for it.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch._refs.linalg
import torch._refs.nn.functional
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode

from .convolutions import convolution, convolution_backward

# Beside those that work element by element. For the others, torch's kernel is faster than their parts would be.
FROM_TORCH = {
    *("_softmax", "_log_softmax", "_safe_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "logsumexp"),
    *("native_layer_norm", "native_layer_norm_backward", "native_group_norm", "native_group_norm_backward"),
    *("gelu", "gelu_backward", "glu", "glu_backward", "softplus_backward", "elu_backward", "leaky_relu_backward"),
    *("leaky_relu", "hardtanh_backward", "hardswish", "hardswish_backward", "mish_backward", "linalg_vector_norm"),
    *(
        "mse_loss",
        "mse_loss_backward",
        "smooth_l1_loss",
        "smooth_l1_loss_backward",
        "huber_loss",
        "huber_loss_backward",
    ),
    *("masked_fill", "tril", "triu", "constant_pad_nd", "stack", "mv", "dot", "baddbmm", "var_mean", "std"),
}


class WithoutReading(TorchFunctionMode):
    """torch's `one_hot` reads the least and the largest index, which differ at each call. This reads only a verdict."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.one_hot and args and (count := (*args, *kwargs.values(), -1)[1]) > 0:
            chosen = args[0][..., None] == torch.arange(count)
            if chosen.any(-1).all():
                return chosen.long()
        return function(*args, **kwargs)


def rewrite_of(operation: Any) -> Callable[..., Any] | None:
    name = operation.overloadpacket.__name__
    if operation.namespace == "prims" and name not in ("var", "cat"):  # torch's table is written in these
        return operation.impl_aten
    if name in REWRITES:
        return REWRITES[name]
    if torch.Tag.nondeterministic_seeded in operation.tags:  # it must draw what torch does
        return None
    if name.startswith("_foreach_"):
        return partial(for_each, name.removeprefix("_foreach_"))
    if name.endswith("_") and is_rewritten(getattr(torch.ops.aten, name[:-1], None)):  # its form in place
        return lambda x, *others, **named: x.copy_(getattr(torch.ops.aten, name[:-1])(x, *others, **named))
    if name in FROM_TORCH or torch.Tag.pointwise in operation.tags:
        return decomposition_table.get(operation)
    return None


def is_rewritten(packet: Any) -> bool:
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return any(packet.__name__ in (*FROM_TORCH, *REWRITES) or torch.Tag.pointwise in x.tags for x in overloads)


def for_each(name: str, tensors: list[Tensor], *others: Any, **named: Any) -> Any:
    if not hasattr(torch.ops.aten, name):
        return NotImplemented
    operation = torch.linalg.vector_norm if name == "norm" else getattr(torch.ops.aten, name)
    columns = [x if isinstance(x, list) else [x] * len(tensors) for x in others]
    results = [operation(*row, **named) for row in zip(tensors, *columns)]
    return None if name.endswith("_") else results


def power(x: Any, exponent: Any) -> Any:
    if not isinstance(x, Tensor) or isinstance(exponent, Tensor) or not x.is_floating_point():
        return NotImplemented
    if exponent in (1, 2, 3, 4):
        return math.prod([x] * (int(exponent) - 1), start=x.clone())
    if exponent in (0.5, -1):
        return x.sqrt() if exponent > 0 else x.reciprocal()
    return power(x.rsqrt(), -2 * exponent) if exponent in (-0.5, -1.5) else NotImplemented


def clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for bound, choose in ((min, torch.maximum), (max, torch.minimum)):
        if bound is not None:
            is_number = not isinstance(bound, Tensor)
            x = choose(x, x.new_full((), bound, dtype=torch.result_type(x, bound)) if is_number else bound)
    return x


def mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = x.sum(dim, keepdim, dtype=dtype)
    return total / (x.numel() / max(total.numel(), 1))


def variance(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    total = (x - mean(x, dim, True)).square().sum(dim, keepdim)
    return total / (x.numel() / max(total.numel(), 1) - (1 if correction is None else correction))


def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None or not x.ndim:
        return NotImplemented
    places = torch.arange(x.shape[dim]).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    is_best = (x == x.amax(dim, True)) | (x != x)
    return torch.where(is_best, places, len(places)).amin(dim, keepdim)


def cat(tensors: list[Tensor], dim: int = 0) -> Any:
    if len({(x.dtype, x.ndim) for x in tensors}) > 1:
        return NotImplemented
    sizes = [x.shape[dim] for x in tensors]
    shape = list(tensors[0].shape)
    shape[dim] = sum(sizes)
    result = tensors[0].new_empty(shape)
    for part, x in zip(result.split(sizes, dim), tensors):
        part.copy_(x)
    return result


def is_chosen(x: Tensor, dim: int, index: Tensor) -> Tensor | None:
    """For one index along a short axis of floats, which places it names. One that is out of range will give NaN."""
    shape = list(x.shape)
    if not x.ndim or not x.is_floating_point() or shape[dim] > 32:
        return None
    places = torch.arange(shape[dim]).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    shape[dim] = 1
    return index == places if list(index.shape) == shape else None


def gather(x: Tensor, dim: int, index: Tensor, **_: Any) -> Any:
    if (chosen := is_chosen(x, dim, index)) is None:
        return NotImplemented
    return x.where(chosen, 0).sum(dim, True).where(chosen.any(dim, True), math.nan)


def scatter_add(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Any:
    if (chosen := is_chosen(x, dim, index)) is None or values.shape != index.shape:
        return NotImplemented
    return (x + values.where(chosen, 0)).where(chosen.any(dim, True), math.nan)


def cumsum(x: Tensor, dim: int, dtype: Any = None) -> Any:
    """Over a chunk of steps at most."""
    if not x.ndim or not 0 < x.shape[dim] <= 64:
        return NotImplemented
    sums = x.to(dtype or (x.dtype if x.is_floating_point() else torch.long), copy=True)
    for earlier, later in pairwise(sums.unbind(dim)):
        later.add_(earlier)
    return sums


def cummax(x: Tensor, dim: int) -> Any:
    """This and the next are for the single step of acting."""
    return (x.clone(), torch.zeros_like(x, dtype=torch.long)) if x.ndim and x.shape[dim] == 1 else NotImplemented


def attention(q: Tensor, k: Tensor, v: Tensor, *others: Any, attn_mask: Any = None, scale: Any = None) -> Any:
    if q.shape[-2] > 1 or any(others) or q.shape[:-2] != k.shape[:-2]:
        return NotImplemented
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if attn_mask is None else scores + attn_mask
    return torch.ops.aten._safe_softmax(scores, -1) @ v, scores.logsumexp(-1)


def backward_of(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def backward(gradient: Tensor, shape: list[int], *where: int) -> Tensor:
        result = gradient.new_zeros(shape)
        view(result, *where).copy_(gradient)
        return result

    return backward


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, then: str, *_: Any) -> Any:
    return torch.nn.functional.linear(x, weight, bias) if then == "none" else NotImplemented


def adam(*lists: list[Tensor], lr: Any, beta1: float, beta2: float, eps: float, amsgrad: bool, **extras: Any) -> Any:
    """torch's fused step. It has counted the steps already."""
    if any(isinstance(extra, Tensor) or extra for extra in extras.values()) or not beta1 * beta2:
        return NotImplemented
    *per_weight, largest, steps = lists
    counts = torch.stack(steps)
    rates = lr / -(counts * math.log(beta1)).expm1()
    corrections = (-(counts * math.log(beta2)).expm1()).rsqrt()
    for n, (weight, gradient, average, square) in enumerate(zip(*per_weight)):
        average.add_((1 - beta1) * (gradient - average))
        square.mul_(beta2).add_((1 - beta2) * gradient * gradient)
        divisor = largest[n].copy_(torch.maximum(largest[n], square)) if amsgrad else square
        weight.sub_(rates[n] * average / (divisor.sqrt() * corrections[n] + eps))
    return None


REWRITES: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: x + alpha * y if alpha != 1 else NotImplemented,
    "sub": lambda x, y, alpha=1: x - alpha * y if alpha != 1 else NotImplemented,
    "rsub": lambda x, y, alpha=1: -alpha * x + y,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "relu": lambda x: torch.where(x < 0, 0, x),
    "isnan": lambda x: x != x,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda x, y: x.bool() & y.bool(),
    "logical_or": lambda x, y: x.bool() | y.bool(),
    "zero_": lambda x: x.fill_(0),
    "pow": power,
    "clamp": clamp,
    "clamp_min": clamp,
    "clamp_max": lambda x, bound: clamp(x, max=bound),
    "mean": mean,
    "var": variance,
    "max": lambda x, *axis: NotImplemented if axis else x.amax(),
    "min": lambda x, *axis: NotImplemented if axis else x.amin(),
    "any": lambda x, dim=(), keepdim=False: x.bool().amax(() if dim is None else dim, keepdim),
    "all": lambda x, dim=(), keepdim=False: x.bool().amin(() if dim is None else dim, keepdim),
    "argmax": argmax,
    "cat": cat,
    "convolution": convolution,
    "convolution_backward": convolution_backward,
    "gather": gather,
    "scatter_add": scatter_add,
    "cumsum": cumsum,
    "cummax": cummax,
    "_scaled_dot_product_flash_attention_for_cpu": attention,
    "slice_backward": backward_of(torch.ops.aten.slice),
    "select_backward": backward_of(torch.select),
    "_linear_pointwise": linear,
    "_fused_adam_": adam,
}
