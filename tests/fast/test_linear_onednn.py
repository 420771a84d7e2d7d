import copy

import pytest
import torch
from torch import nn

from rightnet.fast import layers
from rightnet.fast.kernels import linear_onednn

pytestmark = pytest.mark.skipif(not linear_onednn.works(), reason="this PyTorch has no oneDNN")


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setattr(linear_onednn, "pays_here", lambda: True)
    monkeypatch.setattr(linear_onednn, "LEAST_PRODUCTS", 1)
    return nn.Sequential(nn.Linear(301, 257), nn.Tanh(), nn.Linear(257, 300, bias=False), nn.Linear(300, 2))


@pytest.mark.parametrize("shape", [(1,), (5,), (3, 1), (3, 7)])
def test_outputs_and_gradients_equal_torchs_in_float64(network, shape):
    oracle = copy.deepcopy(network).double()
    layers.speed_up(network, compiled=False)
    assert type(network[0]) is linear_onednn.Linear
    x = torch.randn(*shape, 602)[..., ::2].requires_grad_()
    results = []
    for model, inputs in ((network, x), (oracle, x.double())):
        y = model(inputs)
        results.append([y.double(), *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])])
    torch.testing.assert_close(*results, check_dtype=False, atol=1e-5, rtol=1e-4)


def test_a_layer_may_work_in_place_on_its_outputs():
    weight, x = torch.randn(128, 128, requires_grad=True), torch.randn(8, 64, 128)
    ours, theirs = (linear(x, weight, None).relu_().sum() for linear in (linear_onednn.linear, nn.functional.linear))
    torch.testing.assert_close(*(torch.autograd.grad(y, weight) for y in (ours, theirs)), atol=1e-3, rtol=1e-4)


def test_only_large_layers_change_and_checkpoints_do_not(network):
    before = copy.deepcopy(network.state_dict())
    layers.speed_up(network, compiled=False)
    assert [type(layer) is linear_onednn.Linear for layer in network] == [True, False, True, False]
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)


def test_a_wrong_operator_is_never_used(network, monkeypatch):
    monkeypatch.setattr(linear_onednn, "product", lambda x, weight: 2 * x @ weight.T)
    layers.speed_up(network, compiled=False)
    assert type(network[0]) is nn.Linear


def test_a_patch_of_torchs_layer_is_kept(network, monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x)
    layers.speed_up(network, compiled=False)
    assert type(network[0]) is nn.Linear
