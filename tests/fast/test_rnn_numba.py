"""The Numba LSTM and GRU against PyTorch's, run in float64 on one episode at a time."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn

from rightnet.fast.kernels import rnn_numba

pytestmark = pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make_inputs(kind, batch=2, T=9, D=5, H=37, start_rate=0.2):
    state = {name: torch.randn(batch, H) for name in ("hc" if kind is nn.LSTMCell else "h")}
    return kind(D, H), torch.randn(batch, T, D), state, torch.rand(batch, T) < start_rate


def episode_by_episode(cell, x, state, starts):
    rnn = (nn.LSTM if "c" in state else nn.GRU)(cell.input_size, cell.hidden_size)
    for name, weight in cell.named_parameters():
        setattr(rnn, f"{name}_l0", weight)
    rows, finals = [], []
    for b in range(len(x)):
        carried, pieces = [value[b, None] for value in state.values()], []
        for first, end in pairwise(sorted({0, *starts[b].nonzero()[:, 0].tolist(), x.shape[1]})):
            if starts[b, first]:
                carried = [torch.zeros_like(value) for value in carried]
            y, last = rnn(x[b, first:end], carried if "c" in state else carried[0])
            carried = last if "c" in state else [last]
            pieces.append(y)
        rows.append(torch.cat(pieces))
        finals.append(carried)
    return torch.stack(rows), dict(zip(state, map(torch.cat, zip(*finals))))


def results(function, dtype, rnn, x, state, starts, scored="yhc"):
    """Every output, and every gradient of a random weighting of the `scored` ones, by name."""
    rnn, x = copy.deepcopy(rnn).to(dtype), x.detach().to(dtype).requires_grad_()
    state = {name: value.detach().to(dtype).requires_grad_() for name, value in state.items()}
    y, last = function(rnn, x, state, starts)
    outputs, leaves = {"y": y, **last}, {"x": x, **state, **dict(rnn.named_parameters())}
    generator = torch.Generator().manual_seed(1)
    loss = sum((out * torch.randn(out.shape, generator=generator)).sum() for n, out in outputs.items() if n in scored)
    grads = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return outputs | {f"d{name}": grad for name, grad in zip(leaves, grads)}


def assert_matches_pytorch(*inputs, scored="yhc", tolerance=3e-6):
    actual = results(rnn_numba.run, torch.float32, *inputs, scored)
    for name, expected in results(episode_by_episode, torch.float64, *inputs, scored).items():
        assert actual[name].shape == expected.shape, name
        assert (actual[name] - expected).abs().max() <= tolerance * expected.abs().max(), name


@pytest.mark.parametrize("start_rate", [0, 0.2, 1])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (16, 1, 8, 64), (3, 7, 5, 3), (2, 128, 16, 64), (5, 9, 3, 70)], ids=str
)
def test_outputs_and_gradients_match_pytorch(kind, shape, start_rate):
    assert_matches_pytorch(*make_inputs(kind, *shape, start_rate))


def test_a_wide_layer(kind):
    assert_matches_pytorch(*make_inputs(kind, batch=8, T=32, D=128, H=256, start_rate=0.05))


@pytest.mark.parametrize("scored", ["y", "hc"])
def test_either_output_alone_gives_gradients(kind, scored):
    assert_matches_pytorch(*make_inputs(kind), scored=scored)


@pytest.mark.parametrize("scale", [10, 100, 1e30])
def test_saturated_gates(kind, scale):
    rnn, *inputs = make_inputs(kind)
    rnn.bias_ih.data[::2] = scale * torch.randn_like(rnn.bias_ih[::2])
    assert_matches_pytorch(rnn, *inputs)


def test_tanh_is_accurate_at_every_magnitude(kind):
    """With the other gates held open or shut, the first step writes tanh(x) to the state."""
    rnn, _, state, starts = make_inputs(kind, batch=4000, T=1, D=1, H=1, start_rate=1)
    for parameter in rnn.parameters():
        nn.init.zeros_(parameter)
    rnn.weight_ih.data[2], rnn.bias_ih.data[:2] = 1, torch.tensor([200, -200])
    x = torch.cat([torch.logspace(-30, 30, 1000), torch.linspace(0.01, 3, 1000)])
    x = torch.cat([x, -x])
    *_, written = rnn_numba.run(rnn, x.view(-1, 1, 1), state, starts)[1].values()
    assert (written[:, 0] / x.double().tanh() - 1).abs().max() < 5e-7


def test_nan_reaches_the_rest_of_its_episode(kind):
    rnn, x, state, starts = make_inputs(kind, start_rate=0)
    x[0, 2, 0], starts[0, 6], state["h"][1, -1] = torch.nan, True, torch.nan
    actual = results(rnn_numba.run, torch.float32, rnn, x, state, starts)
    assert actual["y"][0].isnan().all(1).tolist() == [2 <= t < 6 for t in range(9)]
    for name, expected in results(episode_by_episode, torch.float64, rnn, x, state, starts).items():
        assert torch.equal(actual[name].isnan(), expected.isnan()), name


def test_any_layout_works_with_one_compiled_signature(kind):
    rnn, _, state, starts = make_inputs(kind)
    state = {name: value[:1].expand_as(value) for name, value in state.items()}
    assert_matches_pytorch(rnn, torch.randn(2, 9, 10)[..., ::2], state, starts.T.contiguous().T)
    assert len(rnn_numba.rnn_forward.signatures) == len(rnn_numba.rnn_backward.signatures) == 1


def test_calls_repeat_exactly_and_modify_nothing(kind):
    rnn, x, state, starts = make_inputs(kind)
    leaves = [tensor.requires_grad_() for tensor in (x, *state.values(), *rnn.parameters())]
    upstream = [torch.randn(2, 9, 37), *map(torch.randn_like, state.values())]
    given = [*leaves, *upstream, starts]
    copies = [tensor.clone() for tensor in given]
    first, second = ([y, *last.values()] for y, last in (rnn_numba.run(rnn, x, state, starts) for _ in range(2)))
    grads = [torch.autograd.grad(outputs, leaves, upstream, retain_graph=True) for outputs in (first, first, second)]
    assert all(map(torch.equal, [*first, *grads[0], *grads[0]], [*second, *grads[1], *grads[2]]))
    assert all(map(torch.equal, given, copies))


def test_wrong_shapes_and_types_are_refused(kind):
    rnn, x, state, starts = make_inputs(kind)
    narrow = {name: value[:, 1:] for name, value in state.items()}
    for inputs in (x[1:], state, starts), (x, narrow, starts), (x, state, starts[:, 1:]):
        with pytest.raises(ValueError, match="shapes"):
            rnn_numba.run(rnn, *inputs)
    for inputs in (x.double(), state, starts), (x, state, starts.float()):
        with pytest.raises(TypeError, match=r"float32|bool"):
            rnn_numba.run(rnn, *inputs)
