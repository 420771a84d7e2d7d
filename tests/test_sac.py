"""sac.py against algorithm 1 of arXiv 1812.05905, transcribed a transition at a time on torch.distributions."""

import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from test_cores import randomise
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from toy_envs import Counter, Shaped, register

import sac

CPU = torch.device("cpu")


def policy(agent, obs):
    mean, log_std = agent.actor.layers(obs).chunk(2)
    return TransformedDistribution(Normal(mean, log_std.clamp(-20, 2).exp()), TanhTransform(cache_size=1))


def draw(agent, obs, noise):
    """An action by the reparametrisation trick, and its log-density."""
    squashed = policy(agent, obs)
    action = squashed.transforms[0](squashed.base_dist.loc + squashed.base_dist.scale * noise)
    return action, squashed.log_prob(action).sum()


def q_value(critics, i, obs, action):
    x = torch.cat([obs, action])
    layers = [(weight[i], bias[i, 0]) for weight, bias in zip(critics.weights, critics.biases)]
    *hidden, (last_weight, last_bias) = layers
    for weight, bias in hidden:
        x = (x @ weight + bias).relu()
    return (x @ last_weight + last_bias)[0]


def made_up(script, args):
    """An agent for Hopper's 11 observations and 3 actions, a different target, and 6 transitions, all in float64."""
    agent = randomise(script.Agent(args, script.set_up(args))).double()
    discounts = args.gamma * torch.tensor([1.0, 0, 1, 1, 0, 1])
    columns = (torch.randn(6, 11), torch.randn(6, 3).tanh(), torch.randn(6), discounts, torch.randn(6, 11))
    return agent, randomise(copy.deepcopy(agent.critics)), script.Batch(*(x.double() for x in columns))


def descend(weights, loss):
    """A step of plain gradient descent at the rate 0.1."""
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights)):
        weight.data -= 0.1 * gradient


def descenders(agent, *others):
    return {
        "critic_optimizer": torch.optim.SGD([*agent.critics.parameters(), *others], 0.1),
        "actor_optimizer": torch.optim.SGD([*agent.actor.parameters(), agent.log_alpha], 0.1),
    }


def bellman_loss(agent, target, batch, alpha):
    total = 0
    for obs, action, reward, discount, next_obs, noise in zip(*batch, torch.randn_like(batch.actions)):
        next_action, logprob = draw(agent, next_obs, noise)
        y = reward + discount * (min(q_value(target, i, next_obs, next_action) for i in (0, 1)) - alpha * logprob)
        total += sum((q_value(agent.critics, i, obs, action) - y.item()) ** 2 / 2 for i in (0, 1))
    return total / len(batch.obs)


def improve_actor(agent, batch, autotune):
    actor_total = alpha_total = 0
    for obs, noise in zip(batch.obs, torch.randn_like(batch.actions)):
        action, logprob = draw(agent, obs, noise)
        actor_total += agent.log_alpha.exp().item() * logprob
        actor_total -= min(q_value(agent.critics, i, obs, action) for i in (0, 1))
        alpha_total += -agent.log_alpha * (logprob.item() - 3)
    descend(list(agent.actor.parameters()), actor_total / len(batch.obs))
    descend([agent.log_alpha], autotune * alpha_total / len(batch.obs))


def follow(target, agent, tau):
    for slow, fast in zip(target.parameters(), agent.critics.parameters()):
        slow.data = tau * fast.data + (1 - tau) * slow.data


@pytest.mark.parametrize("autotune", [True, False])
def test_an_update_is_the_papers(autotune):
    args = sac.Args("Hopper-v5", hidden_dim=8, tau=0.2, autotune=autotune, device="cpu")
    agent, target, batch = made_up(sac, args)
    ours, our_target = copy.deepcopy((agent, target))
    torch.manual_seed(5)
    sac.learn(ours, our_target, descenders(ours), batch, args)

    torch.manual_seed(5)
    descend(list(agent.critics.parameters()), bellman_loss(agent, target, batch, agent.log_alpha.exp()))
    improve_actor(agent, batch, autotune)
    follow(target, agent, 0.2)
    torch.testing.assert_close([ours.state_dict(), our_target.state_dict()], [agent.state_dict(), target.state_dict()])


def test_a_saturated_action_keeps_a_finite_density():
    action, logprob = sac.squash(torch.tensor([50.0]), torch.zeros(1), torch.zeros(1))
    assert action == 1 and logprob.item() == pytest.approx(100 - math.log(4) - math.log(2 * math.pi) / 2)


class Steered(Counter):
    action_space = spaces.Box(-1, 1, (1,))


def prepare(gym_id, **settings):
    args = sac.Args(gym_id, hidden_dim=8, device="cpu", **settings)
    envs = sac.set_up(args)
    envs.reset()
    return sac.Agent(args, envs), envs, args


@pytest.mark.parametrize(("limit", "discount"), [(2, 0.99), (3, 0)], ids=["cut off", "terminated"])
@pytest.mark.filterwarnings("ignore:.*share an object")
def test_the_replay_keeps_the_latest_transitions_and_knows_a_time_limit(limit, discount, monkeypatch):
    agent, envs, args = prepare(register(monkeypatch, Steered), max_episode_steps=limit, buffer_size=2, batch_size=99)
    replay = sac.Replay(args, envs)
    for step in range(2 * limit):
        replay.add(sac.play(agent, envs, args, step, sac.Meters(CPU)))
    batch = replay.sample()
    t, last = batch.obs[:, 0], batch.obs[:, 0] == limit - 1
    assert set(t.tolist()) == {limit - 2, limit - 1}
    torch.testing.assert_close(batch.discounts, torch.where(last, discount, 0.99))
    assert torch.equal(batch.next_obs[batch.discounts > 0, 0], t[batch.discounts > 0] + 1)


@pytest.mark.parametrize("step", [0, 10**6], ids=["at random", "by the policy"])
@pytest.mark.filterwarnings("ignore:.*symmetric")
def test_the_task_gets_the_stored_action_stretched_to_its_bounds(step, monkeypatch):
    actions = spaces.Box(np.float32([[0, -5]]), np.float32([[10, -3]]))
    gym_id = register(monkeypatch, Shaped, observation_space=spaces.Box(-1, 1, (2,)), action_space=actions)
    agent, envs, args = prepare(gym_id)
    ((a, b),) = sac.play(agent, envs, args, step, sac.Meters(CPU)).actions.tolist()
    assert envs.vector.envs[0].unwrapped.actions[0][0].tolist() == pytest.approx([5 + 5 * a, -4 + b], abs=1e-5)
