"""The LSTM and GRU cores against torch's own modules, run one episode at a time."""

import pytest
import torch
from core_cases import WIDTH, assert_same_with_gradients, episodes, make_core, make_inputs, new_core, used_state
from torch import nn


def episode_by_episode(rnn, x, state, starts):
    """A row's outputs, and its last h (and c)."""
    ys, is_lstm = [], isinstance(rnn, nn.LSTM)
    carried = (state["h"], state["c"]) if is_lstm else state["h"]
    for steps in episodes(starts):
        y, carried = rnn(x[steps], None if starts[steps.start] else carried)
        ys.append(y)
    return torch.cat(ys), *(part[0] for part in (carried if is_lstm else [carried]))


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize(("length", "always_starting"), [(1, False), (2, False), (35, False), (5, True)])
@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_outputs_final_state_and_gradients_match_torch(name, length, always_starting, backend):
    core = make_core(name, plain=backend == "torch", rnn_hidden_dim=5)
    assert core.backend == backend
    assert type(core.rnn) is {"lstm": nn.LSTM, "gru": nn.GRU}[name]
    state = {key: value.requires_grad_() for key, value in used_state(core).items()}
    x, starts = make_inputs(length)
    starts |= always_starting
    y, last = core(x, state, starts)
    rows = [episode_by_episode(core.rnn, x[b], {k: v[b, None] for k, v in state.items()}, starts[b]) for b in range(4)]
    assert_same_with_gradients(
        [y, *(last[key] for key in "hc" if key in last)],
        [torch.stack(parts) for parts in zip(*rows)],
        [x, *state.values(), *core.parameters()],
    )


@pytest.mark.parametrize(("resets", "sizes"), [([], [16]), ([13], [8, 4, 2, 1]), ([4, 8, 12], [4])])
def test_the_plain_path_calls_the_library_once_for_each_binary_digit(resets, sizes):
    core, calls, starts = new_core("lstm", plain=True), [], torch.zeros(1, 16, dtype=torch.bool)
    starts[0, resets] = True
    core.rnn.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].shape[1]))
    core(torch.randn(1, 16, WIDTH), core.initial_state(1), starts)
    assert calls == sizes


@pytest.mark.parametrize(("name", "gain"), [("lstm", 1), ("gru", 2)])
def test_the_state_starts_mostly_kept_and_feeds_back_into_itself(name, gain):
    rnn = new_core(name).rnn
    assert rnn.bias_hh_l0.tolist() == [0] * WIDTH + [2] * WIDTH + [0] * (2 if name == "lstm" else 1) * WIDTH
    assert torch.linalg.svdvals(rnn.weight_hh_l0[2 * WIDTH : 3 * WIDTH]).tolist() == pytest.approx([gain] * WIDTH)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_legacy_weights_start_orthogonal_and_biases_at_zero_but_for_the_forget_gate(name):
    for key, parameter in new_core(name, legacy_init=True).named_parameters():
        if "weight" in key:
            torch.testing.assert_close(parameter.T @ parameter, torch.eye(WIDTH))
        elif (name, key) == ("lstm", "rnn.bias_hh_l0"):
            assert parameter.tolist() == [0] * WIDTH + [2] * WIDTH + [0] * 2 * WIDTH
        else:
            assert not parameter.any()


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_the_pieces_compute_what_the_plain_loop_does(name):
    core = new_core(name, plain=True)
    x, starts = torch.randn(4, 21, core.rnn.input_size), torch.rand(4, 21) < 0.2
    state = {key: torch.randn_like(value) for key, value in core.initial_state(4).items()}
    torch.testing.assert_close(core.run_pieces(x, state, starts), core.run_steps(x, state, starts))
