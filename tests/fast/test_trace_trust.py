"""A stand-in gives what its function would, whatever that function's Python does."""

import copy
import functools
import logging
import math
import pickle
import random
import time
import types

import numpy as np
import pytest
import torch
from core_cases import assert_same, assert_same_with_gradients, flatten, make_core, make_inputs, randomise, used_state
from torch import nn
from traces import impatient, notes  # noqa: F401

from rightnet import ppo_core, ppo_lstm
from rightnet.fast.traces import arithmetic
from rightnet.fast.traces.differentiable import TracedForward
from rightnet.fast.traces.whole import TracedActing

pytestmark = pytest.mark.usefixtures("impatient")
SETTINGS = {"scale": 2.0}
OFFSET = 1.0
SHIFTS = np.zeros(3, np.float32)


class Layer(nn.Module):
    factor = 1.0

    def __init__(self, rule):
        super().__init__()
        self.linear, self.drop, self.rule = nn.Linear(3, 3), nn.Dropout(0.0), rule
        self.count, self.seen, self.kept, self.sizes = 0, [], torch.zeros(2, 3), [1.0]
        self.options, self.generator = types.SimpleNamespace(gain=1.0), np.random.default_rng(0)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.rule(self, self.drop(self.linear(x)))


def call(layer, x):
    return layer(x)


