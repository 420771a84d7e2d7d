"""apex_dqn.py against its paper, and its replay against a list of all that the actors met."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from core_cases import randomise

from rightnet import apex_dqn, dqn_atari

CPU = torch.device("cpu")
SMALL = "--gym-id CartPole-v1 --num-envs 2 --num-steps 5 --hidden-dim 8 --device cpu --gamma 0.9 --epsilon 0.9"
SMALL += " --no-norm-obs"


class Witness:
    """An actor, and each of its steps as (obs, action, reward, terminated, done, next obs), for each environment."""

    def __init__(self, args, agent, index):
        envs = apex_dqn.RawEnvs(replace(args, seed=np.random.randint(2**31)), CPU)
        envs.reset()
        self.actor, self.steps, step = apex_dqn.Actor(agent, envs, index), [[] for _ in range(args.num_envs)], envs.step

        def noted_step(actions):
            obs = envs.obs["vector"].nan_to_num()  # what came before the episode is shown as 0
            result = rewards, done, cut_off, final = step(actions)
            for n, steps in enumerate(self.steps):
                following = (final if cut_off[n] else envs.obs)["vector"][n].nan_to_num()
                terminated = done[n] and not cut_off[n]
                steps.append((obs[n], int(actions[n]), float(rewards[n]), terminated, done[n], following))
            return result

        envs.step = noted_step

    def play(self):
        return self.actor.play(apex_dqn.Stopwatch(CPU))


def transcribed(steps, t, args):
    """The discounted rewards of up to n steps from t, the discount of what follows them, and what that is."""
    total, discount = 0, 1
    for _, _, reward, terminated, done, following in steps[t : t + args.n_step]:
        total, discount, last = total + discount * reward, discount * args.gamma * (not terminated), following
        if done:
            break
    return total, discount, last


def prepare(flags):
    np.random.seed(0)
    args = apex_dqn.parse_args(f"{SMALL} {flags}".split())
    envs = apex_dqn.set_up(args, apex_dqn.RawEnvs)
    return args, randomise(apex_dqn.Agent(args, envs)), apex_dqn.PrioritizedReplay(args, envs)


def test_the_epsilons_are_the_papers():
    args = apex_dqn.Args(num_actors=8)
    assert [apex_dqn.actor_epsilon(n, args) for n in range(8)] == pytest.approx([0.4**n for n in range(1, 9)])


def test_an_actor_explores_at_its_epsilon():
    actions = apex_dqn.explore(torch.tensor([[0.0, 1, 0, 0]]).expand(10_000, -1), 0.4)
    assert (actions.bincount() / 10_000).tolist() == pytest.approx([0.1, 0.7, 0.1, 0.1], abs=0.02)


def test_an_actors_priorities_are_its_n_step_errors():
    args, agent, replay = prepare("--num-steps 60 --max-episode-steps 14")
    witness = Witness(args, agent, 0)
    rollout = witness.play()
    assert rollout.cut_off.any() and (rollout.dones & ~rollout.cut_off).any()
    replay.extend(rollout)
    for n, steps in enumerate(witness.steps):
        for t, (obs, action, *_) in enumerate(steps):
            total, discount, last = transcribed(steps, t, args)
            q, next_q = agent({"vector": torch.stack([obs, last])}).tolist()
            error = abs(total + discount * max(next_q) - q[action])
            assert rollout.errors[t, n].item() == pytest.approx(error, abs=1e-5)
            (slot,) = np.flatnonzero((replay.frames["vector"] == obs.numpy()).all(1))
            assert replay.tree.leaves[slot] == pytest.approx(error**0.6, abs=1e-3)


@pytest.mark.parametrize("stack", [1, 4])
def test_all_that_can_be_drawn_really_happened(stack):
    """Three actors of unequal speed fill a small ring many times over. Some are replaced, and some rollouts lost."""
    args, agent, replay = prepare(f"--frame-stack {stack} --buffer-size 70 --max-episode-steps 13")
    witnesses, known = [Witness(args, agent, index) for index in range(3)], {}
    sizes = []
    for _ in range(150):
        index, fate = np.random.choice(3, p=[0.6, 0.3, 0.1]), np.random.rand()
        if fate < 0.05:
            witnesses[index] = Witness(args, agent, index)
        rollout = witnesses[index].play()
        for steps in witnesses[index].steps:
            known |= {steps[t][0].numpy().tobytes(): (steps, t) for t in range(len(steps) - 5, len(steps))}
        if fate > 0.95:
            continue
        replay.extend(rollout)
        slots = np.flatnonzero(replay.tree.leaves)
        sizes.append(len(slots))
        batch = replay.batch(slots)
        for obs, action, reward, discount, last in zip(batch.obs["vector"], *batch[1:4], batch.next_obs["vector"]):
            steps, t = known[obs.numpy().tobytes()]
            assert action == steps[t][1]
            ends = (t + args.n_step, t // 5 * 5 + 5)  # a rollout that no other was linked to ends the look ahead
            assert any(
                (reward.item(), discount.item()) == pytest.approx(truth[:2]) and (not discount or last.equal(truth[2]))
                for truth in (transcribed(steps[:end], t, args) for end in ends)
            )
    assert np.mean(sizes[20:]) > 50


def test_a_transition_takes_one_frame_as_in_dqn():
    flags = ["--num-envs=2", "--buffer-size=1000", "--hidden-dim=8", "--device=cpu", "--threads=1"]  # on Breakout
    args = apex_dqn.parse_args(flags)
    envs = apex_dqn.set_up(args, apex_dqn.RawEnvs)
    envs.reset()
    actor, replay = apex_dqn.Actor(apex_dqn.Agent(args, envs), envs, 0), apex_dqn.PrioritizedReplay(args, envs)
    for _ in range(3):
        replay.extend(actor.play(apex_dqn.Stopwatch(CPU)))
    assert (replay.steps, replay.written) == (300, 300 + 2 * 4)  # and the first stack of each environment

    def size(replay):
        return replay.tree.nodes.nbytes + sum(x.nbytes for x in vars(replay).values() if np.size(x) > 1000)

    assert size(replay) == size(dqn_atari.PrioritizedReplay(dqn_atari.parse_args(flags), envs)) < 1013 * 7150


@pytest.mark.parametrize("loss", ["--huber", "--no-huber"])
def test_the_gradient_is_that_of_weighted_double_q_learning(loss):
    args, agent, replay = prepare(f"--num-steps 20 --max-episode-steps 11 --batch-size 12 --max-grad-norm 0 {loss}")
    target, witness = randomise(copy.deepcopy(agent)), Witness(args, agent, 0)
    replay.extend(witness.play())
    torch.manual_seed(1)
    slots, total, errors = replay.sample(12), 0, []
    weights = (40 * replay.tree.leaves[slots] / replay.tree.leaves.sum()) ** -0.4
    known = {step[0].numpy().tobytes(): (steps, t) for steps in witness.steps for t, step in enumerate(steps)}
    for slot, weight in zip(slots, weights / weights.max()):
        steps, t = known[replay.frames["vector"][slot].tobytes()]
        rewards, discount, last = transcribed(steps, t, args)
        following = {"vector": last[None]}
        y = rewards + discount * target(following)[0, agent(following).argmax()].item()
        error = (y - agent({"vector": steps[t][0][None]})[0, steps[t][1]]).abs()
        total += weight * (error**2 / 2 if error < 1 or loss == "--no-huber" else error - 0.5) / 12
        errors.append(error.item())
    assert max(errors) > 1  # or the two losses would agree
    expected = torch.autograd.grad(total, list(agent.parameters()))
    torch.manual_seed(1)
    apex_dqn.learn(agent, target, torch.optim.SGD(agent.parameters(), 0), replay)
    torch.testing.assert_close([weight.grad for weight in agent.parameters()], list(expected))
    assert replay.tree.leaves[slots] == pytest.approx(np.array(errors) ** 0.6, abs=1e-3)
