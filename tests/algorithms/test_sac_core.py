"""sac_core.py: its tape against what was played, and its update against a transcription that goes step by step."""

import copy
import json
from itertools import pairwise

import gymnasium as gym
import pytest
import torch
from deployed import export
from further_runs import tiny
from tiny_runs import checkpoint, logged, lone_copy, read, same_weights
from tiny_runs import train as train_ppo

from rightnet import ppo_core, sac_core
from rightnet.assistant.playing.policy import load_policy
from rightnet.stored.architectures import KNOWN, architecture_of, has_core

SCRIPT_CORES = ["lstm", "gru", "trxl", "gtrxl", "mamba", "mamba2"]
RAW = ["--no-norm-obs", "--no-rescale-rewards", "--no-centre-rewards"]


class Numbered(gym.Env):
    """Shows its episode's number and its step, and pays the step. Even episodes terminate, and odd ones are cut off."""

    observation_space = gym.spaces.Box(0, 1e6, (2,))

    def __init__(self, lengths=(3, 5), chooses=False):
        self.lengths, self.episode = lengths, -1
        self.action_space = gym.spaces.Discrete(3) if chooses else gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return torch.tensor([self.episode, 0.0]).numpy(), {}

    def step(self, action):
        self.time += 1
        is_over = self.time == self.lengths[self.episode % len(self.lengths)]
        obs = torch.tensor([self.episode, float(self.time)]).numpy()
        return obs, float(self.time), is_over and self.episode % 2 == 0, is_over and self.episode % 2 == 1, {}


gym.register("Numbered-v0", Numbered)


class World:
    """Plays without learning, and notes both cores' outputs for each episode and step of the first environment."""

    def __init__(self, *flags, steps=60, **kwargs):
        words = [
            *tiny(sac_core),
            "--gym-id=Numbered-v0",
            "--max-episode-steps=1000",
            "--env-kwargs",
            json.dumps(kwargs),
        ]
        self.args = sac_core.parse_args([*words, *RAW, "--num-envs=1", "--batch-length=8", "--batch-size=64", *flags])
        self.envs = sac_core.set_up(self.args, sac_core.RawEnvs)
        self.agent = sac_core.Agent(self.args, self.envs)
        self.replay = sac_core.Replay(self.args, self.envs)
        self.acted = {}
        self.play(steps)

    def play(self, steps):
        self.envs.reset()
        states = sac_core.initial_states(self.agent, self.args.num_envs)
        for _ in range(steps):
            place = tuple(self.envs.obs["vector"][0, :2].tolist())
            states = sac_core.play(self.agent, self.envs, states, self.replay, sac_core.Meters(self.envs.device))
            self.acted[place] = torch.cat([states.actor["0.h"][0], states.critics["0.h"][0]])

    def sample(self):
        return self.replay.sample(sac_core.initial_states(self.agent, 1))


def places_of(batch):
    return [[tuple(x) for x in row] for row in batch.obs["vector"][..., :2].tolist()]


@pytest.mark.parametrize("flags", [[], ["--buffer-size=20"], ["--num-envs=3", "--buffer-size=60"]])
@pytest.mark.parametrize("lengths", [(3, 5), (20, 9), (1,)])
def test_what_follows_a_step_is_what_followed_it_in_the_task(lengths, flags):
    batch = World(*flags, lengths=lengths).sample()
    for row, places in enumerate(places_of(batch)):
        for t, ((episode, time), following) in enumerate(pairwise(places)):
            assert batch.starts[row, t] == (time == 0)
            length = lengths[int(episode) % len(lengths)]
            if time == length:  # a final observation
                assert not batch.counts[row, t] and episode % 2
            elif time == length - 1 and episode % 2 == 0:
                assert batch.discounts[row, t] == 0 and following == (episode + 1, 0)
            else:
                assert batch.discounts[row, t] == pytest.approx(0.99) and following == (episode, time + 1)
            assert not batch.counts[row, t] or batch.rewards[row, t] == time + 1


