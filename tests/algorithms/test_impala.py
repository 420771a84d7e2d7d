"""impala.py against equation 1 and section 4.2 of its paper, transcribed a step at a time."""

import math

import pytest
import torch
from core_cases import randomise

from rightnet import impala

CPU = torch.device("cpu")


def transcribed_target(s, ratios, rewards, discounts, V, args):
    """vₛ = V(xₛ) + Σₜ γ^(t - s) (cₛ … cₜ₋₁) ρₜ (rₜ + γ V(xₜ₊₁) - V(xₜ))"""
    total = V[s]
    for t in range(s, len(rewards)):
        trace = math.prod(discounts[i] * args.vtrace_lambda * min(args.c_clip, ratios[i]) for i in range(s, t))
        total += trace * min(args.rho_clip, ratios[t]) * (rewards[t] + discounts[t] * V[t + 1] - V[t])
    return total


@pytest.mark.parametrize("clips", [(1, 1, 1), (2.5, 0.8, 0.9)])
@pytest.mark.parametrize("rnn_type", ["none", "lstm"])
def test_the_gradient_is_the_papers(rnn_type, clips):
    settings = dict(zip(("rho_clip", "c_clip", "vtrace_lambda"), clips)) | {"rnn_type": rnn_type, "device": "cpu"}
    args = impala.Args(num_envs=3, num_steps=9, hidden_dim=8, max_episode_steps=4, gamma=0.9, ent_coef=0.2, **settings)
    actor = make_actor(args)
    actor.play(impala.Stopwatch(CPU))  # so that the next rollout begins within an episode
    batch = actor.play(impala.Stopwatch(CPU))
    learner, total, all_ratios = randomise(impala.Agent(args, actor.envs)), 0, []
    batch = batch._replace(logprobs=batch.logprobs + torch.randn(3, 9))  # as if the actor were far behind
    for b in range(args.num_envs):
        state, policies, values = {name: x[[b]] for name, x in batch.state.items()}, [], []
        for t in range(args.num_steps + 1):
            logits, value, state = learner.step({"vector": batch.obs["vector"][[b], t]}, state, batch.starts[[b], t])
            policies.append(torch.distributions.Categorical(logits=logits[0]))
            values.append(value[0])
        logprobs = [policy.log_prob(action[0]) for policy, action in zip(policies, batch.actions[b])]
        ratios = [math.exp(new.item() - old) for new, old in zip(logprobs, batch.logprobs[b].tolist())]
        discounts = [0 if start else args.gamma for start in batch.starts[b, 1:]]
        rewards, V = batch.rewards[b].tolist(), [value.item() for value in values]
        v = [transcribed_target(s, ratios, rewards, discounts, V, args) for s in range(args.num_steps + 1)]
        for s in range(args.num_steps):
            total += -min(args.rho_clip, ratios[s]) * logprobs[s] * (rewards[s] + discounts[s] * v[s + 1] - V[s])
            total += args.vf_coef * (v[s] - values[s]) ** 2 / 2 - args.ent_coef * policies[s].entropy()
        all_ratios += ratios
    assert min(all_ratios) < 0.8 and max(all_ratios) > 2.5  # both sides of the clips are met
    weights = list(learner.parameters())
    ours = torch.autograd.grad(impala.impala_loss(learner, batch, args)[0], weights)
    torch.testing.assert_close(ours, torch.autograd.grad(total / 27, weights), atol=1e-4, rtol=1e-4)


def make_actor(args):
    envs = impala.set_up(args)
    envs.reset()
    return impala.Actor(randomise(impala.Agent(args, envs)), envs, 0)


@pytest.mark.parametrize("rnn_type", ["none", "lstm", "gru"])
def test_without_lag_the_learner_computes_the_actors_policy(rnn_type):
    args = impala.Args(num_envs=3, num_steps=5, hidden_dim=8, max_episode_steps=7, rnn_type=rnn_type, device="cpu")
    actor = make_actor(args)
    rollouts = [actor.play(impala.Stopwatch(CPU)) for _ in range(3)]
    batch = impala.Rollout(*(impala.join(parts, CPU) for parts in zip(*rollouts)))
    policy, _, _ = actor.agent(batch.obs, batch.state, batch.starts)
    logprobs, _ = actor.agent.distribution.logprob_and_entropy(policy[:, :-1], batch.actions)
    torch.testing.assert_close(logprobs, batch.logprobs)


@pytest.mark.parametrize(("limit", "reward"), [(2, 10.9), (3, 1)], ids=["cut off", "terminated"])
def test_a_time_limit_is_no_true_end(limit, reward):
    actor = make_actor(impala.Args("toy_envs:Counter-v0", max_episode_steps=limit, norm_reward=False, device="cpu"))
    actor.agent.critic[2].weight.data.zero_()
    actor.agent.critic[2].bias.data.fill_(10)
    rollout = actor.play(impala.Stopwatch(CPU))
    assert rollout.rewards[0, limit - 1].item() == pytest.approx(reward) and rollout.starts[0, limit]


@pytest.mark.parametrize("side", [2, 42, 84])
def test_the_convolutions_see_the_whole_image(side):
    network, image = impala.ConvNet((side, side, 1)), torch.ones(1, side, side, 1, requires_grad=True)
    for weight in network.parameters():
        weight.data.fill_(1)
    network(image).sum().backward()
    assert image.grad.min() > 0
