"""The Numba scan against its definition, the plain loop in ppo_mamba.py run in float64."""

import subprocess
import sys

import pytest
import torch

from rightnet import ppo_mamba
from rightnet.fast.kernels import scan_numba, simd

FLOATS = ["x", "delta", "A", "B", "C", "h"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make_inputs(batch=2, T=9, E=37, N=3, start_rate=0.2):
    return {
        "x": torch.randn(batch, T, E),
        "delta": torch.nn.functional.softplus(torch.randn(batch, T, E) - 2),
        "A": -torch.randn(N, E).exp(),
        "B": torch.randn(batch, T, N),
        "C": torch.randn(batch, T, N),
        "h": torch.randn(batch, N, E),
        "starts": torch.rand(batch, T) < start_rate,
    }


def weighted_sum(*outputs):
    generator = torch.Generator().manual_seed(1)
    return sum((output * torch.randn(output.shape, generator=generator)).sum() for output in outputs)


def run(scan, inputs, dtype=torch.float32, loss=weighted_sum):
    """Both outputs and all six gradients, by name."""
    leaves = [inputs[name].detach().to(dtype).requires_grad_() for name in FLOATS]
    y, h = scan(*leaves, inputs["starts"])
    grads = torch.autograd.grad(loss(y, h), leaves, materialize_grads=True)
    return {"y": y.detach(), "last h": h.detach()} | {f"d{name}": grad for name, grad in zip(FLOATS, grads)}


def assert_matches_definition(inputs, loss=weighted_sum, tolerance=2e-6):
    actual = run(scan_numba.selective_scan, inputs, torch.float32, loss)
    for name, expected in run(ppo_mamba.selective_scan, inputs, torch.float64, loss).items():
        assert actual[name].shape == expected.shape, name
        assert (actual[name] - expected).abs().max() <= tolerance * expected.abs().max() + 1e-30, name


@pytest.mark.parametrize("start_rate", [0, 0.2, 1])
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 1), (16, 1, 128, 16), (3, 7, 1, 5), (2, 5, simd.LANES + 1, 1), (2, 128, 450, 16), (1, 9, 33, 64)],
    ids=str,
)
def test_outputs_and_gradients_match_the_definition(shape, start_rate):
    assert_matches_definition(make_inputs(*shape, start_rate))


@pytest.mark.parametrize("loss", [lambda y, h: y.sum(), lambda y, h: h.sum()], ids=["y", "h"])
def test_either_output_alone_gives_gradients(loss):
    assert_matches_definition(make_inputs(), loss)


@pytest.mark.parametrize("scale", [0, 1e-6, 1e2, 1e4, 1e20])
def test_extreme_step_sizes(scale):
    inputs = make_inputs()
    inputs["delta"] *= scale
    assert_matches_definition(inputs)


def test_long_memory_does_not_drift():
    inputs = make_inputs(T=2000, start_rate=0)
    inputs["delta"] *= 1e-3
    assert_matches_definition(inputs, tolerance=1e-5)


def decay(z):
    """exp(z) as the compiled kernel computes it: one step from h = 1 with no input."""
    ones, one = torch.ones(1, 1, len(z)), torch.ones(1, 1, 1)
    return scan_numba.selective_scan(0 * ones, ones, z[None], one, one, ones, torch.tensor([[False]]))[1].flatten()


def test_exp_is_as_accurate_as_its_float32_argument():
    z = torch.cat([torch.linspace(-87, 88, 100_001), -torch.logspace(-10, 0, 10_001)])
    relative_error = (decay(z) / z.double().exp() - 1).abs()
    assert (relative_error <= torch.finfo(torch.float32).eps * (1 + z.abs())).all()


def test_exp_at_the_limits():
    z = torch.tensor([-torch.inf, -3e38, -1e10, -200, 0, 200, torch.inf]).repeat(20)
    assert torch.equal(decay(z), z.exp())


@pytest.mark.parametrize("start_rate", [0, 1])
@pytest.mark.parametrize("name", FLOATS)
def test_nan_spreads_as_in_the_definition(name, start_rate):
    inputs = make_inputs(E=150, start_rate=start_rate)
    inputs[name].view(-1)[[0, -1]] = torch.nan  # one in the SIMD loop, one in its scalar remainder
    actual, expected = run(scan_numba.selective_scan, inputs), run(ppo_mamba.selective_scan, inputs)
    assert actual["y"].isnan().any()
    for key in expected:
        assert torch.equal(actual[key].isnan(), expected[key].isnan()), key


def test_any_layout_works_with_one_compiled_signature():
    inputs = {name: tensor.mT.contiguous().mT for name, tensor in make_inputs().items()}
    inputs["x"] = torch.randn(2, 9, 74)[..., ::2]
    inputs["h"] = torch.randn(1, 1, 37).expand(2, 3, 37)
    assert_matches_definition(inputs)
    assert len(scan_numba.scan_forward.signatures) == len(scan_numba.scan_backward.signatures) == 1


def test_calls_repeat_exactly_and_modify_nothing():
    inputs = make_inputs()
    given = [*inputs.values(), torch.randn_like(inputs["x"]), torch.randn_like(inputs["h"])]
    copies = [tensor.clone() for tensor in given]
    leaves = [inputs[name].requires_grad_() for name in FLOATS]
    first, second = (scan_numba.selective_scan(**inputs) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, *(torch.autograd.grad(outputs, leaves, given[-2:]) for outputs in (first, second))))
    assert all(map(torch.equal, given, copies))


def test_acting_step_by_step_equals_training_exactly():
    inputs = make_inputs()
    x, delta, A, B, C, h, starts = inputs.values()
    A.requires_grad_()
    y, last_h = scan_numba.selective_scan(**inputs)
    with torch.no_grad():
        for t in range(x.shape[1]):
            y_t, h = scan_numba.selective_scan(x[:, [t]], delta[:, [t]], A, B[:, [t]], C[:, [t]], h, starts[:, [t]])
            assert torch.equal(y_t, y[:, [t]])
    assert torch.equal(h, last_h)


@pytest.mark.parametrize("name", [*FLOATS, "starts"])
def test_wrong_shapes_and_types_are_refused(name):
    inputs = make_inputs()
    with pytest.raises(ValueError, match="shapes"):
        scan_numba.selective_scan(**inputs | {name: inputs[name][..., 1:]})
    with pytest.raises(TypeError, match=r"float32|bool"):
        scan_numba.selective_scan(**inputs | {name: inputs[name].double()})


def test_the_disk_cache_serves_another_process():
    scan_numba.selective_scan(**make_inputs())
    code = (
        "import numpy as np; from rightnet.fast.kernels.scan_numba import scan_forward;"
        "a = np.ones((1, 1, 1), 'float32');"
        "scan_forward(a, a, a[0], a, a, a, a[0] < 0); print(scan_forward.stats.cache_hits.total())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code])) == 1
