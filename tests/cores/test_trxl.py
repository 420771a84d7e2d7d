"""TrXL and GTrXL against a deliberately slow transcription of their papers: a step, a head and a key at a time."""

import math

import pytest
import torch
import torch.nn.functional as F
from core_cases import (
    WIDTH,
    assert_same,
    assert_same_with_gradients,
    episodes,
    gradients,
    make_core,
    make_inputs,
    new_core,
    run_in_parts,
    used_state,
)

both = pytest.mark.parametrize("name", ["trxl", "gtrxl"])


def sinusoid(position, width):
    """All the sines and then all the cosines, as in Transformer-XL's code."""
    angles = [position / 10_000 ** (k / width) for k in range(0, width, 2)]
    return torch.tensor([*map(math.sin, angles), *map(math.cos, angles)][:width])


def attend(attention, E, i, window, heads, encoding):
    """Section 3.3 of Transformer-XL, for step i of an episode E."""
    width, (W_k, W_v) = len(E[i]), attention.key_value.weight.chunk(2)
    seen = range(max(0, i - window), i + 1)
    query, keys, values = attention.query.weight @ E[i], [W_k @ E[j] for j in seen], [W_v @ E[j] for j in seen]
    outputs = []
    for head, part in enumerate(torch.arange(width).chunk(heads)):
        scores = []
        for j, key in zip(seen, keys):
            q, k = query[part], key[part]
            score = q @ k  # (a) content-based addressing
            if encoding in ("relative", "learned"):
                learned = encoding == "learned"
                R = attention.table[window - (i - j)] if learned else attention.position(sinusoid(i - j, width))
                score = score + q @ R[part]  # (b) content-dependent positional bias
                score = score + attention.u[head].flatten() @ k  # (c) global content bias
                score = score + attention.v[head].flatten() @ R[part]  # (d) global positional bias
            scores.append(score / math.sqrt(len(part)))
        outputs.append(torch.stack(scores).softmax(0) @ torch.stack(values)[:, part])
    return attention.out.weight @ torch.cat(outputs)


def gru_gate(gate, x, y):
    """Section 3.2 of GTrXL."""
    (W_r, W_z, W_g), (U_r, U_z), U_g = (
        gate.from_y.weight.chunk(3),
        gate.from_x.weight.chunk(2),
        gate.from_reset_x.weight,
    )
    r = torch.sigmoid(W_r @ y + U_r @ x)
    z = torch.sigmoid(W_z @ y + U_z @ x - gate.bias)
    h = torch.tanh(W_g @ y + U_g @ (r * x))
    return (1 - z) * x + z * h


def transcription(core, episode, gating, window, heads, encoding):
    E = [x + sinusoid(i, len(x)) if encoding == "absolute" else x for i, x in enumerate(episode)]
    for layer in core.layers:
        inputs = [layer.norm1(x) for x in E] if gating else E
        attended = [attend(layer.attention, inputs, i, window, heads, encoding) for i in range(len(E))]
        if gating:
            Y = [gru_gate(layer.gate1, x, F.relu(y)) for x, y in zip(E, attended)]
            E = [gru_gate(layer.gate2, y, F.relu(layer.feed_forward(layer.norm2(y)))) for y in Y]
        else:
            Y = [layer.norm1(x + y) for x, y in zip(E, attended)]
            E = [layer.norm2(y + layer.feed_forward(y)) for y in Y]
    return torch.stack(E)


