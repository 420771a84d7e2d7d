"""PPO in its scripts: against Stable-Baselines3, against torch.distributions, and by hand."""

import json
import math
from copy import deepcopy
from itertools import product
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import tiny_runs
import torch
from architectures import ARCHITECTURES, ONE_PER_SCRIPT, WITH_MEMORY
from core_cases import WIDTH, assert_same, assert_same_with_gradients, make_args, randomise
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

SMALL = {"num_envs": 4, "num_steps": 9, "num_minibatches": 1, "update_epochs": 1, "max_episode_steps": 7}
every_script = pytest.mark.parametrize("name", ONE_PER_SCRIPT)


@pytest.fixture(params=ONE_PER_SCRIPT)
def script(request):
    torch.manual_seed(0)
    return ARCHITECTURES[request.param][0]


class Learner:
    """The parts that `train` puts together, to be stepped by hand, with one interface with or without memory."""

    def __init__(self, name, **settings):
        self.script, self.args = ARCHITECTURES[name][0], make_args(name, **SMALL | settings)
        self.envs = self.script.set_up(self.args)
        self.agent = self.script.Agent(self.args, self.envs)
        self.optimizer = self.script.make_optimizer(self.agent, self.args)
        self.state = self.agent.core.initial_state(self.args.num_envs) if name in WITH_MEMORY else None
        self.envs.reset()

    def collect(self):
        meters = self.script.Meters(self.envs.device)
        if self.state is None:
            rollout = self.script.collect_rollout(self.agent, self.envs, self.args, meters)
        else:
            rollout, self.state = self.script.collect_rollout(self.agent, self.envs, self.state, self.args, meters)
        rows = torch.arange(len(rollout.actions))
        return type(rollout)(*(self.script.take(x, rows) for x in rollout))  # copies, which autograd may keep

    def update(self, rollout):
        tags = self.script.update(self.agent, self.optimizer, rollout, self.args.ent_coef, self.args)
        return {tag.removeprefix("losses/"): value.item() for tag, value in tags.items()}

    def targets(self):
        """The critic's targets [B, T] in the next rollout."""
        rollout = self.collect()
        return (rollout.advantages + rollout.values).view(self.args.num_envs, -1)


def spy(script, function):
    return mock.patch.object(script, function, wraps=getattr(script, function))


def train(name, folder, updates, **settings):
    """The rows of metrics of a short run."""
    args = make_args(name, **SMALL, run_dir=str(folder), save_model=False, total_timesteps=36 * updates, **settings)
    ARCHITECTURES[name][0].train(args)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


# Stable-Baselines3


class RolloutFeatures(BaseFeaturesExtractor):
    """Copies of our encoder and core. SB3 shuffles single steps, so its "observation" is a step's number."""

    def __init__(self, space, agent, rollout):
        super().__init__(space, WIDTH)
        self.encoder, self.core, self.rollout = deepcopy(agent.encoder), deepcopy(getattr(agent, "core", None)), rollout

    def forward(self, numbers):
        features = self.encoder(self.rollout.obs)
        if self.core:
            features = self.core(features, self.rollout.state, self.rollout.starts)[0].flatten(0, 1)
        return features[numbers.long().flatten()]


