"""The cores of cores/, each against an independent implementation or a slow transcription of its paper."""

import math

import pytest
import torch
import torch.nn.functional as F
from core_cases import assert_same, assert_same_with_gradients, flatten, make_inputs, randomise

from rightnet import ppo_core
from rightnet.cores.deltanet import GatedDeltaNet
from rightnet.cores.lru import LRU
from rightnet.cores.mamba3 import Mamba3, Terms, scan_chunk, scan_step
from rightnet.cores.mingru import MinGRU
from rightnet.stored.architectures import NEWER_CORES

WIDTH = 6


def mingru_pytorch(core, x):
    from minGRU_pytorch import minGRU

    weight = torch.cat([core.gates.weight, core.gates.bias[:, None]], 1)  # it has no bias, so give it an input of 1
    candidate, gate, highway = weight.chunk(3)
    weights = {"to_hidden_and_gate.weight": torch.cat([candidate, gate])}
    h = torch.func.functional_call(minGRU(WIDTH), weights, F.pad(x, (0, 1), value=1)[None])[0]
    o = torch.sigmoid(F.pad(x, (0, 1), value=1) @ highway.T)
    return o * h + (1 - o) * x


def lru_by_powers(core, x):
    """The paper's unrolled form: hₖ is the sum of λʲ γ B uₖ₋ⱼ."""
    u, lam = core.norm(x), torch.exp(-core.nu_log.exp() + 1j * core.theta_log.exp())
    B = core.B.weight[0::2] + 1j * core.B.weight[1::2]
    C = core.C.weight[:, 0::2] - 1j * core.C.weight[:, 1::2]
    written = core.gamma_log.exp() * ((u + 0j) @ B.T)
    h = torch.stack([(lam ** torch.arange(k, -1, -1)[:, None] * written[: k + 1]).sum(0) for k in range(len(x))])
    value, gate = core.glu(F.gelu((h @ C.T).real + core.D * u)).chunk(2, -1)
    return x + value * gate.sigmoid()


def deltanet_by_transformers(core, x):
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    qkv, gate, a, b = core.in_proj(core.norm(x)).split(core.parts, -1)
    convolved = F.conv1d(F.pad(qkv.T, (len(core.taps) - 1, 0)), core.taps.T[:, None], groups=qkv.shape[1]).T
    q, k, v = (part.view(1, len(x), core.heads, -1) for part in F.silu(convolved).chunk(3, -1))
    log_alpha = -core.A_log.exp() * F.softplus(a + core.dt_bias)
    o, _ = torch_recurrent_gated_delta_rule(q, k, v, log_alpha[None], b.sigmoid()[None], use_qk_l2norm_in_kernel=True)
    return x + core.out_proj(core.out_norm(o[0]).flatten(1) * F.silu(gate))


def mamba3_with_complex_rates(core, u):
    """hₜ = αₜ hₜ₋₁ + βₜ Bₜ₋₁ xₜ₋₁ + γₜ Bₜ xₜ, as a complex state-space model. The states that do not turn are real."""
    (H, P, N), n = core.sizes, core.sizes[2] // 4
    gate, x, B, C, delta, rate, share, theta = core.in_proj(core.norm(u)).split(core.parts, -1)
    x, delta, lam = x.view(-1, H, P), F.softplus(delta + core.dt_bias), share.sigmoid()
    A = -torch.where(rate >= 0, 1 + rate, 1 / (1 + rate.abs()))
    B, C = core.B_norm(B)[:, None] + core.B_bias, core.C_norm(C)[:, None] + core.C_bias
    B, C = (torch.cat([v[..., :n] + 1j * v[..., n : 2 * n], v[..., 2 * n :]], -1) for v in (B, C))
    frequencies = F.pad(math.pi * theta.tanh(), (0, N - 2 * n))
    h, before, ys = 0, 0, []
    for t in range(len(u)):
        step, trapezoid = delta[t, :, None, None], lam[t, :, None, None]
        alpha = torch.exp(step * (A[t, :, None, None] - 1j * frequencies[t]))
        written = x[t, :, :, None] * B[t, :, None]
        h, before = alpha * h + (1 - trapezoid) * step * alpha * before + trapezoid * step * written, written
        ys.append((h * C[t, :, None].conj()).sum(-1).real + core.D * x[t])
    return u + core.out_proj(torch.stack(ys).flatten(1) * F.silu(gate))


CASES = [
    (MinGRU, {}, mingru_pytorch),
    (LRU, {}, lru_by_powers),
    (LRU, {"d_state": 1, "r_min": 0}, lru_by_powers),
    (GatedDeltaNet, {"heads": 2}, deltanet_by_transformers),
    (GatedDeltaNet, {"heads": 1, "d_conv": 1}, deltanet_by_transformers),
    (Mamba3, {}, mamba3_with_complex_rates),
    (Mamba3, {"heads": 5, "d_state": 7, "expand": 1}, mamba3_with_complex_rates),
]


