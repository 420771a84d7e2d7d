"""maml.py against finite differences, and against arXiv 1703.03400 and 1810.06784 transcribed a step at a time."""

import json

import numpy as np
import pytest
import torch
from core_cases import randomise
from tiny_runs import logged, read
from torch.distributions import Normal

from rightnet import maml
from rightnet.tools.play import evaluate

TINY = "--num-tasks 2 --num-envs 3 --max-episode-steps 4 --hidden-dim 3 --device cpu"


def made_up(*flags):
    """An agent and its rollouts in float64. The weights have moved since, so ratios are not 1 and some are clipped."""
    args = maml.parse_args([*TINY.split(), "--inner-lr=0.3", "--clip-coef=0.1", *flags])
    world = maml.make_world(args)
    agent = randomise(maml.Agent(args, world.envs))
    maml.draw_tasks(world, 1, 0)
    policies, rollouts = maml.adapt(agent, world, args)
    rollouts.append(maml.run_episodes(agent, policies[-1], world, args))
    for weight in agent.double().parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return args, agent, [maml.Episodes(*(x.double() for x in episodes)) for episodes in rollouts]


def ratios(weights, episodes, task):
    for obs, action, logprob in zip(episodes.obs[task], episodes.actions[task], episodes.logprobs[task]):
        x = obs
        for layer in range(3):
            x = weights[f"weight{layer}"].T @ x + weights[f"bias{layer}"][0]
            x = x.tanh() if layer < 2 else x
        yield (Normal(x, weights["log_std"][0].exp()).log_prob(action).sum() - logprob).exp()


def papers_loss(agent, rollouts, args, ent_coef=0):
    """With first derivatives only, and no graph through them."""
    total = 0.0
    for task in range(args.num_tasks):
        weights = {name: x.detach().requires_grad_() for name, x in agent.weights.items()}
        for episodes in rollouts[:-1]:
            gain = sum(r * a for r, a in zip(ratios(weights, episodes, task), episodes.advantages[task])) / 12
            steps = torch.autograd.grad(gain, list(weights.values()))
            weights = {name: x + args.inner_lr * step for (name, x), step in zip(weights.items(), steps)}
        for r, a in zip(ratios(weights, rollouts[-1], task), rollouts[-1].advantages[task]):
            total -= min(r.item() * a.item(), np.clip(r.item(), 0.9, 1.1) * a.item()) / 12
        total -= ent_coef * Normal(0, weights["log_std"].exp()).entropy().sum().item()
    return total / args.num_tasks


def slopes(agent, rollouts, args):
    """Along a random direction for each tensor of weights: the outer step's slope, and a central difference."""
    stats = maml.meta_update(agent, torch.optim.SGD(agent.parameters(), 0), rollouts, args)
    assert 0 < stats["losses/clipfrac"] < 1
    assert stats["losses/policy_loss"].item() == pytest.approx(papers_loss(agent, rollouts, args), rel=1e-6)
    ours, differences = [], []
    for weight in agent.parameters():
        direction, start, losses = torch.randn_like(weight), weight.detach().clone(), []
        for shift in (1e-6, -1e-6, 0):
            weight.data = start + shift * direction
            losses += [papers_loss(agent, rollouts, args, args.ent_coef)] if shift else []
        ours.append((weight.grad * direction).sum().item())
        differences.append((losses[0] - losses[1]) / 2e-6)
    return ours, differences


@pytest.mark.parametrize("inner_steps", [1, 2])
def test_the_meta_gradient_equals_finite_differences(inner_steps):
    args, agent, rollouts = made_up(f"--inner-steps={inner_steps}", f"--ent-coef={0.1 * (inner_steps - 1)}")
    ours, differences = slopes(agent, rollouts, args)
    assert ours == pytest.approx(differences, rel=1e-4)


def test_without_second_derivatives_it_is_the_gradient_at_the_adapted_weights():
    args, agent, rollouts = made_up("--first-order")
    ours, differences = slopes(agent, rollouts, args)
    assert ours != pytest.approx(differences, rel=0.05)
    gradients = []
    for task in range(2):
        first, last = (maml.Episodes(*(x[task] for x in episodes)) for episodes in rollouts)
        adapted = {name: x.detach() for name, x in maml.inner_step(dict(agent.weights), first, args).items()}
        gradients.append(torch.func.grad(maml.outer_loss, has_aux=True)(adapted, [last], args)[0])
    for name, weight in agent.weights.items():
        torch.testing.assert_close(weight.grad, (gradients[0][name] + gradients[1][name]) / 2)


@pytest.mark.parametrize(("target_kl", "steps"), [(1e-9, 1), (99, 5)])
def test_the_outer_steps_end_at_the_target_kl(target_kl, steps):
    args, agent, rollouts = made_up(f"--target-kl={target_kl}")
    maml.meta_update(agent, optimizer := torch.optim.Adam(agent.parameters()), rollouts, args)
    assert optimizer.state_dict()["state"][0]["step"] == steps