def sb3_twin(learner, rollout):
    """SB3's PPO with our settings, weights and batch, and its parameters by our names."""
    args, agent, size = learner.args, learner.agent, learner.args.batch_size
    env = gym.Env()
    env.observation_space, env.action_space = spaces.Box(0, size, (1,)), learner.envs.action_space
    settings = {"learning_rate": args.learning_rate, "clip_range": args.clip_coef, "ent_coef": args.ent_coef}
    settings |= {"normalize_advantage": args.norm_adv, "max_grad_norm": args.max_grad_norm or math.inf}
    network = {"net_arch": [WIDTH], "ortho_init": False, "features_extractor_class": RolloutFeatures}
    network |= {"features_extractor_kwargs": {"agent": agent, "rollout": rollout}}
    model = PPO(
        "MlpPolicy",
        env,
        n_steps=size,
        batch_size=size,
        n_epochs=1,
        vf_coef=args.vf_coef / 2,  # its value loss has no factor ½
        policy_kwargs=network,
        device="cpu",
        **settings,
    )
    model.set_logger(Logger(None, []))

    policy = model.policy
    actor = nn.Sequential(*policy.mlp_extractor.policy_net, policy.action_net)
    critic = nn.Sequential(*policy.mlp_extractor.value_net, policy.value_net)
    actor.load_state_dict(agent.actor.state_dict())
    critic.load_state_dict(agent.critic.state_dict())
    parameters = dict(policy.features_extractor.named_parameters())
    parameters |= dict(actor.named_parameters("actor")) | dict(critic.named_parameters("critic"))
    if hasattr(policy, "log_std"):
        policy.log_std.data.copy_(agent.distribution.log_std)
        parameters["distribution.log_std"] = policy.log_std

    buffer = model.rollout_buffer
    columns = {"observations": torch.arange(size), "actions": rollout.actions, "log_probs": rollout.logprobs}
    columns |= {"values": rollout.values, "advantages": rollout.advantages}
    for column, values in (columns | {"returns": rollout.advantages + rollout.values}).items():
        getattr(buffer, column).flat = values.numpy()
    buffer.full = True
    return model, parameters


@every_script
@pytest.mark.parametrize(
    "settings",
    [
        {"gym_id": "CartPole-v1", "max_grad_norm": 0},
        {"gym_id": "Pendulum-v1", "max_grad_norm": 0, "norm_adv": False, "clip_coef": 0.1},
        {"gym_id": "Pendulum-v1", "max_grad_norm": 0.1},
    ],
    ids=["discrete", "continuous", "clipped gradient"],
)
def test_loss_gradients_and_step_equal_sb3(name, settings):
    learner = Learner(name, clip_vloss=False, adv_floor=0, ent_coef=0.3, vf_coef=0.7, **settings)
    randomise(learner.agent)
    learner.collect()
    rollout = learner.collect()  # the second one begins inside episodes
    moved = {key: getattr(rollout, key) + 0.3 * torch.randn_like(rollout.values) for key in ("logprobs", "values")}
    rollout = rollout._replace(**moved)  # as if the policy had changed since, so that some ratios are clipped
    model, theirs = sb3_twin(learner, rollout)
    model.train()
    with spy(learner.script, "descend") as descend:
        stats = learner.update(rollout)

    assert 0 < stats["clipfrac"] < 1
    assert stats["grad_norm"] > learner.args.max_grad_norm
    ours = {
        "loss": descend.call_args.args[1].item(),
        "policy_gradient_loss": stats["policy_loss"],
        "value_loss": 2 * stats["value_loss"],
        "entropy_loss": -stats["entropy"],
        "approx_kl": stats["approx_kl"],
        "clip_fraction": stats["clipfrac"],
        "explained_variance": stats["explained_variance"],
    }
    assert ours == pytest.approx({key: model.logger.name_to_value[f"train/{key}"] for key in ours}, rel=1e-4, abs=1e-6)
    for key, parameter in learner.agent.named_parameters():
        assert_same([parameter.grad], [theirs[key].grad])
        torch.testing.assert_close(parameter, theirs[key], rtol=0, atol=learner.args.learning_rate / 50)


@pytest.mark.parametrize(("length", "gamma", "lam"), [(1, 0.99, 0.95), (20, 0.99, 0.95), (20, 0.9, 0), (20, 1, 1)])
def test_advantages_equal_sb3(script, length, gamma, lam):
    rewards, values, last_value = torch.randn(8, length), torch.randn(8, length), torch.randn(8)
    dones = torch.rand(8, length) < 0.2
    dones[:2, -1] = torch.tensor([True, False])
    buffer = RolloutBuffer(length, spaces.Discrete(1), spaces.Discrete(1), "cpu", lam, gamma, n_envs=8)
    buffer.rewards[:], buffer.values[:], buffer.episode_starts[1:] = (
        x.numpy().T for x in (rewards, values, dones[:, :-1])
    )
    buffer.compute_returns_and_advantage(last_value, dones[:, -1].numpy())
    advantages = script.estimate_advantages(rewards, values, dones, last_value, gamma, lam)
    assert_same([advantages], [torch.from_numpy(buffer.advantages.T)])


