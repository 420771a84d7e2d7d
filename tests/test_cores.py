"""What every memory core must do, seen through its interface alone, and the helpers of each core's own tests."""

from dataclasses import replace
from functools import cache
from itertools import pairwise
from unittest import mock

import pytest
import torch
from architectures import ARCHITECTURES, WITH_MEMORY

WIDTH = 6


@cache
def default_args(name):
    script, flags = ARCHITECTURES[name]
    return script.parse_args(flags)


def make_args(name, **settings):
    return replace(default_args(name), **{"hidden_dim": WIDTH, "device": "cpu"} | settings)


def new_core(name, plain=False, **settings):
    """A core as training would begin with it; `plain` hides the fast paths."""
    script, args = ARCHITECTURES[name][0], make_args(name, **settings)
    torch.manual_seed(0)
    with mock.patch.object(script, "import_companion", (lambda _: None) if plain else script.import_companion):
        return script.Core(args)


@torch.no_grad()
def randomise(module):
    """Move every parameter, so that none hides a fault by being 0 or 1."""
    for parameter in module.parameters():
        parameter += torch.randn_like(parameter) * 0.5 / (parameter.shape[-1] ** 0.5 if parameter.ndim > 1 else 1)
    return module


def make_core(name, **settings):
    return randomise(new_core(name, **settings))


def make_inputs(length, width=WIDTH):
    """Four rows: one inside a long episode, one that begins with it, one with short episodes, one with a late start."""
    starts = torch.zeros(4, length, dtype=torch.bool)
    starts[1, 0] = starts[3, -1] = True
    starts[2] = torch.rand(length) < 0.3
    starts[3, 31:33] = True  # on both sides of a chunk's edge
    return torch.randn(4, length, width, requires_grad=True), starts


def without_cache(state):
    return {name: value for name, value in state.items() if not name.startswith("cache")}


@torch.no_grad()
def used_state(core, width=WIDTH):
    """A state as a rollout finds it: in the middle of episodes of different ages."""
    x, starts = make_inputs(7, width)
    return without_cache(core(x, core.initial_state(4), starts)[1])


def run_in_parts(core, x, state, starts, edges, carry=dict):
    ys = []
    for first, last in pairwise(edges):
        y, state = core(x[:, first:last], carry(state), starts[:, first:last])
        ys.append(y)
    return torch.cat(ys, 1), state


def episodes(starts):
    """The steps of each episode, or part of one, in a row."""
    edges = sorted({0, *starts.nonzero().flatten().tolist(), len(starts)})
    return [slice(*edge) for edge in pairwise(edges)]


def gradients(outputs, inputs):
    """The gradients of a fixed random mixture of the outputs. A plain sum is constant behind a norm."""
    generator = torch.Generator().manual_seed(0)
    loss = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in outputs if y.requires_grad)
    return torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True)


def assert_same(actual, expected):
    """Two lists of tensors agree to 1e-4 of each tensor's scale, or of 0.5: a small gradient can be a long sum."""
    for ours, theirs in zip(actual, expected, strict=True):
        scale = theirs.abs().max().item() if theirs.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * max(scale, 0.5))


def assert_same_with_gradients(actual, expected, inputs):
    assert_same(actual, expected)
    assert_same(gradients(actual, inputs), gradients(expected, inputs))


def flatten(y, state):
    return [y, *(value for _, value in sorted(without_cache(state).items()))]


VARIANTS = [
    *((name, {}) for name in WITH_MEMORY),
    ("lstm", {"hidden_dim": 5, "rnn_hidden_dim": 3}),
    ("gru", {"hidden_dim": 3, "rnn_hidden_dim": 7}),
    ("mamba", {"plain": True}),
    ("mamba", {"hidden_dim": 17, "expand": 1, "d_conv": 1, "d_state": 1}),
    ("mamba2", {"hidden_dim": 7, "expand": 1, "d_conv": 1, "d_state": 1}),
    ("mamba2", {"hidden_dim": 25, "expand": 3, "d_conv": 11, "d_state": 3}),  # three heads
    ("trxl", {"trxl_memory_length": 1, "trxl_num_layers": 3}),
    ("gtrxl", {"hidden_dim": 9, "trxl_num_heads": 3, "trxl_memory_length": 5, "trxl_num_layers": 2}),
    ("trxl", {"trxl_positional_encoding": "absolute", "trxl_memory_length": 3, "trxl_num_layers": 2}),
    ("gtrxl", {"trxl_positional_encoding": "learned", "trxl_memory_length": 10, "trxl_num_layers": 2}),
    ("trxl", {"trxl_positional_encoding": "none", "trxl_memory_length": 6, "trxl_num_heads": 1}),
]


