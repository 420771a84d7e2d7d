"""Algorithm 1 of arXiv 1812.05905, a transition at a time on torch.distributions. CQL builds on it."""

import copy

import torch
from core_cases import randomise
from torch.distributions import Normal, TanhTransform, TransformedDistribution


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