# Advantages and time limits


def test_advantages_by_hand(script):
    rewards, values = torch.tensor([[1.0, 2, 3, 4]]), torch.tensor([[2.0, 4, 6, 8]])
    dones = torch.tensor([[False, True, False, False]])
    advantages = script.estimate_advantages(rewards, values, dones, torch.tensor([10.0]), gamma=0.5, lam=0.5)
    # δ = 1 + 2 - 2, 2 - 4, 3 + 4 - 6, 4 + 5 - 8, and γλ = ¼
    assert advantages.tolist() == [[1 - 2 / 4, -2, 1 + 1 / 4, 1]]


class ThreeSteps(gym.Env):
    """Shows 0, 1, 2 and finally 3, pays 1 a step, and ends in the way that it is told to."""

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(2)

    def __init__(self, terminated, truncated):
        self.terminated, self.truncated = terminated, truncated

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 1.0, self.time == 3 and self.terminated, self.time == 3 and self.truncated, {}


@pytest.fixture
def three_steps(monkeypatch):
    spec = gym.envs.registration.EnvSpec("ThreeSteps-v0", ThreeSteps, kwargs={"terminated": False, "truncated": True})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    return {"gym_id": spec.id, "norm_obs": False, "norm_reward": False, "gamma": 0.99}


@every_script
@pytest.mark.parametrize(
    ("terminated", "truncated", "target", "gae"),
    [(False, True, 10.9, True), (True, False, 1, True), (True, True, 1, True), (True, False, 1, False)],
)
def test_a_time_limit_is_bootstrapped_and_a_true_end_is_not(name, three_steps, terminated, truncated, target, gae):
    kwargs = json.dumps({"terminated": terminated, "truncated": truncated})
    learner = Learner(name, **three_steps, env_kwargs=kwargs, num_steps=7, gae=gae, gae_lambda=0.5)
    nn.init.zeros_(learner.agent.critic[-1].weight)
    nn.init.constant_(learner.agent.critic[-1].bias, 10)
    lam, episode = 0.5 if gae else 1, [target]
    for _ in range(2):  # the λ-return
        episode.insert(0, 1 + 0.99 * ((1 - lam) * 10 + lam * episode[0]))
    assert_same([learner.targets()], [torch.tensor([*episode, *episode, 10.9]).expand(4, -1)])


@every_script
def test_only_the_environments_that_were_cut_off_are_bootstrapped(name, three_steps):
    learner = Learner(name, **three_steps, num_steps=3)
    learner.envs.vector.envs[0].unwrapped.terminated = True
    nn.init.zeros_(learner.agent.critic[-1].weight)
    nn.init.constant_(learner.agent.critic[-1].bias, 10)
    assert learner.targets()[:, -1].tolist() == pytest.approx([1, 10.9, 10.9, 10.9])


@pytest.mark.parametrize("name", ["ppo-1", *WITH_MEMORY])
def test_the_next_observation_is_valued_with_its_episodes_state(name, three_steps):
    """Rollouts of two steps, so that each kind of step comes last in one: inside an episode, and cut off."""
    learner = Learner(name, **three_steps, num_steps=2, gae_lambda=0)
    agent, episode = randomise(learner.agent), {"vector": torch.arange(4.0).view(1, 4, 1)}
    memory = (agent.core.initial_state(1), torch.arange(4)[None] == 0) if name in WITH_MEMORY else ()
    values = agent(episode, *memory)[1]
    targets = torch.cat([learner.targets() for _ in range(3)], 1)
    assert_same([targets], [(1 + 0.99 * values[:, 1:]).repeat(4, 2)])


# The update


