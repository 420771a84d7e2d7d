"""What every memory core must do, seen through its interface alone."""

import pytest
import torch
from architectures import WITH_MEMORY
from core_cases import (
    WIDTH,
    assert_same,
    assert_same_with_gradients,
    flatten,
    gradients,
    make_core,
    make_inputs,
    new_core,
    run_in_parts,
    used_state,
    without_cache,
)

VARIANTS = [
    *((name, {}) for name in WITH_MEMORY),
    ("lstm", {"hidden_dim": 5, "rnn_hidden_dim": 3}),
    ("gru", {"hidden_dim": 3, "rnn_hidden_dim": 7}),
    ("lstm", {"num_layers": 3, "rnn_hidden_dim": 4}),
    ("mamba2", {"num_layers": 2}),
    ("mamba", {"plain": True}),
    ("mamba", {"hidden_dim": 17, "expand": 1, "d_conv": 1, "d_state": 1}),
    ("mamba2", {"hidden_dim": 7, "expand": 1, "d_conv": 1, "d_state": 1}),
    ("mamba2", {"hidden_dim": 25, "expand": 3, "d_conv": 11, "d_state": 3, "head_dim": 64}),  # one head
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


@torch.no_grad()
def trace_of_a_cue(name, **settings):
    """How far two outputs lie apart, for their size, 48 steps after their inputs differed. Averaged over 16 cues."""
    core, generator = new_core(name, hidden_dim=64, **settings), torch.Generator().manual_seed(0)
    x = 0.02 * torch.randn(16, 1, 64, generator=generator).repeat(2, 49, 1)  # a faint corridor
    x[:, 0], x[:, -1] = torch.randn(32, 64, generator=generator).sign(), torch.randn(64, generator=generator).sign()
    y = core(x, core.initial_state(32), torch.zeros(32, 49, dtype=torch.bool))[0][:, -1]
    return ((y[:16] - y[16:]).norm() / y.norm()).item()


@pytest.mark.parametrize("name", WITH_MEMORY)
def test_every_core_starts_with_a_trace_of_the_past(name):
    least = 2e-4 if name == "mamba" else 1e-3  # a louder Mamba failed ProofOfMemory more often
    assert trace_of_a_cue(name) > least


@pytest.mark.parametrize("name", WITH_MEMORY)
@torch.no_grad()
def test_no_core_starts_so_chaotic_that_rounding_grows(name):
    core, x = new_core(name, hidden_dim=128), 0.02 * torch.randn(2, 200, 128)
    starts, state = torch.zeros(2, 200, dtype=torch.bool), core.initial_state(2)
    assert_same([run_in_parts(core, x, state, starts, range(201))[0]], [core(x, state, starts)[0]])
