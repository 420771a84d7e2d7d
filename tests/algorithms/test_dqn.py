"""DQN's mathematics, against slow transcriptions of the papers, and its loop."""

import copy
import itertools
import math
import os
import re
import shutil
import sys
from collections import defaultdict
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from platforms import needs_memory_size, needs_peak_memory
from replay_games import Game
from tiny_dqn import TINY, spy, train
from tiny_runs import ALONE, ROOT, checkpoint, logged, read, rows, same_weights, spawn

from rightnet import dqn_atari as dqn

IMPROVEMENTS = {"double": True, "dueling": True, "num_atoms": 5, "n_step": 3, "prioritized": True, "noisy": True}


# ---------------------------------------------------- The papers ----------------------------------------------------


def huber(error):
    return error**2 / 2 if abs(error) <= 1 else abs(error) - 1 / 2


def algorithm_1(probabilities, reward, discount, v_min, v_max):
    """The projection of arXiv 1707.06887. As printed, it would lose the mass that lands exactly on an atom."""
    m, spacing = [0.0] * len(probabilities), (v_max - v_min) / (len(probabilities) - 1)
    for j, p in enumerate(probabilities):
        b = (min(max(reward + discount * (v_min + j * spacing), v_min), v_max) - v_min) / spacing
        lower, upper = math.floor(b), math.ceil(b)
        m[lower] += p * (upper - b) if lower < upper else p
        m[upper] += p * (b - lower)
    return m


def noisy_layer(layer, x, noise):
    """Equations 9 to 11 of arXiv 1706.10295, with the whole matrix of noise built."""
    f = [math.copysign(math.sqrt(abs(e)), e) for e in noise.tolist()]
    f_in, f_out = f[: len(x)], f[len(x) :]
    weight = layer.mu.weight + layer.sigma.weight * torch.tensor([[i * j for i in f_in] for j in f_out])
    return weight @ x + layer.mu.bias + layer.sigma.bias * torch.tensor(f_out)


def network(agent, obs, args, noise):
    """For one observation, each action's Q-value, and with atoms each action's probabilities."""

    def linear(layer, x):
        return noisy_layer(layer, x, noise(layer)) if args.noisy else layer.weight @ x + layer.bias

    def stream(layers):
        return linear(layers[2], linear(layers[0], features).relu())

    first = agent.parts["vector"][0]
    features = (first.weight @ torch.tensor(obs["vector"]) + first.bias).relu()
    outputs = stream(agent.actions).split(args.num_atoms)
    if args.dueling:  # equation 9 of arXiv 1511.06581, which arXiv 1710.02298 applies to each atom's logit
        value = stream(agent.value)
        outputs = [value + advantage - sum(outputs) / len(outputs) for advantage in outputs]
    if args.num_atoms == 1:
        return [output[0] for output in outputs], None
    atoms = [args.v_min + i * (args.v_max - args.v_min) / (args.num_atoms - 1) for i in range(args.num_atoms)]
    distributions = [output.exp() / output.exp().sum() for output in outputs]
    return [sum(z * p for z, p in zip(atoms, distribution)) for distribution in distributions], distributions


def one_transition(game, transition, agent, target, noises):
    """Its loss, the error that prioritises it, and its Q-value."""
    args, (reward, discount, next_obs) = game.args, game.look_ahead(transition)
    q, p = network(agent, transition.obs, args, lambda layer: noises[layer][-1])
    with torch.no_grad():
        next_q, next_p = network(target, next_obs, args, lambda layer: noises[layer][0])
        online_q, _ = network(agent, next_obs, args, lambda layer: noises[layer][0])
    best, action = np.argmax(online_q if args.double else next_q), transition.action
    if args.num_atoms == 1:
        error = reward + discount * next_q[best] - q[action]
        loss, error = huber(error) if args.huber else error**2 / 2, abs(error)
    else:
        m = algorithm_1(next_p[best].tolist(), reward, discount, args.v_min, args.v_max)
        loss = -sum(m_i * p_i.log() for m_i, p_i in zip(m, p[action]))
        error = sum(m_i * (m_i / p_i).log() for m_i, p_i in zip(m, p[action]) if m_i > 0)
    return loss, error.item(), q[action].item()