@pytest.mark.parametrize(("kind", "options", "oracle"), CASES)
def test_an_episode_gives_the_oracles_outputs_and_gradients(kind, options, oracle):
    core, x = randomise(kind(WIDTH, **options)), torch.randn(70, WIDTH, requires_grad=True)
    y, _ = core(x[None], core.initial_state(1), torch.zeros(1, 70, dtype=torch.bool))
    assert_same_with_gradients([y[0]], [oracle(core, x)], [x, *core.parameters()])


@pytest.mark.parametrize(("kind", "options", "_"), CASES)
@pytest.mark.parametrize("length", [131, 1, 64])
def test_a_sequence_equals_its_steps_with_resets_and_a_carried_state(kind, options, _, length):
    core, (x, starts) = randomise(kind(WIDTH, **options)), make_inputs(length)
    starts[3, 63:65] = True  # on both sides of a chunk's edge
    state = {name: torch.randn_like(value).requires_grad_() for name, value in core.initial_state(4).items()}
    ours, theirs = core(x, state, starts), ppo_core.run_steps(core, x, state, starts)
    assert_same_with_gradients(flatten(*ours), flatten(*theirs), [x, *state.values(), *core.parameters()])


@pytest.mark.parametrize("name", NEWER_CORES)
@pytest.mark.parametrize("width", [64, 1, 7])
def test_each_passes_the_check_that_a_users_core_must(name, width):
    if width == 1 and name == "lru":  # LayerNorm makes a constant of a single feature
        with pytest.raises(ppo_core.UsageError, match="no gradient"):
            ppo_core.check_core(LRU(1), 1)
    else:
        ppo_core.check_core(ppo_core.find_core(ppo_core.Args(core=name))(width), width)


@pytest.mark.parametrize("kind", [GatedDeltaNet, Mamba3])
@pytest.mark.parametrize("bias", [-20, 60], ids=["never forgets", "forgets at once"])
def test_extreme_decays_stay_exact(kind, bias):
    core, (x, starts) = kind(WIDTH), make_inputs(70)
    torch.nn.init.constant_(core.dt_bias, bias)
    y, _ = core(x, core.initial_state(4), starts)
    assert_same([y], [ppo_core.run_steps(core, x, core.initial_state(4), starts)[0]])
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize(("angle", "decay", "limit"), [(0.1, 20, 1e-6), (50, 0.01, 1e-5)], ids=["decays", "angles"])
def test_large_steps_early_in_a_mamba3_chunk_do_not_round_the_later_ones(angle, decay, limit):
    """Training can make Δ pass 15, and float32 holds a chunk's sum of such steps only to 1e-4."""
    torch.manual_seed(0)
    terms = Terms(*(torch.rand(8, 1, 64, size) for size in (2, 4, 4, 1, 1, 1, 1)))
    terms.angles[:, :, :56] *= angle
    terms.log_decay.mul_(-0.01)[:, :, :56] *= 100 * decay
    state = {"h": torch.zeros(8, 1, 4, 2), "B": torch.zeros(8, 1, 4), "x": torch.zeros(8, 1, 2)}
    y, last = scan_chunk(terms, torch.zeros(8, 64, dtype=torch.bool), state)
    state = {name: value.double() for name, value in state.items()}
    for t in range(64):
        expected, state = scan_step(Terms(*(term[:, :, t].double() for term in terms)), state)
    for ours, exact in [(y[:, :, -1], expected), (last["h"], state["h"])]:
        assert (ours - exact).abs().max() < limit * exact.abs().max()


def test_the_lru_starts_on_its_ring_with_states_of_one_size():
    core = LRU(WIDTH, d_state=4000, r_min=0.5, r_max=0.9, max_phase=1)
    lam = torch.complex(*core.eigenvalues()).detach()
    assert [lam.abs().min(), lam.abs().max(), lam.angle().max()] == pytest.approx([0.5, 0.9, 1], abs=0.01)
    assert lam.abs().square().mean() == pytest.approx((0.25 + 0.81) / 2, abs=0.015)  # even over the ring's area
    variance = core.gamma_log.exp().square() / (1 - lam.abs().square())  # of h, if the writes are white noise
    torch.testing.assert_close(variance, torch.ones(4000))


@pytest.mark.parametrize("name", NEWER_CORES)
def test_each_starts_with_a_memory_that_reaches_back_a_hundred_steps(name):
    torch.manual_seed(0)
    core, x = ppo_core.find_core(ppo_core.Args(core=name))(64), torch.randn(8, 101, 64).tanh().requires_grad_()
    y, _ = core(x, core.initial_state(8), torch.zeros(8, 101, dtype=torch.bool))
    (grad,) = torch.autograd.grad(y[:, -1], x, torch.randn(8, 64))
    assert grad[:, 0].norm() > 2e-4 * grad[:, -1].norm()  # as the cores with scripts of their own must


def test_the_names_for_sweeps_are_the_scripts():
    assert list(NEWER_CORES) == list(ppo_core.NAMED_CORES)
