"""The residual network of IMPALA (arXiv 1802.01561, figure 3), as an encoder.

Each of its stages is a convolution, a pooling that halves the image's sides, and two residual blocks. A vector beside
the images gets a linear layer, and the parts' features are added.

Shapes: N observations. An image is [N, channels, height, width], and a vector [N, size].
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = convolution(channels, channels)
        self.second = convolution(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu())


def image_layers(shape: tuple[int, ...], width: int, stages: Sequence[int]) -> nn.Module:
    channels, rows, columns = shape
    layers = nn.Sequential()
    for filters in stages:
        layers.extend([convolution(channels, filters), nn.MaxPool2d(3, 2, padding=1), Block(filters), Block(filters)])
        channels = filters
        rows = (rows + 1) // 2
        columns = (columns + 1) // 2
    return layers.extend([nn.ReLU(), nn.Flatten(), nn.Linear(channels * rows * columns, width)])


class ResNet(nn.Module):
    """`stages` has the number of channels in each."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], width: int, stages: Sequence[int] = (16, 32, 32)) -> None:
        super().__init__()
        if "image0" not in shapes:
            raise ValueError("the task shows no image")
        self.parts = nn.ModuleDict()
        for name, shape in shapes.items():
            self.parts[name] = nn.Linear(shape[0], width) if name == "vector" else image_layers(shape, width, stages)

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        features = [part(obs[name]) for name, part in self.parts.items()]
        return torch.stack(features).sum(0).relu()