# --------------------------------------------------- Mathematics ---------------------------------------------------


@pytest.mark.parametrize(
    "flags",
    [flags for count in range(7) for flags in itertools.combinations(IMPROVEMENTS, count)] + [("huber",)],
    ids=lambda flags: "+".join(flags).replace("huber", "no-huber") or "plain",
)
def test_an_update_is_that_of_the_papers(flags, monkeypatch):
    sizes = {"num_envs": 2, "frame_stack": 2, "buffer_size": 24, "batch_size": 12, "hidden_dim": 6, "v_min": -2.0}
    values = IMPROVEMENTS | {"huber": False}
    game = Game(**sizes, v_max=4.0, total_timesteps=100, **{flag: values[flag] for flag in flags}).play(20)
    args, replay, kept = game.args, game.replay, game.kept()
    args.max_grad_norm = 0
    if args.prioritized:
        game.reprioritize(list(kept), np.linspace(0.2, 5, len(kept)))
    agent, target = dqn.Agent(args, game.envs), dqn.Agent(args, game.envs)
    with torch.no_grad():
        for parameter in [*agent.parameters(), *target.parameters()]:
            parameter.uniform_(-0.5, 0.6)
    draws, noises, samples = spy(monkeypatch, torch, "randn"), defaultdict(list), spy(monkeypatch, replay, "sample")
    for layer in [*agent.modules(), *target.modules()]:
        if isinstance(layer, dqn.NoisyLinear):
            layer.register_forward_hook(lambda layer, *_: noises[layer].append(draws[-1][1]))

    stats = dqn.learn(partial(dqn.fit, agent, target, torch.optim.SGD(agent.parameters(), 0), args), replay, 25, args)

    [(_, slots)] = samples
    losses, errors, q_values = zip(*(one_transition(game, kept[slot], agent, target, noises) for slot in slots))
    total, beta = sum(transition.priority for transition in kept.values()), 0.4 + 0.6 * 25 / 100
    weights = [(len(kept) * kept[slot].priority / total) ** -beta for slot in slots]
    loss = sum(weight / max(weights) * loss for weight, loss in zip(weights, losses)) / len(slots)
    gradients = torch.autograd.grad(loss, list(agent.parameters()))
    norm = math.sqrt(sum(gradient.square().sum() for gradient in gradients))
    expected = {"losses/td_loss": loss.item(), "losses/q_values": np.mean(q_values), "losses/grad_norm": norm}
    assert stats.pop("charts/mean_value") > stats["losses/q_values"]  # the best actions', not the taken ones'
    assert {tag: value.item() for tag, value in stats.items()} == pytest.approx(expected, abs=1e-4)
    for parameter, gradient in zip(agent.parameters(), gradients):
        torch.testing.assert_close(parameter.grad, gradient, atol=1e-5, rtol=1e-4)
    assert all(parameter.grad is None for parameter in target.parameters())
    if args.prioritized:
        assert replay.tree.leaves[slots] == pytest.approx(np.sqrt(errors), abs=1e-3)


def test_the_huber_loss_clips_the_error_in_the_gradient():
    q = torch.tensor([7.9, 10.4, 10.9, 11.4, 40.9], requires_grad=True)
    losses, errors = dqn.td_loss(q, torch.full((5,), 10.0), dqn.Batch({}, None, torch.ones(5), 0.99, {}))
    losses.sum().backward()
    assert errors.tolist() == pytest.approx([3, 0.5, 0, 0.5, 30], abs=1e-5)
    assert q.grad.tolist() == pytest.approx([-1, -0.5, 0, 0.5, 1], abs=1e-5)


