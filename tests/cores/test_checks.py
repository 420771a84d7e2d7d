"""A wrong kernel never trains."""

import pytest
import torch
from core_cases import assert_same_with_gradients, flatten, make_core, make_inputs, used_state

from rightnet.fast import ledger
from rightnet.fast.kernels import attention_numba, scan_numba


def spoiled(kernel, place, change):
    def wrong(*inputs):
        return kernel(*inputs[:place], change(inputs[place]), *inputs[place + 1 :])

    return wrong


def steeper(x):
    """The same values, but a gradient that is 1% too large."""
    return x + 0.01 * (x - x.detach())


def crash(x):
    raise RuntimeError("no kernel image")


SCAN = "mamba", scan_numba, "selective_scan"
FAULTS = [
    ("trxl", attention_numba, "banded_attention", 2, steeper, "a gradient differs"),
    *((*SCAN, place, steeper, "a gradient differs") for place in range(6)),
    (*SCAN, 5, lambda h: 0 * h, "an output differs"),
    (*SCAN, 6, torch.zeros_like, "an output differs"),
    (*SCAN, 0, lambda x: x * torch.nan, "an output differs"),
    (*SCAN, 0, crash, "RuntimeError: no kernel image"),
]


@pytest.mark.parametrize(("name", "module", "function", "place", "change", "cause"), FAULTS)
def test_a_wrong_kernel_is_retired_with_one_line(name, module, function, place, change, cause, monkeypatch, capsys):
    monkeypatch.setattr(module, function, spoiled(getattr(module, function), place, change))
    core, plain = make_core(name), make_core(name, plain=True)
    state = {key: value.requires_grad_(value.is_floating_point()) for key, value in used_state(plain).items()}
    x, starts = make_inputs(35)
    assert_same_with_gradients(flatten(*core(x, state, starts)), flatten(*plain(x, state, starts)), [x])
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 1
    assert lines[0].startswith("note: running without the kernel for") and cause in lines[0]


@pytest.mark.parametrize("name", ["mamba", "mamba2", "gtrxl"])
def test_a_right_one_stays_and_its_checks_draw_nothing_from_the_runs_generator(name, capsys):
    core, (x, starts) = make_core(name), make_inputs(35)
    state = torch.get_rng_state()
    core(x, core.initial_state(4), starts)
    assert torch.equal(torch.get_rng_state(), state)
    assert ledger.backend() == "numba" and capsys.readouterr().err == ""
