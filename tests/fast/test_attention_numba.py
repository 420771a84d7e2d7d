"""The attention kernel, against attention by its definition in float64."""

import math

import pytest
import torch

from rightnet.fast.kernels import attention_numba


def by_definition(q, k, v, bias):
    size = bias.shape[3]
    keys, values = k.unfold(2, size, 1), v.unfold(2, size, 1)  # [B, H, T, d, W + 1]
    scores = torch.einsum("bhtd,bhtdw->bhtw", q, keys) / math.sqrt(q.shape[3]) + bias
    return torch.einsum("bhtw,bhtdw->bhtd", scores.softmax(-1), values)


@pytest.mark.parametrize(("length", "window", "size"), [(50, 70, 32), (2, 1, 1), (33, 15, 17), (16, 16, 5)])
@pytest.mark.parametrize("resets", [0, 0.03, 0.5])
def test_outputs_and_gradients(length, window, size, resets):
    shapes = (length, size), (window + length, size), (window + length, size), (length, window + 1)
    leaves = [torch.randn(3, 2, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    steps, weights = torch.arange(length), torch.randn(3, 2, length, size)
    ages = steps - torch.where(torch.rand(3, length) < resets, steps, -window).cummax(1).values
    too_old = torch.arange(window, -1, -1) > ages[:, None, :, None]

    def results(function, dtype):
        q, k, v, bias = (x.to(dtype) for x in leaves)
        y = function(q, k, v, bias.masked_fill(too_old, -math.inf)).double()
        return y, *torch.autograd.grad(y, leaves, weights)

    ours, theirs = results(attention_numba.banded_attention, torch.float32), results(by_definition, torch.float64)
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)


def test_keys_of_the_wrong_length_are_refused():
    q = torch.zeros(1, 1, 4, 8)
    with pytest.raises(ValueError, match="do not suit"):
        attention_numba.banded_attention(q, q, q, torch.zeros(1, 1, 4, 3))
