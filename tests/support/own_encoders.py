"""A user's encoder, and ways to get one wrong."""

import torch
from torch import nn


class Mine(nn.Module):
    def __init__(self, shapes, width, depth=1):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(shapes["vector"][0], width), *(nn.Linear(width, width) for _ in range(depth))
        )

    def forward(self, obs):
        return self.layers(obs["vector"]).tanh()


def after(make_layer):
    class Encoder(Mine):
        def __init__(self, shapes, width):
            super().__init__(shapes, width)
            self.layers.append(make_layer(width))

    return Encoder


def ending(change):
    class Encoder(Mine):
        def forward(self, obs):
            return change(super().forward(obs), obs)

    return Encoder


class Projecting(Mine):
    def __init__(self, shapes, width):
        super().__init__(shapes, width)
        self.shift = torch.randn(width)

    def forward(self, obs):
        return super().forward(obs) + self.shift


class Frozen(Mine):
    def __init__(self, shapes, width):
        super().__init__(shapes, width)
        self.requires_grad_(False)


Dropping = after(lambda width: nn.Dropout(0.5))
BatchNormed = after(nn.BatchNorm1d)
Narrow = after(lambda width: nn.Linear(width, 3))
Lazy = after(nn.LazyLinear)
Squeezing = ending(lambda y, obs: y.squeeze())
Detached = ending(lambda y, obs: y.detach())
InPlace = ending(lambda y, obs: y + obs["vector"].mul_(2).sum(1, keepdim=True))
Guessing = ending(lambda y, obs: y + obs["image"])
