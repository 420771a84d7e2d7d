"""--num-layers. test_cores.py checks that stacks, too, train as they act."""

import pytest
import torch
from core_cases import WIDTH, assert_same, make_core, new_core

from rightnet import ppo_trxl


@pytest.mark.parametrize(("name", "kind"), [("lstm", torch.nn.LSTM), ("gru", torch.nn.GRU)])
def test_a_recurrent_stack_is_torchs(name, kind):
    core, x = make_core(name, num_layers=3, rnn_hidden_dim=5), torch.randn(2, 9, WIDTH)
    oracle, layers = kind(WIDTH, 5, num_layers=3, batch_first=True), enumerate([core, *core.above])
    oracle.load_state_dict({f"{key}_l{n}": w for n, layer in layers for key, w in layer.rnn.state_dict().items()})
    assert_same([core(x, core.initial_state(2), torch.zeros(2, 9, dtype=torch.bool))[0]], [oracle(x)[0]])


@pytest.mark.parametrize("name", ["mamba", "mamba2", "lstm"])
def test_a_stack_is_its_layers_in_a_row_and_the_first_keeps_its_names(name):
    core, x, starts = make_core(name, num_layers=2), torch.randn(2, 9, WIDTH), torch.rand(2, 9) < 0.2
    first, second = new_core(name), new_core(name)
    first.load_state_dict({key: w for key, w in core.state_dict().items() if not key.startswith("above.")})
    second.load_state_dict(core.above[0].state_dict())
    below, _ = first(x, first.initial_state(2), starts)
    assert_same([core(x, core.initial_state(2), starts)[0]], [second(below, second.initial_state(2), starts)[0]])


def test_the_transformers_take_the_same_flag():
    assert ppo_trxl.parse_args(["--num-layers", "3"]).trxl_num_layers == 3