@pytest.fixture(params=VARIANTS, ids=lambda variant: "-".join(map(str, [variant[0], *variant[1].values()])))
def case(request):
    """A randomised core, the width of its input, and a state that is not blank."""
    name, settings = request.param
    core, width = make_core(name, **settings), settings.get("hidden_dim", WIDTH)
    return core, width, used_state(core, width)


@pytest.mark.parametrize("carry", [dict, without_cache], ids=["within a rollout", "between rollouts"])
@pytest.mark.parametrize("edges", [(0, 8, 16), (0, 1, 3, 36, 37, 71)], ids=["8+8", "uneven"])
def test_a_carried_state_joins_parts_into_the_whole(case, edges, carry):
    core, width, state = case
    x, starts = make_inputs(edges[-1], width)
    carried = [value.requires_grad_() for value in state.values() if value.is_floating_point()]
    whole, parts = core(x, state, starts), run_in_parts(core, x, state, starts, edges, carry)
    assert_same_with_gradients(flatten(*parts), flatten(*whole), [x, *carried, *core.parameters()])


def test_acting_equals_training(case):
    core, width, state = case
    x, starts = make_inputs(70, width)  # longer than every window, and than two chunks
    with torch.no_grad():
        stepped = run_in_parts(core, x, state, starts, range(71))
    assert_same(flatten(*stepped), flatten(*core(x, state, starts)))


@pytest.mark.parametrize("start", [0, 1, 5, 32, 35])
def test_an_episode_owes_nothing_to_the_one_before(case, start):
    core, width, state = case
    x, starts = torch.randn(4, start + 6, width, requires_grad=True), torch.arange(start + 6).expand(4, -1) == start
    carried = [value.requires_grad_() for value in state.values() if value.is_floating_point()]
    y, _ = core(x, state, starts)
    alone, _ = core(x[:, start:], core.initial_state(4), torch.zeros(4, 6, dtype=torch.bool))
    assert_same([y[:, start:]], [alone])
    to_x, *to_state = gradients([y[:, start:]], [x, *carried])
    assert to_x[:, start:].all()
    assert not any(gradient.any() for gradient in [to_x[:, :start], *to_state])


def test_an_output_depends_on_no_later_step_and_no_other_row(case):
    core, width, state = case
    x, starts = make_inputs(40, width)
    (gradient,) = gradients([core(x, state, starts)[0][1, :19]], [x])
    expected = torch.zeros(4, 40, dtype=torch.bool)
    expected[1, :19] = True
    assert torch.equal(gradient.any(-1), expected)


@pytest.mark.parametrize("length", [1, 9])
def test_a_call_leaves_its_arguments_as_they_were(case, length):
    """A rollout keeps its first state for training, and valuing a final observation must not advance the state."""
    core, width, state = case
    x, starts = make_inputs(length, width)
    with torch.no_grad():
        for _ in range(2):  # the second call has whatever the first has cached
            arguments = [x, starts, *state.values()]
            copies = [tensor.clone() for tensor in arguments]
            _, state = core(x, state, starts)
            assert all(map(torch.equal, arguments, copies))


def test_every_parameter_learns(case):
    core, width, state = case
    x, starts = make_inputs(9, width)
    names, parameters = zip(*core.named_parameters())
    found = gradients([core(x, state, starts)[0]], parameters)
    assert [name for name, gradient in zip(names, found) if not gradient.abs().max() > 1e-5] == []


@pytest.mark.parametrize("name", WITH_MEMORY)
def test_the_past_gets_a_gradient_from_the_first_update_on(name):
    core, (x, starts) = new_core(name), make_inputs(6)
    (gradient,) = gradients([core(x, core.initial_state(4), starts)[0][1, 5]], [x])
    assert gradient[1, 0].abs().max() > 1e-6
