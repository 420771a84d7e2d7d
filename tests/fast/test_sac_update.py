"""SAC's kernels against NumPy, and its fast update against the lesson's own."""

import copy
import threading

import numpy as np
import pytest
import torch
from tiny_runs import read

from rightnet import sac
from rightnet.fast.fused import relu_numba, sac_update
from rightnet.fast.kernels.sparse_products import PANEL, ROWS, TERMS, add_sparse_product

WIDE = f"--hidden-dim {2 * PANEL + 6} --device cpu"
on_x86 = pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="it is used only on x86")


@pytest.mark.parametrize("sizes", [(1, 1, 1), (ROWS + 1, 2 * TERMS + 3, PANEL + 5), (7, TERMS, 2 * PANEL)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_sparse_product_is_the_product(sizes, is_transposed):
    (M, K, N), rng = sizes, np.random.default_rng(0)
    out, x, w = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((M + 1, N), (M, K), (K, N)))
    x[M // 2 + 1 :: 2] = 0
    expected = out + np.vstack([x @ w, np.zeros(N)])  # whole numbers, so exact; and the row beyond stays as it is
    add_sparse_product(out[:M], np.asfortranarray(x) if is_transposed else x, w)
    assert np.array_equal(out, expected)


def test_a_nan_is_not_taken_for_a_zero():
    x = np.ones((1, 3, PANEL), np.float32)
    x[0, 1, 5] = np.nan
    y = relu_numba.layer(x, np.ones((1, PANEL, PANEL), np.float32), np.ones((1, 1, PANEL), np.float32), True)
    assert np.isnan(y[0, 1]).all() and (y[0, ::2] == PANEL + 1).all()


def test_the_second_half_goes_to_whichever_thread_is_free():
    began, release = threading.Event(), threading.Event()

    def second():
        began.set()
        return threading.get_ident()

    waited, helper = sac_update.both(lambda: began.wait(60), second, has_helper=True)
    assert waited and helper != threading.get_ident()
    sac_update.helper().submit(lambda: release.wait(60))  # as if it found no core
    assert sac_update.both(int, second, has_helper=True) == (0, threading.get_ident())
    release.set()


def test_the_helper_is_a_daemon_and_passes_errors_on():
    assert sac_update.helper().submit(threading.current_thread).result(60).daemon
    with pytest.raises(ZeroDivisionError):
        sac_update.helper().submit(lambda: 1 / 0).result(60)


def made_up(flags=""):
    args = sac.parse_args(f"{WIDE} {flags}".split())
    return args, sac.Agent(args, sac.set_up(args))


def after_updates(learn, flags="", change=bool, rows=9, **options):
    """Plain gradient steps, since Adam would hide a gradient's size. The last draw shows the generator's state."""
    args, agent = made_up(flags)
    target = copy.deepcopy(agent.critics).requires_grad_(False)
    target.biases[-1][0] += 0.01
    with torch.no_grad():
        change(agent)
    groups = {name: x.param_groups[0]["params"] for name, x in sac.make_optimizers(agent, args).items()}
    optimizers, tags = {name: torch.optim.SGD(group, 1e-3) for name, group in groups.items()}, []
    shapes = ([agent.actor.layers[0].in_features], [len(agent.low)], [], [], [agent.actor.layers[0].in_features])
    for _ in range(3):
        batch = sac.Batch(*(torch.rand(rows, *shape) for shape in shapes))
        tags.append(learn(agent, target, optimizers, batch, args, **options))
    gradients = [x.grad / (x.grad.abs().max() + 1) for x in agent.parameters()]
    return [gradients, agent.state_dict(), target.state_dict(), tags, torch.rand(())]


def saturate(agent):
    """Of HalfCheetah's six actions, one gets a mean far out, and two a deviation beyond each bound."""
    agent.actor.layers[-1].bias[[0, 7, 8]] = torch.tensor([-30.0, 5, -25])


def make_twins(agent):
    for x in agent.critics.parameters():
        x[1] = x[0]


@pytest.mark.parametrize(
    ("flags", "change", "rows"),
    [
        ("--alpha 0.3", bool, 9),
        ("--no-autotune --hidden-dim 1", bool, 2),
        ("--gym-id HalfCheetah-v5", saturate, 9),
        ("", make_twins, 9),
    ],
    ids=["plain", "smallest", "saturated", "tied critics"],
)
def test_the_update_is_the_lessons(flags, change, rows):
    ours, lessons = (after_updates(learn, flags, change, rows) for learn in (sac_update.learn, sac.learn))
    torch.testing.assert_close(ours, lessons, atol=1e-5, rtol=1e-5)


def test_the_helper_changes_no_bit():
    alone, helped = (after_updates(sac_update.learn, rows=200, has_helper=x) for x in (False, True))
    torch.testing.assert_close(alone, helped, atol=0, rtol=0)


def test_a_hook_is_run():
    seen = []
    learn = sac_update.stand_in(sac.learn, has_helper=False)
    after_updates(learn, change=lambda agent: agent.critics.register_forward_hook(lambda *_: seen.append(1)))
    assert len(seen) == 6


@on_x86
@pytest.mark.parametrize(("flags", "has_helper"), [("", True), ("--threads 1", False), ("--threads 2", None)])
def test_only_the_default_has_a_helper_and_several_threads_keep_the_lesson(flags, has_helper):
    args, agent = made_up(flags)
    torch.set_num_threads(args.threads or 1)
    learn = sac.faster(sac.learn, args, agent)
    assert (None if learn is sac.learn else learn.equal.keywords["has_helper"]) is has_helper


@on_x86
def test_a_run_takes_it_unless_the_lesson_is_edited(monkeypatch):
    calls, critic_loss = [], sac.critic_loss
    words = f"{WIDE} --total-timesteps 12 --learning-starts 8 --run-dir".split()
    sac.main([*words, "run"])
    assert "sparse" in str(read("config")["backend"])
    monkeypatch.setattr(sac, "critic_loss", lambda *given: calls.append(1) or critic_loss(*given))
    sac.main([*words, "edited"])
    assert len(calls) == 4


def test_a_wrong_kernel_is_dropped(monkeypatch, capsys):
    monkeypatch.setattr(sac_update, "each_transposed", lambda weights: tuple(2 * x.mT.copy() for x in weights))
    ours = after_updates(sac_update.stand_in(sac.learn, has_helper=False))
    assert "failed its check" in capsys.readouterr().err
    torch.testing.assert_close(ours, after_updates(sac.learn), atol=0, rtol=0)
