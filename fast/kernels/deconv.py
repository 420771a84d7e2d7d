"""Transposed convolutions of stride 2 as plain ones, which a CPU computes faster when there are few channels.

Each of the four positions in a 2×2 block of the output sees a quarter of the kernel. So one convolution of stride 1
with four times the channels gives all four, and they are then interleaved. Only the order of the sums differs.
"""

import torch.nn.functional as F
from torch import Tensor, nn


class ConvTranspose2d(nn.ConvTranspose2d):
    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not x.is_cpu or x.ndim != 4 or output_size:
            return super().forward(x, output_size)
        (count, _, height, width), side = x.shape, self.kernel_size[0]
        if height == width == 1:  # the output is a weighted sum of the kernels
            y = (x.flatten(1) @ self.weight.flatten(1)).view(count, -1, side, side)
            return y + self.get_parameter("bias")[:, None, None]
        half = (side + 1) // 2
        kernel = F.pad(self.weight, (0, side % 2, 0, side % 2)).view(self.in_channels, -1, half, 2, half, 2)
        kernel = kernel.flip(2, 4).permute(3, 5, 1, 0, 2, 4).flatten(0, 2)  # [2 × 2 × outputs, inputs, half, half]
        y = F.conv2d(channels_last(x), kernel, self.get_parameter("bias").repeat(4), padding=half - 1)
        y = y.permute(0, 2, 3, 1).unflatten(3, (2, -1)).transpose(2, 3)  # [N, rows, 2, columns, 2 × outputs]
        y = y.reshape(count, 2 * y.shape[1], -1, self.out_channels).permute(0, 3, 1, 2)
        return y[..., :-1, :-1] if side % 2 else y


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def fits(layer: nn.ConvTranspose2d) -> bool:
    plain = (layer.stride, layer.padding, layer.output_padding, layer.dilation) == ((2, 2), (0, 0), (0, 0), (1, 1))
    square = layer.kernel_size[0] == layer.kernel_size[1]
    return plain and square and layer.groups == 1 and layer.bias is not None
