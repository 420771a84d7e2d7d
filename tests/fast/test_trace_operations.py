"""Compiled operations, against torch's own in double precision."""

import math
import random
from pathlib import Path

import numba
import pytest
import torch
import torch.nn.functional as F
from traces import trace_of

from rightnet.fast.traces import loops, program, recorder

EDGES = [0, -0.0, 1, -1, 1e-42, 1e-20, -1e-6, 0.49, 0.51, 2.5, -3.5, 87, -87, 200, -200, 12345.6, math.inf, -math.inf]
ELEMENTARY = [
    "exp",
    "expm1",
    "log",
    "log1p",
    "tanh",
    "sigmoid",
    "sin",
    "cos",
    "sqrt",
    "rsqrt",
    "reciprocal",
    "abs",
    "sign",
    "floor",
    "round",
    "neg",
    "relu",
]


def assert_as_torch(function, *inputs, is_native=True, tolerance=2e-5):
    trace = trace_of(function, *inputs)
    ours = trace(list(inputs))
    theirs = function(*(x.double() if x.is_floating_point() else x for x in inputs))
    assert trace.program.is_native == is_native
    torch.testing.assert_close(ours, theirs, check_dtype=False, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize("name", [*ELEMENTARY, "erf"])
def test_a_function_of_one_number_is_right_to_its_last_digits_and_at_its_edges(name):
    x = torch.cat([torch.tensor([*EDGES, math.nan]), torch.randn(300) * 4, torch.randn(100) * 1e-3])
    function = getattr(torch, name)
    absolute = {"erf": 5e-7, "sin": 2e-7, "cos": 2e-7}.get(name, 1e-37)
    expected = function(x.double()).float()
    torch.testing.assert_close(trace_of(function, x)([x]), expected, rtol=8e-6, atol=absolute, equal_nan=True)


def with_gradient(function):
    def both(x, y):
        with torch.enable_grad():
            x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
            result = function(x, y)
            weights = torch.arange(result.numel()).view(result.shape).cos()
            return result, torch.autograd.grad((result * weights).sum(), (x, y), materialize_grads=True)

    return both


COMPILED = {
    "activations": lambda x, y: F.gelu(x) + F.silu(y) * F.softplus(x) - F.elu(y) + F.leaky_relu(x, 0.2) + F.mish(y),
    "gelu by tanh, glu": lambda x, y: F.glu(torch.cat([F.gelu(x, approximate="tanh"), y], 1), 1),
    "bounds": lambda x, y: x.clamp(-0.5, 0.3) + torch.min(x, y) + torch.max(x, y * 2) + x.clamp(min=y) + F.hardtanh(y),
    "powers": lambda x, y: x**2 + y**3 + (x * x + 1) ** -0.5 + (y.abs() + 1) ** 0.5,
    "mixtures": lambda x, y: torch.lerp(x, y, x.sigmoid()).addcmul(x, y, value=2).add(y, alpha=-3) + (1 - x),
    "softmax": lambda x, y: x.softmax(1) + y.log_softmax(-1) + x.logsumexp(0),
    "norms": lambda x, y: F.layer_norm(x, x.shape[-1:], y[0, 0], y[1, 0]) + F.rms_norm(y, y.shape[1:]) + F.normalize(x),
    "statistics": lambda x, y: x.mean((0, 2), True) + y.std() + x.var(1, True, True) + y.amax(0) - x.min() + y.norm(),
    "losses": lambda x, y: F.mse_loss(x, y) + F.smooth_l1_loss(x, y) + F.huber_loss(y, x),
    "masks": lambda x, y: torch.where((x > 0) & ~(y <= x), x, 2.0).masked_fill(y > 1, -3).tril() * (x > y).any(0),
    "counts": lambda x, y: x * (y > 0).sum(1, True) + y.argmax(-1, True) * (x < 2).all(),
    "products": lambda x, y: (x @ y.mT) @ y + F.linear(x, y[0], y[1, :, 0]).sum(-1, True),
    "thin products": lambda x, y: (x[:, :1] @ y.mT).mT + x @ y[0, 0, :, None] + x[..., :1] @ y[:, :1],
    "einsum": lambda x, y: torch.einsum("abc,dbe->ace", x, y),
    "pieces": lambda x, y: torch.stack([x[:, 1:, ::2], F.pad(y, (0, 0, 0, -1))[..., ::2]], 2) * x[1, 0, 0],
    "running sums": lambda x, y: x.cumsum(1) * (y > 0).cumsum(-1) + y.cumsum(2).flip(0, -1),
    "chosen": lambda x, y: x.gather(-1, y.argmax(-1, True)),
    "convolution": lambda x, y: F.conv2d(x[None], y[:, :3, :3, None].movedim(2, 1), y[:, 0, 0], (2, 1), (1, 0)),
    "of channels last": lambda x, y: F.conv2d(x.movedim(2, 0)[None], y[:2, :2].permute(2, 0, 1).expand(4, -1, -1, -1)),
}
LEFT_TO_TORCH = {
    "scans": lambda x, y: x.cumprod(1) + y.cummax(2).values,
    "order": lambda x, y: x.sort(1).values + y.roll(1, 0) + x.flip(2) + x.atan(),
    "indices": lambda x, y: x[[2, 0], 1] + y.topk(2, 0).values.sum(),
    "other types": lambda x, y: (x.double().sin() * y).to(x.dtype),
}


@pytest.mark.parametrize("name", COMPILED | LEFT_TO_TORCH)
def test_an_operation_and_its_gradient(name):
    x, y = torch.randn(2, 3, 5, 19)
    function = with_gradient((COMPILED | LEFT_TO_TORCH)[name])
    assert_as_torch(function, x, y, is_native=name in COMPILED, tolerance=2e-4)


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize(("rows", "terms", "columns"), [(2, 2, 2), (5, 7, 33), (9, 300, 70), (16, 256, 64), (3, 9, 5)])
def test_a_product_of_any_size(rows, terms, columns, lanes, monkeypatch):
    for module in (loops, recorder):
        monkeypatch.setattr(module, "LANES", lanes)
    a, b, bias = (torch.randint(-3, 4, shape).float() for shape in ((rows, terms), (columns, terms), (columns,)))
    assert_as_torch(F.linear, a, b, bias, tolerance=0)  # whole numbers, so exact


def test_a_step_of_attention():
    q, k, v, bias = torch.randn(3, 2, 1, 8), torch.randn(3, 2, 9, 8), torch.randn(3, 2, 9, 8), torch.randn(3, 2, 1, 9)
    bias[0, :, :, :4] = -math.inf
    assert_as_torch(F.scaled_dot_product_attention, q, k, v, bias)


def test_nan_is_not_lost_and_an_index_out_of_range_gives_it():
    x = torch.tensor([[1, math.nan, 3], [4, 6, 5.0]])
    assert_as_torch(lambda x: (x.amax(1), x.amin(0), x.argmax(1), x.clamp(2, 5), x.relu()), x)
    index = torch.tensor([[3], [2]])
    chosen = trace_of(lambda x, index: x.gather(1, index), x, index)([x, index])
    assert chosen[0].isnan() and chosen[1] == 5


def random_program(seed):
    """Views that overlap, writes in place and reductions: all that could make it wrong to join two loops."""

    def part(draw, x):
        x = x.T if draw.random() < 0.3 else x
        row, column = draw.choice([0, 0, 3, 6]), draw.choice([0, 0, 3, 6])
        return x[row : row + 6, column : column + 6]

    def run(*inputs):
        draw, made = random.Random(seed), [x.clone() for x in inputs]
        for _ in range(25):
            x, y = draw.sample(made, 2)
            actions = [
                lambda x, y: made.append((x - y.T).tanh()),
                lambda x, y: made.append(x / 2 + y.mean(draw.randrange(2), True)),
                lambda x, y: made.append((x.reshape(draw.choice([2, 9, 16]), -1) * 0.5).view(12, 12) + y),
                lambda x, y: made.append((x @ y).sin()),
                lambda x, y: made.append(x.flip(draw.randrange(2)) + y.cumsum(draw.randrange(2)) / 12),
                lambda x, y: made.append(torch.full_like(x, 0.25)),
                lambda x, y: part(draw, x).add_(part(draw, y), alpha=0.5),
                lambda x, y: part(draw, x).copy_(part(draw, y)[0]),
                lambda x, y: part(draw, x).sigmoid_(),
            ]
            draw.choice(actions)(x, y)
        return [*draw.sample(made, 2), made[-1][1:], made[-1]]

    return run


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program(seed):
    assert_as_torch(random_program(seed), torch.randn(12, 12), torch.randn(12, 12), tolerance=1e-4)


def test_random_numbers_are_torchs_and_new_at_each_call():
    def noisy(x):
        return F.dropout(x + torch.randn_like(x)), torch.empty_like(x).exponential_()

    x = torch.randn(7)
    trace, drawn = trace_of(noisy, x), []
    for function in (noisy, lambda x: trace([x])):
        torch.manual_seed(1)
        drawn.append([function(x), function(x)])
    torch.testing.assert_close(*drawn)


def test_the_machine_code_is_kept_and_a_damaged_file_is_compiled_again(monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(Path("cache").absolute()))
    compiled, make = [], program.binding.create_new_module_pass_manager
    monkeypatch.setattr(program.binding, "create_new_module_pass_manager", lambda: compiled.append(1) or make())
    x = torch.randn(5)
    for damage, count in ((None, 1), (None, 1), (b"", 2), (None, 2)):
        if damage is not None:
            next(Path("cache").rglob("*.nbc")).write_bytes(damage)
        assert_as_torch(torch.exp, x)
        assert len(compiled) == count
