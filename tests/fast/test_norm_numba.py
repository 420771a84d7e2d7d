"""The RMSNorm kernel, against PyTorch's own in float64."""

import pytest
import torch
from torch import nn

from rightnet.fast import layers
from rightnet.fast.kernels import norm_numba


@pytest.mark.parametrize("shape", [(4, 9, 64), (3, 1, 2, 5), (2, 450)])
def test_it_equals_pytorch_s(shape):
    ours, theirs = nn.RMSNorm(shape[-1], eps=1e-5), nn.RMSNorm(shape[-1], eps=1e-5).double()
    theirs.weight.data = nn.init.normal_(ours.weight).detach().double()
    layers.speed_up(ours, compiled=False)
    assert type(ours) is norm_numba.RMSNorm
    x, dy = torch.randn(*shape, 2)[..., 0].requires_grad_(), torch.randn(shape)  # not contiguous
    results = [(y := norm(x.to(norm.weight)), *torch.autograd.grad(y, [x, norm.weight], dy)) for norm in (ours, theirs)]
    torch.testing.assert_close(*results, check_dtype=False, atol=1e-5, rtol=1e-5)


def test_other_kinds_of_norm_are_left_alone():
    norms = nn.Sequential(nn.RMSNorm(4), nn.RMSNorm((2, 2), eps=0.1), nn.RMSNorm(4, 0.1, elementwise_affine=False))
    layers.speed_up(norms, compiled=False)
    assert {type(norm) for norm in norms} == {nn.RMSNorm}
