"""The LSTM and GRU cores against torch's own modules, run one episode at a time."""

import pytest
import torch
from core_cases import WIDTH, assert_same_with_gradients, episodes, make_core, make_inputs, new_core, used_state
from torch import nn
from traces import impatient  # noqa: F401

from rightnet.fast import ledger


def episode_by_episode(cell, x, state, starts):
    """A row's outputs, and its last h (and c), by torch's module for whole sequences with the cell's weights."""
    ys, is_lstm = [], isinstance(cell, nn.LSTMCell)
    rnn = (nn.LSTM if is_lstm else nn.GRU)(cell.input_size, cell.hidden_size)
    for name, weight in cell.named_parameters():
        setattr(rnn, f"{name}_l0", weight)
    carried = (state["h"], state["c"]) if is_lstm else state["h"]
    for steps in episodes(starts):
        y, carried = rnn(x[steps], None if starts[steps.start] else carried)
        ys.append(y)
    return torch.cat(ys), *(part[0] for part in (carried if is_lstm else [carried]))


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize(("length", "always_starting"), [(1, False), (2, False), (35, False), (5, True)])
@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("backend", ["torch", "torch+fused"])
def test_outputs_final_state_and_gradients_match_torch(name, length, always_starting, backend):
    core = make_core(name, plain=backend == "torch", rnn_hidden_dim=5)
    assert type(core.rnn) is {"lstm": nn.LSTMCell, "gru": nn.GRUCell}[name]
    state = {key: value.requires_grad_() for key, value in used_state(core).items()}
    x, starts = make_inputs(length)
    starts |= always_starting
    y, last = [core(x, state, starts) for _ in range(4)][-1]  # by when it is traced
    assert ledger.backend() == backend
    rows = [episode_by_episode(core.rnn, x[b], {k: v[b, None] for k, v in state.items()}, starts[b]) for b in range(4)]
    assert_same_with_gradients(
        [y, *(last[key] for key in "hc" if key in last)],
        [torch.stack(parts) for parts in zip(*rows)],
        [x, *state.values(), *core.parameters()],
    )


@pytest.mark.parametrize(("name", "gain"), [("lstm", 1), ("gru", 2)])
def test_the_units_start_with_short_and_long_memories_and_feed_back_into_themselves(name, gain):
    rnn = new_core(name).rnn
    first, keep, *others = rnn.bias_hh.split(WIDTH)
    lives = 1 / (1 - keep.sigmoid())
    assert lives[[0, -1]].tolist() == pytest.approx([1.37, 55.6], rel=0.01) and (lives.diff() > 0).all()
    assert not torch.cat([first, *others]).any()
    assert torch.linalg.svdvals(rnn.weight_hh[2 * WIDTH : 3 * WIDTH]).tolist() == pytest.approx([gain] * WIDTH)