@torch.no_grad()
def played(rule, traced, change=None):
    """Twelve calls, with a change before the eighth. Returns all that they gave and left, and the stand-in."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    SHIFTS.fill(0)
    layer, function, outputs = Layer(rule), TracedActing(call, "it") if traced else call, []
    for step in range(12):
        if change and step == 7:
            change(layer)
        outputs.append(function(layer, torch.randn(2, 3) + step - 6))
    return [outputs, layer.count, layer.seen, layer.kept, layer.total], function


def counts(self, x):
    self.count += 1
    return x * (self.count > 8)


def keeps(self, x):
    self.kept = 0.5 * self.kept + x
    return self.kept


def rebinds_a_buffer(self, x):
    self.total = self.total + x.sum(0)
    return x - self.total


def adds(self, x):
    self.total += x[0]
    return x - self.total


def imports(self, x):
    import random as hidden

    return x * hidden.gauss(0, 1)


@functools.cache
def cached():
    return torch.arange(3.0)


DECLINED = {
    "changes count": counts,
    "changes seen": lambda self, x: self.seen.append(x) or x,
    "uses print": lambda self, x: print(end="") or x,
    "uses random": lambda self, x: x * (random.random() < 0.7),
    "uses random,": lambda self, x: x * np.random.rand(),
    "imports uses random": imports,
    "uses generator": lambda self, x: x * self.generator.uniform(),
    "uses time": lambda self, x: x * (time.time() > 0),
    "uses logging": lambda self, x: logging.debug("") or x,
    "uses numpy": lambda self, x: x * float(x.numpy().max()),
    "uses tolist": lambda self, x: x * x.tolist()[0][0],
    "hands a tensor to NumPy": lambda self, x: x * float(np.asarray(x).max()),
    "a cache": lambda self, x: x + cached(),
    "depends on a tensor's values": lambda self, x: x * x.max().item(),
    "x[mask]": lambda self, x: x[x > 0].sum(),
}


@pytest.mark.parametrize("cause", DECLINED)
def test_python_that_does_more_than_compute_runs_every_time_and_is_named(cause, capsys):
    (ours, stand_in), (theirs, _) = (played(DECLINED[cause], traced) for traced in (True, False))
    torch.testing.assert_close(ours, theirs)
    (line,) = notes(capsys)
    assert cause in line and not stand_in.trust.holds


TRACED = {
    "an attribute that holds a tensor": keeps,
    "a buffer that is bound again": rebinds_a_buffer,
    "a buffer that is changed in place": adds,
    "a branch that is seldom taken": lambda self, x: -x if x.abs().max() > 1e9 or self.total.sum() > 0 else x,
    "a line that does not run": lambda self, x: (
        x
        if self.count == 0  #
        else print(x)
    ),
    "numbers from libraries": lambda self, x: x * math.pi / np.sqrt(3) + torch.tensor([1.0, 2, 3]),
    "one_hot": lambda self, x: nn.functional.one_hot(x.argmax(1), 3) * x,
    "a distribution": lambda self, x: torch.distributions.Categorical(logits=x).entropy(),
}


@pytest.mark.parametrize("name", TRACED)
def test_what_only_computes_is_traced(name, capsys):
    (ours, stand_in), (theirs, _) = (
        played(TRACED[name], traced, lambda x: x.total.add_(1)) for traced in (True, False)
    )
    torch.testing.assert_close(ours, theirs)
    assert notes(capsys) == [] and any(case.trace for case in stand_in.cases.values())


def reads_much(self, x):
    factors = self.factor * SETTINGS["scale"] * self.options.gain * sum(self.sizes) * getattr(self, "extra", 1)
    return x * factors + OFFSET + torch.tensor(SHIFTS) + self.total + self.count


CHANGES = {
    "an attribute": lambda layer, _: setattr(layer, "count", 3),
    "a new attribute": lambda layer, _: setattr(layer, "extra", 3),
    "a class's": lambda _, patch: patch.setattr(Layer, "factor", 3.0),
    "a namespace's": lambda layer, _: setattr(layer.options, "gain", 3),
    "a list": lambda layer, _: layer.sizes.append(2),
    "an entry": lambda _, patch: patch.setitem(SETTINGS, "scale", 5),
    "an array's": lambda *_: SHIFTS.fill(2),
    "a global": lambda _, patch: patch.setitem(globals(), "OFFSET", 4),
    "a function": lambda layer, _: setattr(layer, "rule", lambda self, x: x),
    "a method": lambda _, patch: patch.setattr(Layer, "forward", lambda self, x: x),
    "a layer": lambda layer, _: setattr(layer, "drop", nn.Tanh()),
    "a layer's setting": lambda layer, _: setattr(layer.drop, "p", 0.5),
    "a buffer": lambda layer, _: setattr(layer, "total", torch.ones(3)),
    "a weight": lambda layer, _: layer.linear.weight.data.mul_(2),
    "a weight's memory": lambda layer, _: setattr(layer.linear.weight, "data", torch.eye(3)),
    "a hook": lambda layer, _: layer.linear.register_forward_hook(lambda _, x, y: -y),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_the_next_call(name):
    results = []
    for traced in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            results.append(played(reads_much, traced, lambda layer: CHANGES[name](layer, patch))[0])
    torch.testing.assert_close(*results)
    assert not torch.allclose(results[0][0][7], played(reads_much, False)[0][0][7])


def test_a_wrong_trace_is_dropped(monkeypatch, capsys):
    monkeypatch.setitem(arithmetic.OPERATIONS, "tanh", lambda x: x)
    (ours, _), (theirs, _) = (played(lambda _, x: x.tanh(), traced) for traced in (True, False))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert "it failed its check (ArithmeticError: an output differs" in notes(capsys)[0]


def warmed(function, *inputs):
    for _ in range(4):
        function(*inputs)
    return function(*inputs)


def test_an_unused_output_gives_its_weights_no_gradient_and_a_gradient_has_a_gradient(capsys):
    def heads(layers, x):
        return layers[0](x).tanh(), layers[1](x)

    layers, x = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 1)]), torch.randn(5, 3, requires_grad=True)
    results = []
    for function in (TracedForward(heads, "it"), heads):
        y, _ = warmed(function, layers, x)
        first = torch.autograd.grad(y.sum(), [*layers.parameters()], retain_graph=True, allow_unused=True)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        results.append([first, torch.autograd.grad(slope.square().sum(), layers[0].weight)])
    assert results[0][0][2:] == (None, None) and notes(capsys) == []
    torch.testing.assert_close(*results)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * SETTINGS["scale"]


def test_what_only_a_backward_pass_reads_is_watched_too(monkeypatch, capsys):
    function, x = TracedForward(lambda x: Scaled.apply(x), "it"), torch.zeros(2, requires_grad=True)
    for scale in (2.0, 5.0):
        monkeypatch.setitem(SETTINGS, "scale", scale)
        assert [torch.autograd.grad(function(x).sum(), x)[0][0] for _ in range(6)] == [scale] * 6
    assert notes(capsys) == [] and "Squeeze" in function(x).grad_fn.name()


def test_a_state_that_slides_is_never_changed_by_a_later_step(capsys):
    def slide(window, x):
        whole = torch.cat([window, x[:, None]], 1)
        return whole[:, 1:], (whole * torch.arange(33)[:, None]).mean(1)

    results = []
    for function in (traced := TracedActing(slide, "it"), slide):
        traced.era = object()
        torch.manual_seed(0)
        window, made = torch.randn(8, 32, 64), []
        with torch.no_grad():
            for step in range(90):
                if step % 40 == 9:  # a look ahead, from which nothing goes on
                    made.append(function(window, torch.randn(8, 64)))
                made.append(function(window, torch.randn(8, 64)))
                window = made[-1][0]
        results.append(made)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert notes(capsys) == [] and len({window.untyped_storage().data_ptr() for window, _ in results[0]}) < 20


class Unusual(nn.Module):
    """A learned first state, a counter of steps, and an operation that is left to torch."""

    def __init__(self, width):
        super().__init__()
        self.cell, self.first = nn.GRUCell(width, width), nn.Parameter(torch.zeros(width))

    def initial_state(self, batch):
        return {"h": self.first.expand(batch, -1), "age": torch.zeros(batch, dtype=torch.long)}

    def step(self, x, state):
        h = self.cell(x, state["h"].roll(1, 1))
        return h / (1 + state["age"][:, None]), {"age": state["age"] + 1, "h": h}


def any_core(name, plain):
    kind = find_core(name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ppo_core, "assistant", ppo_core.Alone if plain else ppo_core.assistant)
        patch.setattr(ppo_core, "find_core", lambda _: kind)
        torch.manual_seed(0)
        return randomise(ppo_core.Core(ppo_core.Args(core=name, hidden_dim=6, num_layers=2, device="cpu")))


def find_core(name):
    return Unusual if name == "unusual" else ppo_core.find_core(ppo_core.Args(core=name))


@pytest.mark.parametrize("name", ["lstm", "gru", "example", "unusual", "mingru", "lru", "deltanet", "mamba3"])
def test_the_traced_loop_gives_the_cores_outputs_and_gradients(name, capsys):
    make = make_core if name in ("lstm", "gru") else any_core
    core, plain = make(name, plain=False), make(name, plain=True)
    state = {key: value.requires_grad_(value.is_floating_point()) for key, value in used_state(plain).items()}
    x, starts = make_inputs(35)
    warmed(core, torch.randn_like(x).requires_grad_(), state, ~starts)
    ours, theirs = flatten(*core(x, state, starts)), flatten(*plain(x, state, starts))
    assert any("Steps" in y.grad_fn.name() for y in ours if y.grad_fn) and notes(capsys) == []
    assert_same_with_gradients(ours, theirs, [x, *(part for part in state.values() if part.requires_grad)])
    for outputs, network in ((ours, core), (theirs, plain)):
        outputs[0].square().sum().backward()
        outputs[:] = [weight.grad for weight in network.parameters()]
    assert_same(ours, theirs)


def test_a_forward_that_learns_otherwise_than_step_is_the_one_that_trains(monkeypatch, capsys):
    kind = find_core("mingru")
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x, *others: forward(self, x.detach() + 0 * x, *others))
    core, (x, starts) = any_core("mingru", plain=False), make_inputs(9)
    y, _ = warmed(core, x, core.initial_state(4), starts)
    assert not torch.autograd.grad(y.sum(), x)[0].any()
    assert "a gradient differs" in notes(capsys)[0]


def test_a_copy_of_a_core_has_its_own_trace_and_a_pickled_one_the_plain_code():
    core, (x, starts) = make_core("gru"), make_inputs(5)
    state = core.initial_state(4)
    warmed(core, x, state, starts)
    twin = copy.deepcopy(core)
    twin.rnn.register_forward_hook(lambda *_: torch.zeros(4, 6))
    assert not warmed(twin, x, state, starts)[0].any()
    assert core(x, state, starts)[0].all() and core.run_steps.trust.holds
    assert pickle.loads(pickle.dumps(core)).run_steps is ppo_lstm.run_steps