@pytest.mark.parametrize(
    ("value", "clip", "loss", "gradient"),
    [
        (1.25, True, 1.75**2 / 2, -1.75),  # within ε of the old value
        (2.0, True, 1.5**2 / 2, 0),  # too far towards the return: scored as 1.5, and pulled no further
        (0.0, True, 3**2 / 2, -3),  # too far away from it: pulled back in full
        (5.0, True, 2**2 / 2, 2),  # so far beyond it that the unclipped error is the larger
        (2.0, False, 1 / 2, -1),
    ],
)
def test_value_clipping_by_hand(script, value, clip, loss, gradient):
    """The old value is 1, the return 3, and ε = 0.5."""
    zero, value = torch.zeros(1), torch.tensor([value], requires_grad=True)
    old = SimpleNamespace(logprobs=zero, values=zero + 1, advantages=zero + 2)
    args = script.Args(clip_coef=0.5, clip_vloss=clip, norm_adv=False, vf_coef=1)
    total, stats = script.ppo_loss(zero, zero, value, old, 0, args)
    total.backward()
    assert (stats["value_loss"].item(), value.grad.item()) == (loss, gradient)


@pytest.mark.parametrize(
    ("spread", "settings", "size"),
    [
        (2.0, {}, 1),  # above the floor, as in the textbook
        (0.05, {}, 0.25),  # a quarter of the floor
        (0.05, {"adv_floor": 0.1}, 0.5),
        (0.05, {"adv_floor": 0}, 1),
        (0.0, {}, 0),  # with nothing to learn, the entropy bonus does not wear the policy away
    ],
)
def test_the_floor_shrinks_small_advantages_and_the_entropy_bonus_alike(script, spread, settings, size):
    """The advantages are 1 - spread, 1 and 1 + spread, so their deviation is `spread`."""
    logprobs, entropy, values = (torch.zeros(3, requires_grad=True) for _ in range(3))
    advantages = 1 + spread * torch.tensor([-1.0, 0, 1])
    old = SimpleNamespace(logprobs=torch.zeros(3), values=torch.zeros(3), advantages=advantages)
    script.ppo_loss(logprobs, entropy, values, old, 0.6, script.Args(**settings))[0].backward()
    assert logprobs.grad.tolist() == pytest.approx([size / 3, 0, -size / 3], abs=1e-5)
    assert entropy.grad.tolist() == pytest.approx([-0.6 * size / 3] * 3, abs=1e-5)
    assert values.grad.tolist() == pytest.approx((-0.5 * advantages / 3).tolist())  # the critic learns as before


@every_script
@pytest.mark.parametrize(("amsgrad", "share"), [(True, 0.01), (False, 1)])
def test_amsgrad_keeps_the_steps_small_after_the_gradient_has_shrunk(name, amsgrad, share):
    """With both βs at 0, plain Adam's step is the rate whatever the gradient's size."""
    learner = Learner(name, amsgrad=amsgrad, learning_rate=0.5)
    learner.optimizer.param_groups[0]["betas"] = (0.0, 0.0)
    bias = learner.agent.critic[2].bias
    for gradient in (100, 1):
        learner.script.descend(learner.optimizer, -gradient * bias.sum(), 0)
    assert bias.item() == pytest.approx(0.5 * (1 + share), rel=1e-4)


@every_script
def test_each_epoch_deals_every_step_once_in_a_new_order(name):
    learner = Learner(name, num_envs=8, num_minibatches=4, update_epochs=2)
    rollout = learner.collect()
    with spy(learner.script, "ppo_loss") as loss:
        learner.update(rollout)
    first, second = torch.stack([call.args[3].advantages for call in loss.call_args_list]).view(2, -1)
    assert loss.call_count == 8
    assert sorted(first.tolist()) == sorted(second.tolist()) == sorted(rollout.advantages.flatten().tolist())
    assert not torch.equal(first, second)


@every_script
@pytest.mark.parametrize(("target_kl", "epochs"), [(None, 3), (1e-9, 1), (1e3, 3)])
def test_target_kl_stops_the_update_after_a_whole_epoch(name, target_kl, epochs):
    learner = Learner(name, num_minibatches=4, update_epochs=3, target_kl=target_kl, learning_rate=0.02)
    learner.update(learner.collect())
    assert {state["step"].item() for state in learner.optimizer.state.values()} == {4 * epochs}


