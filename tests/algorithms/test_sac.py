"""sac.py against algorithm 1 of arXiv 1812.05905, transcribed a transition at a time on torch.distributions."""

import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sac_paper import bellman_loss, descend, descenders, follow, improve_actor, made_up
from toy_envs import Counter, Shaped, register

from rightnet import sac

CPU = torch.device("cpu")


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
    args = sac.Args(gym_id, hidden_dim=8, device="cpu", norm_obs=False, **settings)
    envs = sac.set_up(args, sac.RawEnvs)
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
    ((a, b),) = sac.play(agent, envs, args, step, sac.Meters(CPU))["actions"].tolist()
    assert envs.vector.envs[0].unwrapped.actions[0][0].tolist() == pytest.approx([5 + 5 * a, -4 + b], abs=1e-5)