@pytest.mark.parametrize("lengths", [(3, 5), (7,), (20, 9)])
def test_both_cores_compute_what_they_did_in_acting(lengths):
    world = World(lengths=lengths)
    batch = world.sample()
    memories = zip((world.agent.memory, world.agent.critics.memory), batch.states)
    outputs = torch.cat([memory(batch.obs, state, batch.starts)[0][..., 8:] for memory, state in memories], -1)
    for row, t in batch.counts.nonzero().tolist():
        torch.testing.assert_close(outputs[row, t], world.acted[places_of(batch)[row][t]], atol=1e-5, rtol=1e-4)
    assert batch.starts[:, 0].all() == (max(lengths) < 8)  # an episode that fits needs no stored state


def test_each_step_of_a_long_episode_has_a_loss_in_just_one_stretch():
    world = World("--burn-in=2", "--batch-size=500", "--buffer-size=100", lengths=(100,), steps=45)
    batch = world.sample()
    stretches = {tuple(places): counts for places, counts in zip(places_of(batch), batch.counts.tolist())}
    times = [time for places, counts in stretches.items() for (_, time), x in zip(places[:-1], counts) if x]
    assert sorted(times) == list(range(42))


def test_after_a_resume_no_step_leads_into_another_episode():
    world = World("--buffer-size=100", lengths=(100,), steps=11)
    saved = world.replay.state_dict()
    world.replay = sac_core.Replay(world.args, world.envs)
    world.replay.load_state_dict(saved)
    world.play(20)
    batch = world.sample()
    crossings = batch.starts[:, 1:]
    assert crossings.any() and not batch.counts[:, :-1][crossings].any()


def test_a_checkpoint_holds_only_the_steps_that_were_played():
    rings = World("--buffer-size=1000000", lengths=(4,), steps=40).replay.state_dict()["rings"]
    assert {len(x) for x in rings[0].values()} == {40 + 5}  # and the final observations of the odd episodes


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("chooses", [False, True])
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_the_losses_are_the_papers(chooses, n, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 0.3))
    world = World(
        f"--n-step={n}", "--batch-size=6", "--learning-rate=0", "--alpha=0.4", chooses=chooses, lengths=(3, 12)
    )
    agent, batch = world.agent, world.sample()
    target = copy.deepcopy(agent.critics)
    for weight in target.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    policy = agent(batch.obs, batch.states.actor, batch.starts)[0]
    features = {x: x.memory(batch.obs, batch.states.critics, batch.starts)[0] for x in (agent.critics, target)}

    def q(critics, row, t, action):
        x = features[critics][row, t]
        return torch.stack(
            [head(x)[int(action)] if chooses else head(torch.cat([x, action]))[0] for head in critics.heads]
        )

    def value_and_entropy(critics, row, t):
        if chooses:
            pi = torch.distributions.Categorical(logits=policy[row, t])
            return sum(pi.probs[a] * q(critics, row, t, a).min() for a in range(3)), pi.entropy()
        mean, log_std = policy[row, t].chunk(2)
        tanh = torch.distributions.TanhTransform(cache_size=1)
        pi = torch.distributions.TransformedDistribution(torch.distributions.Normal(mean, log_std.exp()), tanh)
        action = tanh(mean + 0.3 * log_std.exp())
        return q(critics, row, t, action).min(), -pi.log_prob(action).sum()

    def target_of(row, t, steps):
        value, entropy = value_and_entropy(target, row, t + 1)
        if chooses and steps > 1 and t + 1 < 7 and batch.counts[row, t + 1]:  # the branch that was taken goes on
            action = batch.actions[row, t + 1]
            chance = policy[row, t + 1].softmax(0)[int(action)]
            value = value + chance * (target_of(row, t + 1, steps - 1) - q(target, row, t + 1, action).min())
        return batch.rewards[row, t] + batch.discounts[row, t] * (value + 0.4 * entropy)

    steps = batch.counts.nonzero().tolist()
    errors = [q(agent.critics, row, t, batch.actions[row, t]) - target_of(row, t, n) for row, t in steps if t < 7]
    pairs = torch.tensor([value_and_entropy(agent.critics, row, t) for row, t in steps])
    optimizers = {name: torch.optim.SGD(agent.parameters(), 0) for name in ("actor_optimizer", "critic_optimizer")}
    tags = sac_core.learn(agent, target, optimizers, batch, world.args)
    assert float(tags["losses/qf_loss"]) == pytest.approx(float(torch.stack(errors).square().mean()), rel=1e-4)
    assert float(tags["losses/actor_loss"]) == pytest.approx(-float(pairs.mean(0) @ torch.tensor([1, 0.4])), rel=1e-4)
    wanted = sac_core.ENTROPY_SHARE * float(torch.tensor(3.0).log()) if chooses else -2
    assert float(agent.log_alpha.grad) == pytest.approx(float(pairs[:, 1].mean()) - wanted, rel=1e-4)


