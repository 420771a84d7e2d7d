"""The Numba causal convolution against F.conv1d, run in float64 on one episode at a time."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from rightnet import ppo_mamba
from rightnet.fast.kernels import conv_numba


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make_inputs(batch=2, T=9, E=37, K=4, start_rate=0.2):
    x, past = torch.randn(batch, T, E), torch.randn(batch, K - 1, E)
    return nn.Conv1d(E, E, K, groups=E), x, past, torch.rand(batch, T) < start_rate


def episode_by_episode(conv, x, past, starts):
    rows, finals = [], []
    for b in range(len(x)):
        carried, pieces = past[b], []
        for first, end in pairwise(sorted({0, *starts[b].nonzero()[:, 0].tolist(), x.shape[1]})):
            window = torch.cat([torch.zeros_like(carried) if starts[b, first] else carried, x[b, first:end]])
            pieces.append(F.conv1d(window.T, conv.weight, conv.bias, groups=conv.groups).T)
            carried = window[end - first :]
        rows.append(torch.cat(pieces))
        finals.append(carried)
    return F.silu(torch.stack(rows)), torch.stack(finals)


def results(function, dtype, conv, x, past, starts):
    """Both outputs, and the four gradients of a random weighting of them, by name."""
    conv = copy.deepcopy(conv).to(dtype)
    x, past = (tensor.detach().to(dtype).requires_grad_() for tensor in (x, past))
    outputs, generator = function(conv, x, past, starts), torch.Generator().manual_seed(1)
    loss = sum((output * torch.randn(output.shape, generator=generator)).sum() for output in outputs)
    grads = torch.autograd.grad(loss, [x, past, conv.weight, conv.bias], materialize_grads=True)
    return dict(zip(["y", "next past", "dx", "dpast", "dweight", "dbias"], [*outputs, *grads]))


def assert_matches(oracle, *inputs, tolerance=2e-6):
    actual = results(conv_numba.causal_conv, torch.float32, *inputs)
    for name, expected in results(oracle, torch.float64, *inputs).items():
        assert actual[name].shape == expected.shape, name
        if expected.numel():
            assert (actual[name] - expected).abs().max() <= tolerance * expected.abs().max(), name


@pytest.mark.parametrize("start_rate", [0, 0.2, 1])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (3, 7, 37, 1), (3, 7, 1, 2), (16, 1, 40, 4), (8, 3, 37, 6), (2, 128, 33, 4)], ids=str
)
def test_outputs_and_gradients_match_conv1d(shape, start_rate):
    assert_matches(episode_by_episode, *make_inputs(*shape, start_rate))


def test_it_can_replace_the_function_in_the_script():
    assert_matches(ppo_mamba.causal_conv, *make_inputs(4, 128, 160))


@pytest.mark.parametrize("scale", [1e2, 1e20])
def test_saturated_silu(scale):
    conv, x, past, starts = make_inputs()
    x[..., ::2] *= scale
    assert_matches(episode_by_episode, conv, x, past, starts)


def test_nan_reaches_the_steps_that_see_it():
    conv, x, past, starts = make_inputs(start_rate=0)
    x[0, 2], starts[0, 5], past[1, 0, -1], x[1, -1, 0] = torch.nan, True, torch.nan, torch.nan
    actual = results(conv_numba.causal_conv, torch.float32, conv, x, past, starts)
    assert actual["y"][0].isnan().all(1).tolist() == [2 <= t < 5 for t in range(9)]
    for name, expected in results(episode_by_episode, torch.float64, conv, x, past, starts).items():
        assert torch.equal(actual[name].isnan(), expected.isnan()), name


def test_any_layout_works_with_one_compiled_signature():
    conv, _, past, starts = make_inputs()
    x = torch.randn(2, 9, 74)[..., ::2]
    assert_matches(episode_by_episode, conv, x, past[:1].expand_as(past), starts.T.contiguous().T)
    assert len(conv_numba.conv_forward.signatures) == len(conv_numba.conv_backward.signatures) == 1


def test_calls_repeat_exactly_and_modify_nothing():
    conv, x, past, starts = make_inputs()
    leaves = [x.requires_grad_(), past.requires_grad_(), conv.weight, conv.bias]
    upstream = [torch.randn_like(x), torch.randn_like(past)]
    given = [*leaves, *upstream, starts]
    copies = [tensor.clone() for tensor in given]
    first, second = (conv_numba.causal_conv(conv, x, past, starts) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, *(torch.autograd.grad(outputs, leaves, upstream) for outputs in (first, second))))
    assert all(map(torch.equal, given, copies))


def test_acting_step_by_step_equals_training_exactly():
    conv, x, past, starts = make_inputs()
    y, last_past = conv_numba.causal_conv(conv, x, past, starts)
    with torch.no_grad():
        for t in range(x.shape[1]):
            y_t, past = conv_numba.causal_conv(conv, x[:, [t]], past, starts[:, [t]])
            assert torch.equal(y_t, y[:, [t]])
    assert torch.equal(past, last_past)


@pytest.mark.parametrize("index", range(3), ids=["x", "past", "starts"])
def test_wrong_shapes_and_types_are_refused(index):
    conv, *inputs = make_inputs()
    with pytest.raises(ValueError, match="shapes"):
        conv_numba.causal_conv(conv, *inputs[:index], inputs[index][..., 1:], *inputs[index + 1 :])
    with pytest.raises(TypeError, match=r"float32|bool"):
        conv_numba.causal_conv(conv, *inputs[:index], inputs[index].double(), *inputs[index + 1 :])


def test_a_convolution_that_mixes_channels_is_refused():
    with pytest.raises(ValueError, match="shapes"):
        conv_numba.causal_conv(nn.Conv1d(37, 37, 4), *make_inputs()[1:])