@pytest.mark.parametrize(("double", "value"), [(False, 9), (True, 2)])
def test_with_double_the_agent_chooses_and_the_target_values(double, value):
    game = Game(num_envs=1, buffer_size=3, hidden_dim=2)
    agent = dqn.Agent(game.args, game.envs)
    target = copy.deepcopy(agent)
    for net, q_values in ((agent, [5.0, 7.0, 6.0]), (target, [9.0, 2.0, 4.0])):
        net.actions[2].load_state_dict({"weight": torch.zeros(3, 2), "bias": torch.tensor(q_values)})
    assert dqn.next_outcomes(agent, target, game.envs.obs, double).item() == value


@pytest.mark.parametrize(("v_min", "v_max", "num_atoms"), [(-10, 10, 51), (-2, 2, 5), (0, 1, 2)])
@pytest.mark.parametrize("scale", [1, 100])
def test_the_categorical_loss_is_that_of_algorithm_1(v_min, v_max, num_atoms, scale):
    """Many of these returns land exactly on an atom, or beyond the last."""
    torch.manual_seed(0)
    cases = list(itertools.product([0, 1, -2, 0.4, 0.123, 50, -50], [0, 0.5, 0.99, 1]))
    (rewards, discounts), atoms = torch.tensor(cases).T, torch.linspace(v_min, v_max, num_atoms)
    logits, next_logits = scale * torch.randn(2, len(cases), num_atoms).clamp(-1, 1)
    next_p, log_p = next_logits.softmax(1), logits.double() - logits.double().exp().sum(1, keepdim=True).log()
    m = torch.tensor([algorithm_1(p.tolist(), *case, v_min, v_max) for p, case in zip(next_p, cases)])
    projected = dqn.project(next_p, rewards[:, None] + discounts[:, None] * atoms, atoms)
    assert np.allclose(projected, m, atol=1e-5) and np.allclose(projected.sum(1), 1)

    batch = dqn.Batch({}, None, rewards, discounts, {})
    losses, errors = dqn.categorical_loss(logits.requires_grad_(), next_logits, batch, atoms)
    losses.sum().backward()
    assert np.allclose(losses.detach(), -(m * log_p).sum(1), atol=2e-5 * scale)
    assert np.allclose(errors, (m * (m.log() - log_p)).nansum(1), atol=1e-4 * scale)
    assert np.allclose(logits.grad, log_p.exp() - m, atol=1e-5)


def test_a_distribution_that_is_already_right_has_no_negative_error():
    torch.manual_seed(0)
    logits, batch = torch.randn(100, 5), dqn.Batch({}, None, torch.zeros(100), torch.ones(100), {})
    _, errors = dqn.categorical_loss(logits, logits, batch, torch.linspace(-2, 2, 5))
    assert 0 <= errors.min() <= errors.max() < 1e-5


def test_a_noisy_layer_starts_as_in_the_paper_and_is_noisy_only_in_training():
    torch.manual_seed(0)
    layer, x = dqn.NoisyLinear(16, 200, std=0.5), torch.randn(1, 16)
    assert all(-1 / 4 <= mu.min() < -0.2 and 0.2 < mu.max() <= 1 / 4 for mu in layer.mu.parameters())
    assert all((sigma == 0.5 / 4).all() for sigma in layer.sigma.parameters())
    assert not torch.equal(layer(x), layer(x))
    torch.testing.assert_close(layer.eval()(x), x @ layer.mu.weight.T + layer.mu.bias)


@pytest.mark.parametrize("num_atoms", [1, 5])
def test_actions_are_the_best_but_for_a_share_of_epsilon(num_atoms):
    game = Game(num_envs=1, buffer_size=3, hidden_dim=4, num_atoms=num_atoms, end_e=0.3, v_min=-100, v_max=100)
    agent, obs = dqn.Agent(game.args, game.envs), {"vector": game.envs.obs["vector"].expand(10_000, -1)}
    with torch.no_grad():
        best = np.argmax(network(agent, {"vector": obs["vector"][0].numpy()}, game.args, None)[0])
    for actions, epsilon in ((agent.explore(obs, 0.6), 0.6), (agent.act(obs), 0.3), (agent.act(obs, greedy=True), 0)):
        shares = [epsilon / 3 + (1 - epsilon) * (action == best) for action in range(3)]
        assert np.bincount(actions, minlength=3) / 10_000 == pytest.approx(shares, abs=0.05 * epsilon)