class Scripted:
    """One task and two episodes, of which the first ends after one step."""

    horizon, acting = 3, maml.Stopwatch(torch.device("cpu"))

    def reset(self):
        self.rewards = iter(torch.tensor([[[1.0, 2]], [[100, 4]], [[100, 8]]]))
        return torch.randn(1, 2, 2)

    def step(self, actions):
        rewards = next(self.rewards)
        return torch.randn(1, 2, 2), rewards, rewards == 1


@pytest.mark.parametrize(("lam", "expected"), [(1, [0, 5, 7, 7]), (0, [0, 1.5, 3.5, 7])])
def test_nothing_counts_after_an_episodes_end(monkeypatch, lam, expected):
    args = maml.parse_args(f"{TINY} --gamma 0.5 --gae-lambda {lam}".split())
    agent = maml.Agent(args, maml.make_world(args).envs)
    monkeypatch.setattr(maml, "fit_baseline", lambda obs, returns, alive: alive.float())  # every value is 1
    episodes = maml.run_episodes(agent, dict(agent.weights), Scripted(), args)
    assert (episodes.returns.tolist(), episodes.lengths.tolist()) == ([[1, 14]], [[1, 3]])
    assert episodes.shares.tolist() == [[0.25, 0, 0, 0.25, 0.25, 0.25]]
    standardised = (expected - np.mean(expected)) / np.std(expected)
    assert episodes.advantages[0, [0, 3, 4, 5]].tolist() == pytest.approx(standardised, abs=1e-6)


def test_each_task_has_a_baseline_of_its_own_which_ignores_what_is_not_alive():
    obs, alive = torch.randn(2, 9, 8, 2), torch.arange(8) < torch.randint(4, 9, (2, 9, 1))
    truth = torch.tensor([3.0, -1])[:, None, None] * obs[..., 0].square() + obs[..., 1] - torch.arange(8) ** 3 / 100
    values = maml.fit_baseline(obs, torch.where(alive, truth, 1e3), alive)
    torch.testing.assert_close(values, truth * alive, atol=0.01, rtol=0)


def test_a_tasks_environments_share_it_and_held_out_tasks_are_new():
    world = maml.make_world(maml.parse_args(TINY.split()))

    def drawn(number, **options):
        maml.draw_tasks(world, 1, number, **options)
        return [tuple(env.unwrapped.task) for env in world.envs.vector.envs]

    a, *_, b = tasks = drawn(0)
    assert tasks == [a] * 3 + [b] * 3 and a != b
    assert not {*tasks, *drawn(1)} & {*drawn(0, held_out=True), *drawn(1, held_out=True)}


@pytest.mark.parametrize("gym_id", ["PointGoal-v0", "PendulumMass-v0", "HalfCheetahDirection-v0", "AntGoal-v0"])
def test_a_run_logs_each_inner_step_and_scores_the_last(gym_id):
    maml.main(f"{TINY} --gym-id {gym_id} --inner-steps 2 --total-timesteps 150 --run-dir run".split())
    before, between, after = (np.array(logged(f"charts/return_step_{n}")) for n in range(3))
    assert logged("global_step") == [72, 144] and (between != after).all()
    assert logged("charts/adaptation_delta") == pytest.approx(after - before, abs=1e-5)
    assert logged("charts/episodic_return") == pytest.approx(after, abs=1e-5)
    assert (read("summary")["episodes"], read("summary")["final_return"]) == (12, pytest.approx(after.mean(), abs=1e-5))
    assert read("summary")["max_logprob_drift"] < 1e-4


@pytest.mark.parametrize("flags", ["", "--observe-action"])
def test_observations_keep_their_scale_within_an_update(monkeypatch, flags):
    """Every episode begins at the origin, and here takes the same actions. So only the scale can change its looks."""
    monkeypatch.setattr(maml.Agent, "forward", lambda _, weights, obs, greedy: torch.rand(2, 3, 2, generator=draws))
    draws, seen, meta_update, reset = torch.Generator(), [], maml.meta_update, maml.World.reset
    monkeypatch.setattr(maml.World, "reset", lambda world: draws.manual_seed(len(seen)) and reset(world))
    monkeypatch.setattr(maml, "meta_update", lambda *given: seen.append(given[2]) or meta_update(*given))
    maml.main(f"{TINY} {flags} --total-timesteps 144 --run-dir run".split())
    assert all(before.obs.equal(after.obs) for before, after in seen)
    origins = [before.obs[0, 0, 0].item() for before, _ in seen]
    assert len(set(origins)) == 3  # between updates, the statistics do take in what was seen


@pytest.mark.long
def test_it_learns_to_adapt_to_held_out_goals(capsys):
    maml.main(["--total-timesteps=3e5", "--learning-rate=2e-3", "--device=cpu", "--run-dir=run"])
    capsys.readouterr()
    evaluate.main(["run", "--episodes", "30", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert len(result["returns"]) == len(result["unadapted"]["returns"]) == 30
    assert result["adaptation_delta"] == pytest.approx(result["mean_return"] - result["unadapted"]["mean_return"])
    assert result["adaptation_delta"] > 1.5 and result["mean_return"] > -6  # standing still gains 0, and scores -7.7
