"""fast/kernels/deconv.py against the library's transposed convolution."""

import copy

import pytest
import torch
from torch import nn

from rightnet.fast import layers
from rightnet.fast.kernels import deconv


@pytest.mark.parametrize("kernel", [2, 3, 5, 6])
@pytest.mark.parametrize("sides", [(1, 1), (1, 3), (5, 4)])
def test_outputs_and_gradients_are_the_librarys(kernel, sides):
    plain, x = nn.ConvTranspose2d(3, 2, kernel, 2).double(), torch.randn(4, 3, *sides).double().requires_grad_()
    fast = copy.deepcopy(plain)
    layers.speed_up(fast, compiled=False)
    assert type(fast) is deconv.ConvTranspose2d
    results = [(y := layer(x), torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])) for layer in (fast, plain)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "change", [{"stride": 1}, {"padding": 1}, {"dilation": 2}, {"groups": 2}, {"bias": False}, {"kernel_size": (3, 4)}]
)
def test_other_layers_are_left_alone(change):
    assert not deconv.fits(nn.ConvTranspose2d(2, 2, **{"kernel_size": 4, "stride": 2} | change))
