"""Small memory cores, inputs that cross episodes, and comparisons of outputs and gradients."""

from dataclasses import replace
from functools import cache
from itertools import pairwise
from unittest import mock

import torch
from architectures import ARCHITECTURES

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
    with mock.patch.object(script, "assistant", script.Alone if plain else script.assistant):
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