@both
@pytest.mark.parametrize(
    ("encoding", "width", "heads", "window", "layers"),
    [
        ("relative", 8, 2, 4, 2),
        ("relative", 9, 3, 1, 1),
        ("relative", 5, 1, 64, 1),
        ("absolute", 7, 1, 3, 2),
        ("learned", 6, 2, 3, 2),
        ("none", 6, 2, 3, 1),
    ],
)
def test_outputs_and_gradients_match_the_papers(name, encoding, width, heads, window, layers):
    sizes = {"trxl_num_heads": heads, "trxl_memory_length": window, "trxl_num_layers": layers}
    core = make_core(name, hidden_dim=width, trxl_ff_dim=width + 5, trxl_positional_encoding=encoding, **sizes)
    x, starts = torch.randn(11, width, requires_grad=True), torch.arange(11) == 8
    y, _ = core(x[None], core.initial_state(1), starts[None])
    expected = [transcription(core, x[steps], name == "gtrxl", window, heads, encoding) for steps in episodes(starts)]
    assert_same_with_gradients([y[0]], [torch.cat(expected)], [x, *core.parameters()])
    with torch.no_grad():  # acting
        y, _ = run_in_parts(core, x[None], core.initial_state(1), starts[None], range(12))
    assert_same([y[0]], [torch.cat(expected)])


@both
@pytest.mark.parametrize(("window", "layers"), [(1, 1), (4, 1), (3, 2), (70, 1)])
def test_each_layer_reaches_back_exactly_one_window(name, window, layers):
    core = make_core(name, trxl_memory_length=window, trxl_num_layers=layers)
    x, starts = make_inputs(80)
    (gradient,) = gradients([core(x, core.initial_state(4), starts)[0][0, -1]], [x])
    assert gradient[0].any(-1).nonzero().flatten().tolist() == list(range(79 - window * layers, 80))


@both
@pytest.mark.parametrize("length", [1, 11])
def test_noise_in_masked_slots_changes_nothing(name, length):
    core = make_core(name, trxl_memory_length=8, trxl_num_layers=2)
    state, (x, starts) = used_state(core), make_inputs(length)
    masked = torch.arange(8, 0, -1) > torch.where(starts[:, 0], 0, state["age"])[:, None]  # [B, W], oldest first

    def with_noise(slots):
        noise = 100 * torch.randn(4, 8, WIDTH) * slots[..., None]
        return core(x, state | {key: state[key] + noise for key in ("memory0", "memory1")}, starts)[0]

    y, _ = core(x, state, starts)
    assert_same([with_noise(masked)], [y])
    assert not torch.allclose(with_noise(~masked), y, atol=1e-2)


@both
@torch.no_grad()
def test_the_state_does_not_grow_with_the_episode(name):
    core = make_core(name, trxl_memory_length=4, trxl_num_layers=2, trxl_positional_encoding="absolute")
    x, starts = make_inputs(40)
    early, late = (run_in_parts(core, x, core.initial_state(4), starts, range(steps))[1] for steps in (10, 40))
    sizes = [{key: value.untyped_storage().nbytes() for key, value in state.items()} for state in (early, late)]
    assert sizes[0] == sizes[1]


def test_the_gate_of_attention_starts_half_open_and_the_other_with_the_papers_bias_of_two():
    layer, x = new_core("gtrxl").layers[0], 1e-3 * torch.randn(WIDTH)
    for gate, kept in ((layer.gate1, 0.5), (layer.gate2, 1 / (1 + math.exp(-2)))):
        torch.nn.init.zeros_(gate.from_reset_x.weight)
        torch.testing.assert_close(gate(x, torch.zeros(WIDTH)), kept * x, rtol=1e-3, atol=0)


@pytest.mark.parametrize("encoding", ["relative", "learned"])
@pytest.mark.parametrize("window", [16, 64, 512])
@torch.no_grad()
def test_the_first_head_starts_on_the_latest_steps_and_the_other_on_all_alike(encoding, window):
    settings = {"hidden_dim": 64, "trxl_memory_length": window, "trxl_positional_encoding": encoding}
    attention = new_core("gtrxl", **settings).layers[0].attention
    cache = attention.project(torch.zeros(1, window, 64))  # no content, so only the distance scores
    scores = []
    attention.attend = lambda q, k, v, bias: scores.append(bias[0, :, 0]) or q
    attention(torch.zeros(1, 1, 64), cache, torch.zeros(1, 1, 1, window + 1))
    near, even = scores[0]
    assert (near[-1] - near.mean()).item() == pytest.approx(5, rel=1e-4)
    assert near[-4:].mean() > near[:-4].mean() + 1
    assert not even.any()