@pytest.mark.parametrize(("max_norm", "step"), [(0.5, [0.3, 0.4]), (10, [3, 4]), (0, [3, 4])])
def test_the_gradient_is_clipped_over_all_groups_together(script, max_norm, step):
    a, b = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([{"params": [a]}, {"params": [b]}], lr=1)
    for count in (1, 2):  # a gradient must not linger into the next step
        assert script.descend(optimizer, -3 * a - 4 * b, max_norm).item() == pytest.approx(5)
        assert [a.item() / count, b.item() / count] == pytest.approx(step)


@pytest.mark.parametrize(
    ("name", "settings", "core_rate"),
    [*((name, {}, 0.004) for name in ONE_PER_SCRIPT), ("mamba", {"mamba_lr": 0.001}, 0.001)],
)
def test_every_parameter_and_the_entropy_weight_anneal_during_a_run(tmp_path, name, settings, core_rate):
    script, seen = ARCHITECTURES[name][0], []
    update = script.update

    def watch(agent, optimizer, rollout, ent_coef, *rest):
        rates = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
        seen.append({key: rates[parameter] for key, parameter in agent.named_parameters()} | {"entropy": ent_coef})
        return update(agent, optimizer, rollout, ent_coef, *rest)

    with mock.patch.object(script, "update", watch):
        rows = train(name, tmp_path, 2, learning_rate=0.004, ent_coef=0.03, final_ent_coef=0.01, **settings)
    rates = {key: core_rate if key.startswith("core.") else 0.004 for key in seen[0]}
    halved = {key: rate / 2 for key, rate in rates.items()}
    assert seen == [pytest.approx(rates | {"entropy": 0.03}), pytest.approx(halved | {"entropy": 0.02})]
    assert [row["charts/learning_rate"] for row in rows] == pytest.approx([0.004, 0.002])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, (1, 3)), ({"final_lr": 2}, (2.5, 3)), ({"anneal_lr": False}, (4, 3)), ({"final_ent_coef": 0}, (1, 0.75))],
)
def test_schedules_three_quarters_through(script, settings, expected):
    optimizer = SimpleNamespace(param_groups=[{}])
    assert script.anneal(optimizer, 0.75, script.Args(learning_rate=4, ent_coef=3, **settings)) == expected


# The agent


@every_script
def test_encoder_and_heads_start_orthogonal(name):
    envs = SimpleNamespace(shapes={"image0": (36, 36, 1), "vector": (4,)}, action_space=spaces.Discrete(3))
    envs.privileged_size = 0
    agent = ARCHITECTURES[name][0].Agent(make_args(name), envs)
    gains = {agent.actor[-1]: 0.01, agent.critic[-1]: 1}
    gains[agent.encoder.parts["vector"]] = math.sqrt(6 / 4)  # 6 features of size 1, from 4 inputs of size 1
    for layer in nn.ModuleList([agent.encoder, agent.actor, agent.critic]).modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d)):
            stretches = torch.linalg.svdvals(layer.weight.flatten(1))
            assert stretches.tolist() == pytest.approx([gains.get(layer, math.sqrt(2))] * len(stretches), rel=1e-4)
            assert not layer.bias.any()


CHOICES = [(spaces.Discrete(4), [4]), (spaces.MultiDiscrete([2, 4, 3]), [2, 4, 3]), (spaces.MultiBinary(3), [2, 2, 2])]


def torch_choices(logits, options):
    rows = logits.unflatten(-1, (len(options), -1)).unbind(-2)
    return [torch.distributions.Categorical(logits=row[..., :count]) for row, count in zip(rows, options)]


@pytest.mark.parametrize(("space", "options"), CHOICES)
@pytest.mark.parametrize("scale", [1, 100])
def test_categorical_equals_torch_and_ignores_its_padding(script, space, options, scale):
    distribution = script.make_distribution(space)
    logits = (scale * torch.randn(3, 5, distribution.size)).requires_grad_()
    choices, actions = torch_choices(logits, options), torch.stack([torch.randint(n, (3, 5)) for n in options], -1)
    ours = distribution.logprob_and_entropy(logits, actions)
    logprob = sum(choice.log_prob(action) for choice, action in zip(choices, actions.unbind(-1)))
    assert_same_with_gradients(ours, [logprob, sum(choice.entropy() for choice in choices)], [logits])
    assert torch.equal(distribution.sample(logits, greedy=True), torch.stack([choice.mode for choice in choices], -1))


