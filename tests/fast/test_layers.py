"""The speed-ups that apply to any network leave its results as they were."""

import pytest
import torch
from tiny_runs import checkpoint, read, train

from rightnet import ppo_lstm, ppo_mamba
from rightnet.fast import layers


def test_the_fast_tanh_and_its_gradient_are_tanhs():
    x = torch.cat([torch.linspace(-12, 12, 2**14), torch.tensor([-1e30, 0, 1e30])]).requires_grad_()
    y = layers.Tanh()(x)
    assert "TanhBySigmoid" in y.grad_fn.name()
    torch.testing.assert_close(y.double(), x.double().tanh(), atol=3e-7, rtol=0)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.detach().cosh() ** -2, atol=1e-6, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize("script", [ppo_lstm, ppo_mamba])
def test_a_compiled_run_learns_the_same_weights(script):
    train(folder="plain", script=script)
    train("--compile", folder="compiled", script=script)
    assert "+compile" in read("config", "compiled")["backend"]["network"]
    torch.testing.assert_close(checkpoint("compiled")["agent"], checkpoint("plain")["agent"], atol=1e-5, rtol=0)
