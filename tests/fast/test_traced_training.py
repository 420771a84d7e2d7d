"""Runs on traces, against the lessons' own."""

import pytest
import torch
from replayed import EVERY_CORE as ARCHITECTURES
from tiny_runs import checkpoint, logged, read, rows, train
from traces import impatient, notes  # noqa: F401

from rightnet import ppo, ppo_lstm, sac, sac_core
from rightnet.fast.traces.program import Program

pytestmark = pytest.mark.usefixtures("impatient")

# Three updates, with episodes that are cut off within a rollout, and a width that fills no whole vector.
RUN = "--num-envs 4 --num-steps 19 --total-timesteps 228 --update-epochs 2 --hidden-dim 22 --max-episode-steps 13"


def without_fast(script, monkeypatch):
    monkeypatch.setattr(script, "faster", lambda function, *_: function)
    monkeypatch.setattr(script, "speed_up", lambda *_: None)


def counting_runs(monkeypatch):
    runs, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda *given: runs.append(1) or run(*given))
    return runs


def assert_trains_as_the_lesson(name, flags, monkeypatch, capsys):
    script, own = ARCHITECTURES[name]
    runs = counting_runs(monkeypatch)
    train(*RUN.split(), *own, *flags.split(), script=script, folder="fast")
    assert notes(capsys) == [] and len(runs) > 3 * 19
    without_fast(script, monkeypatch)
    train(*RUN.split(), *own, *flags.split(), script=script, folder="plain")
    assert read("config", "fast")["backend"]["network"].endswith("+fused")
    assert read("config", "plain")["backend"]["network"] == "torch"
    for ours, theirs in zip(rows("fast"), rows("plain"), strict=True):
        assert list(ours) == list(theirs)
        for tag in (tag for tag in ours if tag.startswith(("losses/", "charts/episodic", "charts/mean"))):
            assert ours[tag] == pytest.approx(theirs[tag], rel=2e-3, abs=2e-5), tag
    for part in ("agent", "optimizer"):  # a step of Adam moves a weight by 1e-3
        torch.testing.assert_close(*(numbers(checkpoint(run)[part]) for run in ("fast", "plain")), atol=5e-5, rtol=1e-3)


def numbers(saved):
    return saved.get("state", saved)


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1"])
def test_a_run_learns_what_the_lesson_does(name, task, monkeypatch, capsys):
    assert_trains_as_the_lesson(name, f"--gym-id {task}", monkeypatch, capsys)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ppo-1", "--no-norm-adv --no-clip-vloss --max-grad-norm 0 --vf-coef 2"),
        ("ppo-1", "--adv-floor 5 --ent-coef 0.5 --clip-coef 0.001"),
        ("ppo-1", "--target-kl 0 --update-epochs 3 --observe-action --observe-reward"),
        ("ppo-1", "--gym-id Pendulum-v1 --ent-coef 0.5 --init-log-std -1 --clip-coef 0.001"),
        ("gru", "--gym-id Taxi-v4"),  # which has a mask
        ("lstm", "--rnn-hidden-dim 37"),
        ("mamba", "--mamba-lr 2e-4 --d-state 3 --d-conv 2 --expand 1"),
        ("mamba2", "--scan torch"),
        ("mamba2", "--num-layers 2 --adv-floor 0 --no-amsgrad"),
        ("mamba", "--d-conv 1"),
        ("gru", "--rnn-skip"),
        ("ppo-4", "--gym-id Taxi-v4"),
        ("lstm", "--num-layers 3 --rnn-hidden-dim 9"),
        ("trxl", "--trxl-num-layers 2 --trxl-memory-length 5 --trxl-positional-encoding learned"),
        ("gtrxl", "--trxl-positional-encoding absolute"),
        ("gru", "--layer-norm --muon --hidden-dim 32"),
        ("gru", "--gym-id vector/CartPole-v1"),  # which spends steps on resets
    ],
)
def test_so_it_does_with_other_flags(name, flags, monkeypatch, capsys):
    assert_trains_as_the_lesson(name, flags, monkeypatch, capsys)