@pytest.mark.parametrize(("space", "options"), CHOICES)
def test_categorical_samples_each_combination_as_often_as_it_should(script, space, options):
    distribution, count = script.make_distribution(space), 10_000
    logits = torch.randn(distribution.size)
    samples, choices = distribution.sample(logits.expand(count, -1)), torch_choices(logits, options)
    assert (samples < torch.tensor(options)).all()
    for action in product(*map(range, options)):
        p = math.prod(choice.probs[option].item() for choice, option in zip(choices, action))
        frequency = (samples == torch.tensor(action)).all(1).float().mean().item()
        assert frequency == pytest.approx(p, abs=5 * math.sqrt(p * (1 - p) / count))


def test_the_gaussian_starts_at_the_deviation_asked_for(script):
    tiny_runs.train("--gym-id", "Pendulum-v1", "--init-log-std", -1, "--learning-rate", 0, script=script)
    assert tiny_runs.logged("losses/entropy")[0] == pytest.approx(math.log(2 * math.pi * math.e) / 2 - 1)


def test_gaussian_equals_torch(script):
    distribution = script.make_distribution(spaces.Box(-1, 1, (3, 2)))
    assert distribution.log_std.tolist() == [0] * 6
    log_std = randomise(distribution).log_std
    mean, actions = torch.randn(4, 5, 6, requires_grad=True), torch.randn(4, 5, 6)
    normal = torch.distributions.Independent(torch.distributions.Normal(mean, log_std.exp()), 1)
    ours = distribution.logprob_and_entropy(mean, actions)
    assert_same_with_gradients(ours, [normal.log_prob(actions), normal.entropy()], [mean, log_std])
    assert torch.equal(distribution.sample(mean, greedy=True), mean)

    noise = (distribution.sample(mean[0, 0].expand(10_000, -1)) - mean[0, 0]) / log_std.exp()
    torch.testing.assert_close(noise.mean(0), torch.zeros(6), rtol=0, atol=0.05)
    torch.testing.assert_close(noise.T.cov(), torch.eye(6), rtol=0, atol=0.07)


# The drift between acting and training


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_training_replays_the_policy_that_acted(name):
    learner = Learner(name, num_minibatches=2, learning_rate=0.05, gym_id="Pendulum-v1")
    randomise(learner.agent)
    learner.envs.vector.envs[0]._max_episode_steps = 4  # so that the others are inside episodes when it is cut off
    for _ in range(3):  # from the second on, whatever the core has cached is out of date
        stats = learner.update(learner.collect())
        assert stats["logprob_drift"] < 1e-4 < stats["approx_kl"]


def blank_state(core, state, starts):
    return core.initial_state(len(starts)), starts


def no_resets(core, state, starts):
    return state, torch.zeros_like(starts)


@pytest.mark.parametrize("name", ["lstm", "trxl", "mamba"])
@pytest.mark.parametrize("fault", [None, blank_state, no_resets])
def test_a_core_that_trains_differently_is_reported_once(tmp_path, capsys, monkeypatch, name, fault):
    core = ARCHITECTURES[name][0].Core
    forward = core.forward

    def faulty(self, x, state, starts):
        return forward(self, x, *(fault(self, state, starts) if fault and x.shape[1] > 1 else (state, starts)))

    monkeypatch.setattr(core, "forward", faulty)
    rows = train(name, tmp_path, 4, learning_rate=0.03)
    drift = json.loads((tmp_path / "summary.json").read_text())["max_logprob_drift"]
    assert drift == max(row["losses/logprob_drift"] for row in rows)
    assert drift > 1e-3 if fault else drift < 1e-5
    assert capsys.readouterr().err.count("warning: logprob_drift") == bool(fault)
