"""Both Mamba cores against the mixers of `transformers`, which have mamba-ssm's parameter names and shapes."""

import pytest
import torch
import torch.nn.functional as F
from core_cases import (
    assert_same,
    episodes,
    flatten,
    gradients,
    make_core,
    make_inputs,
    new_core,
    run_in_parts,
    used_state,
)
from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer
from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

from rightnet import ppo_mamba
from rightnet.fast import ledger


def assert_matches(core, mixer, width):
    """The core is x + mixer(norm(x)) on each episode alone, in outputs and gradients."""
    mixer.eval().load_state_dict(core.mixer.state_dict(), strict=True)
    x, starts = make_inputs(35, width)
    starts[2, 6:] = False  # the oracle is slow, so keep the episodes few
    y, _ = core(x, core.initial_state(4), starts)

    inputs = F.rms_norm(x, [width], core.norm.weight, 1e-5)
    mixed = torch.cat(
        [torch.cat([mixer(inputs[b, None, steps]) for steps in episodes(starts[b])], 1) for b in range(4)]
    )
    expected = x + mixed

    assert_same([y], [expected])
    ours, theirs = (
        [x, core.norm.weight, *(parameter for _, parameter in sorted(module.named_parameters()))]
        for module in (core.mixer, mixer)
    )
    assert_same(gradients([y], ours), gradients([expected], theirs))


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(("width", "expand", "states", "taps"), [(16, 2, 16, 4), (19, 1, 3, 2)])
def test_mamba_matches_transformers(backend, width, expand, states, taps):
    core = make_core("mamba", plain=backend == "torch", hidden_dim=width, expand=expand, d_state=states, d_conv=taps)
    config = MambaConfig(hidden_size=width, expand=expand, state_size=states, conv_kernel=taps)
    assert_matches(core, MambaMixer(config, layer_idx=0), width)
    assert ledger.backend() == backend


@pytest.mark.parametrize(
    ("width", "expand", "states", "taps", "heads", "head_dim"),
    [(16, 2, 16, 4, 8, None), (64, 2, 5, 4, 8, None), (450, 1, 3, 2, 9, None), (64, 2, 5, 4, 2, 64)],
)
def test_mamba2_matches_transformers_at_ordinary_widths(width, expand, states, taps, heads, head_dim):
    core = make_core("mamba2", hidden_dim=width, expand=expand, d_state=states, d_conv=taps, head_dim=head_dim)
    sizes = {"hidden_size": width, "expand": expand, "state_size": states, "conv_kernel": taps}
    config = Mamba2Config(**sizes, num_heads=heads, head_dim=width * expand // heads, n_groups=1, chunk_size=8)
    assert_matches(core, Mamba2Mixer(config, layer_idx=0), width)


@pytest.mark.parametrize("name", ["mamba", "mamba2"])
@pytest.mark.parametrize("log_rate", [-12, 8], ids=["never forgets", "forgets at once"])
def test_extreme_decays_stay_exact_and_finite(name, log_rate):
    """A chunk's decays, taken as ratios or as differences of running sums, would overflow or cancel here."""
    core = make_core(name)
    torch.nn.init.constant_(core.mixer.A_log, log_rate)
    state, (x, starts) = used_state(core), make_inputs(70)
    whole = flatten(*core(x, state, starts))
    with torch.no_grad():
        assert_same(whole, flatten(*run_in_parts(core, x, state, starts, range(71))))
    assert all(gradient.isfinite().all() for gradient in gradients(whole, [x, *core.parameters()]))


def test_steps_start_log_uniform_between_a_thousandth_and_a_tenth():
    torch.manual_seed(0)
    exponents = F.softplus(ppo_mamba.initial_delta_bias(4000)).log10().sort().values
    torch.testing.assert_close(exponents, torch.linspace(-3, -1, 4000), rtol=0, atol=0.05)


def test_mamba2_has_eight_heads_with_spread_memories_until_they_are_64_wide():
    mixer = new_core("mamba2", hidden_dim=64).mixer
    steps = 1 / (F.softplus(mixer.dt_bias) * mixer.A_log.exp())
    assert steps.tolist() == pytest.approx([316, 193, 118, 72, 44, 27, 16.4, 10], rel=0.01)
    assert new_core("mamba2", hidden_dim=512).mixer.shapes["ssm"] == (16, 16, 64)


def test_the_steps_and_the_skip_start_as_in_the_papers():
    first, second = new_core("mamba", d_state=4).mixer, new_core("mamba2", hidden_dim=64).mixer
    for mixer, bias in [(first, first.dt_proj.bias), (second, second.dt_bias)]:
        assert (mixer.D == 1).all()
        assert 0.001 <= F.softplus(bias).min() < F.softplus(bias).max() <= 0.1 + 1e-7


@pytest.mark.parametrize(("dt_init", "lowest"), [("random", -1.5), ("constant", 1.5)])
def test_dt_init_and_scale(dt_init, lowest):
    weight = new_core("mamba", hidden_dim=64, dt_init=dt_init, dt_scale=3 / 4).mixer.dt_proj.weight  # 3 / √4
    assert [weight.min().item(), weight.max().item()] == pytest.approx([lowest, 1.5], abs=0.05)


@pytest.mark.parametrize("chunk", [1, 4, 32])
def test_the_chunked_scan_computes_what_the_plain_loop_does(chunk):
    shapes = (3, 21, 2, 5), (3, 21, 2), (2,), (3, 21, 6), (3, 21, 6), (3, 2, 6, 5)
    x, delta, A, B, C, h = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    inputs = x, 0.1 * delta.exp(), -A.exp(), B, C, h, torch.rand(3, 21) < 0.2
    torch.testing.assert_close(ppo_mamba.chunked_scan(*inputs, chunk), ppo_mamba.head_scan(*inputs))