def train(*flags, folder="run"):
    sac_core.main([*tiny(sac_core), "--run-dir", folder, *flags])


@pytest.mark.parametrize("core", [*SCRIPT_CORES, "mingru", "lru", "deltanet", "mamba3", "own_cores:Steps"])
def test_any_core_trains_without_drift_and_is_played(core):
    train("--core", core, "--max-episode-steps=9", "--total-timesteps=48")
    assert max(logged("losses/logprob_drift")) < 1e-4
    name = architecture_of("sac_core", read("config")["args"])
    assert KNOWN[name].flags == ("--core", core) and not has_core(name)
    policy = load_policy("run", core=core)
    assert policy.act(policy.make_env().reset(seed=0)[0]).shape == (1,)


@pytest.mark.parametrize("core", SCRIPT_CORES)
def test_ppo_core_takes_the_same_names(core):
    train_ppo("--core", core, "--total-timesteps=32", script=ppo_core)
    assert max(logged("losses/logprob_drift")) < 1e-5


def test_a_core_takes_its_own_scripts_settings():
    train("--core=trxl", '--core-kwargs={"trxl_memory_length": 5}')
    assert load_policy("run").agent.core.initial_state(1)["0.memory0"].shape == (1, 5, 8)
    with pytest.raises(SystemExit, match="it has no heads, but only gating"):
        train("--core=trxl", '--core-kwargs={"heads": 5}', folder="other")


def test_the_drift_check_sees_a_core_whose_two_forms_differ(monkeypatch):
    plain = sac_core.run_sequence
    monkeypatch.setattr(sac_core, "run_sequence", lambda core, x, state, starts: plain(core, x, state, starts & False))
    world = World()
    assert sac_core.drift(world.agent, world.sample()) > 1e-3


def test_a_lone_copy_has_the_gru_and_says_what_it_lacks(monkeypatch):
    lone_copy(monkeypatch, sac_core)
    train()
    assert checkpoint()["meters"]["updates"] > 0
    with pytest.raises(SystemExit, match="--core lstm needs rightnet"):
        train("--core=lstm", folder="other")


@pytest.mark.parametrize(
    "flags",
    [
        ["--gym-id=Pendulum-v1", "--observe-reward", "--core=mamba"],
        ["--gym-id=Taxi-v4"],
        ["--gym-id=MiniGrid-Empty-5x5-v0", "--minigrid-obs=pixels"],
    ],
    ids=["box", "mask", "images"],
)
def test_a_run_is_deployed(flags):
    train(*flags)
    export("--episodes=2")


def test_only_legal_actions_are_taken():
    train("--gym-id=batched_tasks:MaskedBatch-v0", "--max-episode-steps=None", "--total-timesteps=64")
    assert read("summary")["final_return"] == -1.5


def test_workers_change_nothing(forked_children):
    train("--env-workers=2")
    train(folder="alone")
    assert same_weights("run", "alone")


@pytest.mark.long
def test_it_learns_what_needs_memory():
    """Without memory the best return is -0.5."""
    sac_core.main(
        ["--gym-id=popgym-RepeatFirstEasy-v0", "--total-timesteps=15000", "--eval-interval=15000", "--run-dir=run"]
    )
    assert logged("eval/episodic_return")[-1] > 0.5
