"""The Triton scan against the plain loop in ppo_mamba.py: on CUDA where there is one, else in Triton's interpreter."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import scan_cases
import torch

from rightnet import ppo_mamba

triton = pytest.importorskip("triton")

from rightnet.fast.kernels import scan_triton  # noqa: E402

CPU = torch.device("cpu")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.long
NAMES = ["x", "delta", "A", "B", "C", "h", "starts"]
CHUNK, TILE_N, TILE_E = scan_triton.CHUNK.value, scan_triton.TILE_N.value, scan_triton.TILE_E.value


@pytest.fixture(scope="module")
def call():
    """Calls a function where kernels run. TRITON_INTERPRET must precede Triton's import, so it needs a new process."""
    if DEVICE.type == "cuda":
        yield lambda function, *args: function(*args)
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            pool.submit(torch.set_num_threads, 1).result()  # starts the process
        yield lambda function, *args: pool.submit(function, *args).result()


def make_inputs(batch=2, T=4, N=3, E=5, start_rate=0.2):
    torch.manual_seed(0)
    x, delta, B, C = (torch.randn(batch, T, size) for size in (E, E, N, N))
    A, h, starts = -torch.randn(N, E).exp(), torch.randn(batch, N, E), torch.rand(batch, T) < start_rate
    return [x, torch.nn.functional.softplus(delta - 3), A, B, C, h, starts]


def kernel_results(inputs):
    return scan_cases.results(scan_triton.selective_scan, inputs, DEVICE, torch.float32)


def assert_matches_definition(actual, inputs):
    expected = scan_cases.results(ppo_mamba.selective_scan, inputs, CPU, torch.float64)
    for name, ours, theirs in zip(scan_cases.RESULTS, actual, expected, strict=True):
        assert ours.shape == theirs.shape, name
        assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max() + 1e-30, name


@pytest.mark.parametrize(
    ("batch", "T", "N", "E", "start_rate"),
    [
        (1, 1, 1, 1, 0),
        (4, 1, TILE_N, TILE_E, 0.5),
        (2, 3, 3, 5, 1),
        (2, 3, TILE_N + 1, 2 * TILE_E + 1, 0.2),
        (1, CHUNK, 3, 5, 0),
        (2, CHUNK + 2, 3, 5, 0.05),
    ],
)
def test_outputs_and_gradients_match_the_definition(call, batch, T, N, E, start_rate):
    inputs = make_inputs(batch, T, N, E, start_rate)
    assert_matches_definition(call(kernel_results, inputs), inputs)


@pytest.mark.parametrize("scale", [0, 1e4])
def test_extreme_step_sizes(call, scale):
    inputs = make_inputs()
    inputs[1] *= scale
    assert_matches_definition(call(kernel_results, inputs), inputs)


def test_any_layout_works(call):
    inputs = [tensor.mT.contiguous().mT for tensor in make_inputs()]
    inputs[5] = torch.randn(5).expand(2, 3, 5)
    assert_matches_definition(call(kernel_results, inputs), inputs)


def gradients_of_one_output(scan, inputs, index):
    *floats, starts = (tensor.to(DEVICE) for tensor in inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in floats]
    return torch.autograd.grad(scan(*leaves, starts)[index].sum(), leaves, materialize_grads=True)


@pytest.mark.parametrize("index", [0, 1], ids=["y", "h"])
def test_either_output_alone_gives_gradients(call, index):
    actual = call(gradients_of_one_output, scan_triton.selective_scan, make_inputs(), index)
    torch.testing.assert_close(actual, gradients_of_one_output(ppo_mamba.selective_scan, make_inputs(), index))


def act(inputs):
    x, delta, A, B, C, h, starts = (tensor.to(DEVICE) for tensor in inputs)
    ys = []
    with torch.no_grad():
        for x_t, delta_t, B_t, C_t, start in zip(*(tensor.split(1, 1) for tensor in (x, delta, B, C, starts))):
            y, h = scan_triton.selective_scan(x_t, delta_t, A, B_t, C_t, h, start)
            ys.append(y)
    return torch.cat(ys, 1).cpu(), h.cpu()


def test_acting_step_by_step_equals_training(call):
    torch.testing.assert_close(call(act, make_inputs()), call(kernel_results, make_inputs())[:2], rtol=0, atol=1e-6)


def run_twice(inputs):
    inputs = [tensor.to(DEVICE) for tensor in inputs]
    return kernel_results(inputs), kernel_results(inputs), [tensor.cpu() for tensor in inputs]


def test_calls_repeat_exactly_and_modify_nothing(call):
    sizes = 1, 2, TILE_N + 1, 2 * TILE_E + 1
    first, second, inputs = call(run_twice, make_inputs(*sizes))
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, inputs, make_inputs(*sizes)))


@pytest.mark.parametrize("name", NAMES)
def test_wrong_shapes_types_and_devices_are_refused(name):
    inputs = dict(zip(NAMES, make_inputs()))
    with pytest.raises(ValueError, match="shapes"):
        scan_triton.selective_scan(**inputs | {name: inputs[name][..., 1:]})
    with pytest.raises(TypeError, match="float32"):
        scan_triton.selective_scan(**inputs | {name: inputs[name].double()})
    with pytest.raises(TypeError, match="one device"):
        scan_triton.selective_scan(**inputs | {name: inputs[name].to("meta")})


@pytest.mark.skipif(triton.knobs.runtime.interpret, reason="TRITON_INTERPRET turns the compiler off")
@pytest.mark.parametrize("name", ["scan_forward", "scan_backward"])
def test_kernels_compile_for_a_gpu_without_atomics(name, tmp_path, monkeypatch):
    """The interpreter accepts code that the compiler refuses, and compiling needs no GPU."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(scan_triton, name)
    signature = dict.fromkeys(kernel.arg_names, "*fp32") | {"starts": "*u1", "T": "i32", "N": "i32", "E": "i32"}
    target = triton.backends.compiler.GPUTarget("cuda", 80, 32)  # an A100
    compiled = triton.compile(triton.compiler.ASTSource(kernel, signature), target, {"num_warps": scan_triton.WARPS})
    assert compiled.asm["cubin"]
    assert "tt.atomic" not in compiled.asm["ttir"]


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA GPU")
def test_a_full_size_scan_matches_and_never_waits_for_the_gpu():
    inputs = make_inputs(4, 256, 64, 1024, start_rate=0.01)
    assert_matches_definition(kernel_results(inputs), inputs)
    inputs = [tensor.to(DEVICE) for tensor in inputs]
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradients_of_one_output(scan_triton.selective_scan, inputs, 0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
