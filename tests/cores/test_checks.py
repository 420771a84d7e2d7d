"""A wrong kernel never trains."""

import pytest
import torch
from core_cases import new_core

from rightnet import ppo_lstm, ppo_mamba, ppo_trxl


def wrong_gradient(function):
    """The same outputs, but a gradient for x that is 1% too large."""
    return lambda layer, x, *rest: function(layer, x + 0.01 * (x - x.detach()), *rest)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_wrong_recurrent_kernel_is_replaced_with_a_warning(name, monkeypatch, capsys):
    assert new_core(name).backend == "numba"
    kernel = ppo_lstm.import_companion("fast.kernels.rnn_numba")
    monkeypatch.setattr(kernel, "run", wrong_gradient(kernel.run))
    core = new_core(name)
    assert (core.kernel, core.backend) == (None, "torch")
    assert capsys.readouterr().err.count("failed its start-up check") == 1


def test_a_wrong_transformer_kernel_is_replaced_with_a_warning(monkeypatch, capsys):
    kernel = ppo_trxl.import_companion("fast.fused.trxl_numba")
    step = kernel.step
    monkeypatch.setattr(kernel, "step", lambda core, x, state, starts: step(core, x, state, starts & False))
    assert new_core("trxl").backend == "torch"
    assert capsys.readouterr().err.count("failed its start-up check") == 1


def test_a_wrong_convolution_kernel_is_replaced_with_a_warning(monkeypatch, capsys):
    kernel = ppo_mamba.import_companion("fast.kernels.conv_numba")
    assert new_core("mamba2").mixer.conv is kernel.causal_conv
    monkeypatch.setattr(kernel, "causal_conv", wrong_gradient(kernel.causal_conv))
    assert new_core("mamba2").mixer.conv is ppo_mamba.causal_conv
    assert capsys.readouterr().err.count("failed its start-up check") == 1


@pytest.mark.parametrize("name", ["lstm", "mamba", "gtrxl"])
def test_the_checks_draw_nothing_from_the_runs_generator(name):
    new_core(name)
    state = torch.get_rng_state()
    new_core(name, plain=True)
    assert torch.equal(torch.get_rng_state(), state)
