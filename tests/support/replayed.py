"""A stand-in for CUDA's capture, on the CPU. It records a function's aten operations once, and replays them on the
same memory without running the function again. So a stale input, or a number baked in, does the harm that it would do
on a GPU. Each replay draws new random numbers. It knows nothing of streams, memory pools, cuDNN or Triton.
"""

from functools import partial

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rightnet.fast import equals, layers, tracing
from rightnet.fast.gpu import graphs, rnn_cuda
from rightnet.stored.architectures import ARCHITECTURES, NEWER_CORES
from rightnet.stored.catalogue import load_script

EVERY_CORE = {
    name: (load_script(script), list(flags))
    for name, (script, flags) in (ARCHITECTURES | NEWER_CORES | {"example": ("ppo_core", ())}).items()
}
NEEDS_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class AsOnADevice(TorchFunctionMode):
    """The ways to the host that are no aten operation on the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (Tensor.cpu, Tensor.numpy, Tensor.tolist, torch.tensor):
            raise RuntimeError(f"{function.__name__} copies between the host and the device")
        return False if function == Tensor.is_cpu.__get__ else function(*args, **kwargs or {})


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if NEEDS_THE_HOST & set(operator.tags):
            raise RuntimeError(f"{operator} waits for the device")
        inputs = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))  # the shapes as they are now
        outputs = operator(*args, **kwargs or {})
        if operator.namespace == "aten" and not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            targets = [] if operator._schema.is_mutable else tree_leaves(tree_map_only(Tensor, Tensor.detach, outputs))
            self.calls.append((operator, inputs, targets))
        return outputs

    @torch.no_grad()
    def replay(self):
        for operator, (args, kwargs), targets in self.calls:
            for target, result in zip(targets, tree_leaves(operator(*args, **kwargs))):
                if isinstance(target, Tensor) and target.data_ptr() != result.data_ptr():
                    target.copy_(result)


def capture(function, device):
    """As graphs.capture."""
    function()
    with AsOnADevice(), Recording() as recording:
        outputs = function()
    return recording.replay, outputs


def lstm_cell(from_input, from_hidden, c):
    i, f, g, o = (from_input + from_hidden).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c, from_input


def gru_cell(from_input, from_hidden, h):
    (input_r, input_z, input_n), (hidden_r, hidden_z, hidden_n) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    n = (input_n + (input_r + hidden_r).sigmoid() * hidden_n).tanh()
    return torch.lerp(n, h, (input_z + hidden_z).sigmoid()), from_input


def recurrence_as_on_a_gpu(request):
    return request.kernel(rnn_cuda.run, "the recurrence", partial(equals.is_sequence, "cpu"))


@pytest.fixture
def stand_in(monkeypatch):
    """Runs capture through the stand-in, and leave out the CPU's own kernels, as they would on a GPU."""
    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(tracing, "LIBRARIES", tracing.LIBRARIES | {__name__})  # for the cells below
    monkeypatch.setattr(equals, "can_trace", lambda request: False)
    monkeypatch.setattr(layers, "faster_kind", lambda layer: (None, None))
    for role in ("selective_scan", "chunked_scan", "banded_attention", "run_sequence"):
        monkeypatch.setitem(equals.OFFERS, role, lambda request: request.plain)
    monkeypatch.setitem(equals.OFFERS, "run_steps", recurrence_as_on_a_gpu)
    with torch.library._scoped_library("aten", "IMPL") as aten:  # torch has these cells only for CUDA
        for key in ("AutogradCPU", "AutogradMeta"):
            aten.impl("_thnn_fused_lstm_cell", lstm_cell, key)
            aten.impl("_thnn_fused_gru_cell", gru_cell, key)
        yield