# ----------------------------------------------------- The loop -----------------------------------------------------


@pytest.mark.parametrize("num_envs", [1, 3, 4, 16])
def test_updates_and_target_copies_keep_their_ratio_to_steps(num_envs, monkeypatch):
    updates, copies = spy(monkeypatch, dqn, "learn"), []
    monkeypatch.setattr(dqn.Agent, "load_state_dict", lambda *_: copies.append(len(updates)))
    periods = ["--learning-starts=48", "--target-network-frequency=20", "--log-interval=100"]
    train("--num-envs", num_envs, "--total-timesteps=240", "--buffer-size=48", *periods)
    steps = [num_envs * math.ceil(step / num_envs) for step in range(241)]  # where each count is first reached
    assert [args[2] for args, _ in updates] == steps[52::4]
    assert copies == [max(0, step - 48) // 4 for step in steps[20::20]]
    assert logged("global_step") == [steps[100], steps[200], 240]


@pytest.mark.parametrize(("flag", "rates"), [("--anneal-lr", [0.4, 0.3, 0.2, 0.1]), ("--no-anneal-lr", [0.4] * 4)])
def test_the_rate_falls_in_a_line_if_asked(flag, rates):
    train("--num-envs=4", "--total-timesteps=16", "--log-interval=4", "--learning-rate=0.4", flag)
    assert logged("charts/learning_rate") == pytest.approx(rates)
    assert checkpoint()["optimizer"]["param_groups"][0]["lr"] == pytest.approx(rates[-1])


def test_a_long_log_interval_does_not_delay_checkpoints(monkeypatch):
    saved = []
    monkeypatch.setattr(dqn.Run, "save", lambda run: (saved.append(run.meters.updates), setattr(run, "saved_at", 1e99)))
    train(
        "--num-envs=1",
        "--train-frequency=1",
        "--learning-starts=0",
        "--total-timesteps=25",
        "--save-interval=10",
        "--log-interval=800",
    )
    assert saved == [0, 10, 20, 25]


@pytest.mark.parametrize(("steps", "equal"), [(48, True), (44, False)])
def test_the_target_is_a_copy_from_the_last_period(steps, equal):
    train("--total-timesteps", steps, "--no-anneal-lr")
    train("--total-timesteps", steps // 12 * 12, "--no-anneal-lr", folder="then")
    now, then = checkpoint(), checkpoint("then")
    torch.testing.assert_close(now["target"], then["agent"], atol=0, rtol=0)
    assert same_weights("run", "then") == equal


@pytest.mark.parametrize(
    ("flags", "epsilons"),
    [(["--start-e=0.9", "--end-e=0.1"], [0.7, 0.5, 0.3, 0.1, 0.1, 0.1, 0.1]), (["--noisy"], [0] * 7)],
)
def test_epsilon_falls_in_a_line_after_random_play(flags, epsilons, monkeypatch):
    calls = spy(monkeypatch, dqn.Agent, "explore")
    train(
        "--num-envs=4",
        "--total-timesteps=36",
        "--exploration-steps=16",
        "--learning-starts=4",
        "--log-interval=4",
        *flags,
    )
    assert [args[2] for args, _ in calls] == logged("charts/epsilon")[1:]
    assert logged("charts/epsilon")[:8] == pytest.approx([1, *epsilons])


def test_beta_rises_in_a_line_to_1(monkeypatch):
    calls = spy(monkeypatch, dqn.PrioritizedReplay, "weights")
    train("--prioritized", "--priority-beta=0.52")
    assert [args[2] for args, _ in calls] == pytest.approx([0.52 + step / 100 for step in range(12, 49, 4)])


def test_the_optimiser_takes_its_settings_from_the_flags(monkeypatch):
    calls = spy(monkeypatch, dqn, "descend")
    train("--learning-rate=0.02", "--adam-eps=0.003", "--max-grad-norm=0.7")
    optimizer, _, max_norm = calls[0][0]
    assert (optimizer.defaults["lr"], optimizer.defaults["eps"], max_norm) == (0.02, 0.003, 0.7)


@needs_peak_memory
def test_a_row_has_the_means_of_its_updates_and_no_loss_before_the_first(monkeypatch):
    updates = spy(monkeypatch, dqn, "learn")
    train("--gym-id=toy_envs:Counter-v0", "--total-timesteps=45")
    assert logged("global_step") == [8, 16, 24, 32, 40, 44] and logged("charts/episodic_return") == [3] * 6
    for tag in ("losses/td_loss", "losses/q_values", "losses/grad_norm"):
        values = [stats[tag].item() for _, stats in updates]
        assert logged(tag) == pytest.approx([np.mean(values[i : i + 2]) for i in range(0, 9, 2)], abs=1e-6)
    before, after = (row.keys() for row in rows()[:2])
    assert {"charts/epsilon", "charts/learning_rate", "charts/SPS", "metrics/peak_rss_GB"} <= before
    assert {"metrics/inference_latency", "metrics/training_time_per_update"} <= after - before


def test_rainbow_trains_on_atari_and_logs_games_and_lives():
    flags = ["--total-timesteps=800", "--learning-starts=792", "--log-interval=800", "--no-save-model"]
    train("--gym-id=ALE/Breakout-v5", "--rainbow", "--max-episode-steps=150", *flags)
    [row] = rows()
    assert 0 < row["charts/life_return"] < row["charts/episodic_return"]
    assert row["losses/td_loss"] == pytest.approx(math.log(51), rel=0.2)


def test_plain_dqn_has_the_parameters_of_the_nature_network():
    args = dqn.parse_args(["--num-envs=1"])
    agent = dqn.Agent(args, dqn.Envs(args, torch.device("cpu")))
    assert sum(parameter.numel() for parameter in agent.parameters()) == 1_686_180


@pytest.mark.parametrize("flags", [[], ["--rainbow"]])
def test_a_seed_fixes_the_weights(flags):
    for folder, seed in (("run", 1), ("again", 1), ("other", 2)):
        train(*flags, "--seed", seed, folder=folder)
    assert same_weights("run", "again") and not same_weights("run", "other")


def test_the_script_trains_alone_in_an_empty_folder():
    shutil.copy(ROOT / "dqn_atari.py", ".")
    process = spawn("--rainbow", program=[sys.executable, "-c", ALONE, "dqn_atari.py", "CartPole-v1", *TINY])
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert read("summary", "0")["status"] == "finished" and logged("losses/td_loss", "0")


# ----------------------------------------------------- Settings -----------------------------------------------------


def changes(*flags, base=()):
    before, after = (asdict(dqn.parse_args(list(words))) for words in (base, [*base, *flags]))
    return {name: value for name, value in after.items() if value != before[name]}


def test_the_default_is_plain_dqn():
    expected = {"batch_size": 32, "learning_rate": 1e-4, "train_frequency": 4, "target_network_frequency": 1000}
    expected |= {"start_e": 1, "end_e": 0.01, "exploration_steps": 1e6, "buffer_size": 500_000, "gamma": 0.99}
    expected |= {"learning_starts": 80_000, "frame_stack": 4, "clip_rewards": True, "norm_reward": False}
    expected |= {"double": False, "dueling": False, "num_atoms": 1, "n_step": 1, "prioritized": False, "noisy": False}
    args = dqn.parse_args([])
    assert {name: getattr(args, name) for name in expected} == expected


def test_rainbow_has_the_settings_of_its_paper():
    """Table 1 of arXiv 1710.02298, which counts frames."""
    expected = IMPROVEMENTS | {"num_atoms": 51, "v_min": -10, "v_max": 10, "priority_alpha": 0.5, "priority_beta": 0.4}
    expected |= {"learning_rate": 0.0000625, "adam_eps": 1.5e-4, "start_e": 0, "end_e": 0, "noisy_std": 0.5}
    expected |= {"learning_starts": 80_000 / 4, "target_network_frequency": 32_000 / 4}
    args = dqn.parse_args(["--rainbow"])
    assert {name: getattr(args, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("base", "flags", "expected"),
    [
        ([], ["--noisy"], {"noisy": True, "start_e": 0, "end_e": 0}),
        (["--rainbow"], ["--no-noisy"], {"noisy": False, "start_e": 1, "end_e": 0.01}),
        (["--rainbow"], ["--end-e=0.1", "--double", "False"], {"end_e": 0.1, "double": False}),
        (["--rainbow"], ["--n-atoms=1", "--learning-rate=1e-4"], {"num_atoms": 1, "learning_rate": 1e-4}),
        (["--rainbow", "--gym-id=CartPole-v1"], ["--n-step=7"], {"n_step": 7}),
    ],
)
def test_a_flag_overrides_its_preset_and_nothing_else(base, flags, expected):
    assert changes(*flags, base=base) == expected


def test_rainbow_has_every_improvement_on_vectors_too():
    args = dqn.parse_args(["--gym-id=CartPole-v1", "--rainbow"])
    assert args.double and args.dueling and args.prioritized and args.noisy and args.n_step > 1 and args.num_atoms == 51


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--gym-id=Pendulum-v1", "not in a Discrete space: use ppo.py"),
        ("--buffer-size=5", "--buffer-size 5 .* at least 6"),
        ("--total-timesteps=1", "--total-timesteps 1 .* at least 2"),
        ("--v-min=1e6", "--v-min .* not below --v-max"),
        ("--v-max=nan", "--v-max nan"),
        ("--adam-eps=0", "--adam-eps"),
        ("--n-step=0", "--n-step 0"),
        ("--priority-alpha=1.5", "--priority-alpha 1.5"),
        pytest.param("--buffer-size=1e14", "--buffer-size .* GB: give at most", marks=needs_memory_size),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(flag, message):
    with pytest.raises(SystemExit, match=message):
        train(flag)
    assert not Path("run").exists()


@needs_memory_size
def test_the_suggested_buffer_size_is_the_largest_that_is_accepted(monkeypatch):
    sysconf, machine = os.sysconf, {"SC_PAGE_SIZE": 1000, "SC_PHYS_PAGES": 1_010_000}
    monkeypatch.setattr(os, "sysconf", lambda name: machine.get(name) or sysconf(name))
    monkeypatch.setattr("rightnet.assistant.machine.limits.PROC", Path("nowhere"))  # so no swap
    with pytest.raises(SystemExit, match=r"this machine has 1\.0 GB") as refusal:
        train("--buffer-size=1e6")
    most = int(re.findall(r"at most (\d+)", str(refusal.value))[0])
    with pytest.raises(SystemExit, match=f"at most {most}"):
        train("--buffer-size", most + 1)
    train("--buffer-size", most)


def test_a_run_too_short_to_learn_says_so(capsys):
    train("--learning-starts=48")
    assert "nothing is learned" in capsys.readouterr().err and not logged("losses/td_loss")


@pytest.mark.parametrize("flags", [[], ["--rainbow"]])
def test_a_non_finite_loss_ends_the_run_and_spares_the_checkpoint(flags):
    with pytest.raises(SystemExit, match=r"non-finite loss.*--learning-rate"):
        train("--learning-rate=1e18", "--save-interval=1", *flags)
    assert read("summary")["status"] == "failed"
    assert all(weight.isfinite().all() for weight in checkpoint()["agent"].values())