def test_an_edited_loss_is_the_one_that_trains(monkeypatch):
    """This edit would pass any check at the start: it waits for the second update."""
    plain, calls = ppo.ppo_loss, []

    def edited(*arguments):
        calls.append(None)
        loss, stats = plain(*arguments)
        return loss * (len(calls) <= 2), stats

    monkeypatch.setattr(ppo, "ppo_loss", edited)
    train(script=ppo)
    assert [norm > 0 for norm in logged("losses/grad_norm")] == [True, False]


def test_an_edited_core_is_the_one_that_acts(monkeypatch):
    plain, lengths = ppo_lstm.Core.forward, []

    def edited(self, x, state, starts):
        lengths.append(x.shape[:2])
        return plain(self, x, state, starts)

    monkeypatch.setattr(ppo_lstm.Core, "forward", edited)
    train()
    assert lengths.count((2, 1)) == 2 * (4 + 1)  # each step of two rollouts, and the value after them


def test_an_edited_optimiser_is_the_one_that_steps(monkeypatch):
    monkeypatch.setattr(ppo_lstm, "make_optimizer", lambda agent, _: torch.optim.SGD(agent.parameters(), momentum=0.9))
    train()
    assert {key for state in checkpoint()["optimizer"]["state"].values() for key in state} == {"momentum_buffer"}


def train_after(edit, monkeypatch):
    """The last weights of a run in which `edit(agent, optimizer)` gives the optimiser."""
    plain = ppo_lstm.make_optimizer
    monkeypatch.setattr(ppo_lstm, "make_optimizer", lambda agent, args: edit(agent, plain(agent, args)))
    train()
    return checkpoint()["agent"]


def hook_the_step(agent, optimizer):
    optimizer.register_step_post_hook(lambda *_: agent.critic[0].bias.data.zero_())
    return optimizer


def hook_the_gradient(agent, optimizer):
    agent.critic[0].bias.register_hook(torch.zeros_like)
    return optimizer


def hook_the_layer(agent, optimizer):
    agent.critic[0].register_forward_hook(lambda _, inputs, output: 0 * output)
    return optimizer


def freeze(agent, _):
    agent.critic.requires_grad_(False)
    return torch.optim.Adam([weight for weight in agent.parameters() if weight.requires_grad])


@pytest.mark.parametrize("edit", [hook_the_step, hook_the_gradient, hook_the_layer, freeze])
def test_hooks_and_frozen_weights_take_effect(edit, monkeypatch):
    weights = train_after(edit, monkeypatch)  # each edit holds the critic's first bias at 0
    assert weights["actor.0.bias"].any()
    assert not weights["critic.0.bias"].any()
    if edit is hook_the_layer:
        assert logged("charts/mean_value")[0] == 0  # in acting too


def test_a_users_own_distribution_is_the_one_that_trains(monkeypatch):
    class Capped(ppo.Gaussian):
        def logprob_and_entropy(self, mean, actions):  # as the plain one at the start, where the entropy is 1.419
            logprob, entropy = super().logprob_and_entropy(mean, actions)
            return logprob, entropy.clamp(max=1.42)

    monkeypatch.setattr(ppo, "make_distribution", lambda *_: Capped(1))
    train("--gym-id", "Pendulum-v1", "--ent-coef", 100, "--learning-rate", 0.1, script=ppo)
    assert max(logged("losses/entropy")) == pytest.approx(1.42, abs=1e-6)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (sac, "--gym-id Hopper-v5"),
        (sac_core, "--batch-length 6 --burn-in 2"),
        (sac_core, "--batch-length 6 --burn-in 2 --gym-id CartPole-v1"),
    ],
)
def test_sac_learns_what_its_lesson_does(script, flags, monkeypatch, capsys):
    words = f"{flags} --hidden-dim 10 --batch-size 6 --learning-starts 20 --total-timesteps 32 --device cpu".split()
    runs = counting_runs(monkeypatch)
    script.main([*words, "--run-dir", "fast"])
    assert notes(capsys) == [] and len(runs) >= 10
    without_fast(script, monkeypatch)
    script.main([*words, "--run-dir", "plain"])
    for part in ("agent", "target"):
        torch.testing.assert_close(checkpoint("fast")[part], checkpoint("plain")[part], atol=2e-5, rtol=1e-4)
