"""A convolution whose threads do not spin while they wait for each other.

For the gradient of the weights, oneDNN's threads meet at barriers of its own, in bfloat16 several times for each image.
No setting lets them sleep there, so while one has no core the others burn theirs. Here each thread takes a shard of the
batch by itself. The shards are added in order, so the result depends on their number, and not on the machine's load.
"""

import os
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from rightnet.fast.helper import Helper
from rightnet.fast.trust import Trust


def suits(layer: nn.Conv2d) -> bool:
    is_plain = layer.padding_mode == "zeros" and not isinstance(layer.padding, str) and layer.bias is not None
    return is_plain and torch.get_num_threads() > 1 and torch.backends.mkldnn.is_available()


class Conv2d(nn.Conv2d):
    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        learns = weight.requires_grad and torch.is_grad_enabled()
        if not (x.is_cpu and x.ndim == 4 and learns) or Trust.is_paused:  # a trace sees only its own thread
            return super()._conv_forward(x, weight, bias)
        if torch.is_autocast_enabled("cpu"):
            x, weight, bias = (part.to(torch.get_autocast_dtype("cpu")) for part in (x, weight, bias))
        geometry = (self.stride, self.padding, self.dilation, False, (0, 0), self.groups)
        return Convolution.apply(x, weight, bias, geometry)


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, geometry: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return torch.convolution(x, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors

        def gradients(grad: Tensor, x: Tensor, weight: Tensor, wanted: tuple[bool, ...]) -> tuple[Tensor, ...]:
            return torch.ops.aten.convolution_backward(grad, x, weight, [len(weight)], *ctx.geometry, wanted)

        if torch.is_grad_enabled():  # these gradients are to have gradients of their own
            return *gradients(grad, x, weight, ctx.needs_input_grad[:3]), None
        count = torch.get_num_threads()
        shards = zip(helpers(count), grad.chunk(count), x.detach().chunk(count))
        of_weights = partial(gradients, weight=weight.detach(), wanted=(False, True, True))
        jobs = [helper.submit(partial(of_weights, own_grad, own_x)) for helper, own_grad, own_x in shards]
        of_x = gradients(grad, x, weight, (True, False, False))[0] if ctx.needs_input_grad[0] else None
        _, of_weight, of_bias = zip(*(job.result() for job in jobs))
        return of_x, total(of_weight), total(of_bias), None


def total(parts: tuple[Tensor, ...]) -> Tensor:
    return sum(parts[1:], parts[0].to(torch.promote_types(parts[0].dtype, torch.float32)))


@cache
def helpers(count: int) -> list[Helper]:
    threads = [Helper() for _ in range(count)]
    for thread in threads:
        thread.submit(torch.get_num_threads).result()  # a thread's first call would undo the next
        thread.submit(partial(torch.set_num_threads, 1)).result()
    torch.set_num_threads(count)  # each thread has its own number, but new ones take the latest
    return threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=helpers.cache_clear)
