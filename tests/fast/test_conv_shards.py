"""The convolution that takes its weights' gradient in shards, against torch's own."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from rightnet.fast import layers
from rightnet.fast.kernels import conv_shards

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def twins(threads=2):
    torch.set_num_threads(threads)
    plain = nn.Sequential(nn.Conv2d(3, 8, 4, 2, 1), nn.Tanh(), nn.Conv2d(8, 4, 3, groups=2))
    sharded = deepcopy(plain)
    layers.speed_up(sharded[::2], compiled=False)
    assert type(sharded[0]) is type(sharded[2]) is conv_shards.Conv2d
    return plain, sharded


@pytest.mark.parametrize(("threads", "images"), [(2, 7), (3, 2)])
@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_the_gradients_are_torchs_and_repeat(threads, images, bfloat16, tolerance):
    x = torch.randn(images, 3, 12, 12, requires_grad=True)

    def gradients(network):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            y = network(x)
        return torch.autograd.grad(y.float().square().sum(), [x, *network.parameters()])

    plain, sharded = twins(threads)
    for ours, again, theirs in zip(gradients(sharded), gradients(sharded), gradients(plain), strict=True):
        assert torch.equal(ours, again)
        assert (ours - theirs).norm() <= tolerance * theirs.norm()
    assert torch.get_num_threads() == threads
    assert {helper.submit(torch.get_num_threads).result() for helper in conv_shards.helpers(threads)} == {1}


def test_a_gradient_has_a_gradient():
    x = torch.randn(4, 3, 12, 12)

    def second(network):
        (first,) = torch.autograd.grad(network(x).square().sum(), network[2].weight, create_graph=True)
        return torch.autograd.grad(first.square().sum(), network[0].weight)[0]

    torch.testing.assert_close(*map(second, twins()), rtol=1e-4, atol=1e-3)


def test_one_thread_keeps_torchs_own_layer():
    layers.speed_up(layer := nn.Conv2d(3, 8, 4), compiled=False)
    assert type(layer) is nn.Conv2d
