"""Runs a scan on some device, for comparison with its definition."""

import torch

RESULTS = ["y", "the last state", *(f"the gradient of {name}" for name in ("x", "delta", "A", "B", "C", "the state"))]
TOLERANCE = 3e-5  # of a result's largest entry: well above float32's rounding, and below TF32's


def noise(shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def with_gradients(outputs, leaves):
    """The outputs, and the gradients of a random weighting of them, on the CPU."""
    weights = [x.to(outputs[0]) for x in noise([output.shape for output in outputs], seed=1)]
    return [tensor.detach().cpu() for tensor in (*outputs, *torch.autograd.grad(outputs, leaves, weights))]


def results(scan, inputs, device, dtype):
    """As RESULTS names them."""
    *floats, starts = inputs
    leaves = [tensor.detach().to(device, dtype).requires_grad_() for tensor in floats]
    return with_gradients(scan(*leaves, starts.to(device)), leaves)


def compare(name, ours, theirs):
    assert ours.shape == theirs.shape, name
    assert (ours - theirs).abs().max() <= TOLERANCE * theirs.abs().max(), name
