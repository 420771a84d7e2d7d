"""a2c.py against algorithm S3 of its paper, transcribed a step at a time."""

import pytest
import torch
from core_cases import randomise
from tiny_runs import checkpoint

from rightnet import a2c

CPU = torch.device("cpu")


def transcribed_gradients(agent, length, limit, steps, args):
    """Counter shows (t, 100 + t) and pays 1. It terminates at t = length, and is cut off at t = limit."""

    def network(t):
        logits, value = agent({"vector": torch.tensor([[t, 100.0 + t]])})
        return torch.distributions.Categorical(logits=logits[0]), value[0]

    total = 0
    for actions in steps:
        times = [n % min(length, limit) for n in range(len(actions))]
        R = network(times[-1] + 1)[1].detach()
        for t, action in zip(times[::-1], actions.flip(0)):
            if t + 1 == min(length, limit):
                R = 0 if t + 1 == length else network(t + 1)[1].detach()
            R = 1 + args.gamma * R
            policy, V = network(t)
            total += -policy.log_prob(action[0]) * (R - V).detach() - args.ent_coef * policy.entropy()
            total += args.vf_coef * (R - V) ** 2 / 2
    return torch.autograd.grad(total / steps.numel(), list(agent.parameters()))


@pytest.mark.parametrize(("length", "limit"), [(3, 9), (9, 3), (20, 20)], ids=["ends", "is cut off", "goes on"])
def test_the_gradient_is_the_papers(length, limit):
    flags = "--gym-id toy_envs:Counter-v0 --no-norm-obs --no-norm-reward --num-envs 2 --num-steps 7 --gamma 0.9"
    task = ["--env-kwargs", f'{{"length": {length}}}', "--max-episode-steps", str(limit)]
    args = a2c.parse_args([*flags.split(), *task, "--ent-coef", "0.3", "--hidden-dim", "8"])
    envs = a2c.set_up(args)
    envs.reset()
    agent = randomise(a2c.Agent(args, envs))
    agent.encoder.parts["vector"].weight.data[:, 1] /= 100  # or tanh would hide the time
    rollout = a2c.collect_rollout(agent, envs, args, a2c.Meters(CPU))
    ours = torch.autograd.grad(a2c.a2c_loss(agent, rollout, args)[0], list(agent.parameters()))
    torch.testing.assert_close(ours, transcribed_gradients(agent, length, limit, rollout.actions, args))


def test_the_first_step_is_rmsprops():
    """Its mean square is then (1 - α) g², so each weight moves by the rate / √(1 - α), whatever its gradient."""
    for folder, rate in (("still", "0"), ("moved", "0.01")):
        flags = "--total-timesteps 80 --rmsprop-alpha 0.75 --rmsprop-eps 1e-15 --device cpu"
        a2c.main([*flags.split(), "--learning-rate", rate, "--run-dir", folder])
    before, after = (checkpoint(folder)["agent"]["critic.2.weight"] for folder in ("still", "moved"))
    torch.testing.assert_close((after - before).abs(), torch.full_like(before, 0.02))
