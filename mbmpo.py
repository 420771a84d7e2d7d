"""Model-based meta-policy optimisation (MB-MPO): a policy that adapts to any of several models.

    python mbmpo.py --gym-id Pendulum-v1
    python mbmpo.py --gym-id HalfCheetah-v5

A policy that is trained in one learned model exploits its errors. MB-MPO fits M models, which
differ where the data says little, and treats each as a task for MAML. What they agree on goes into
the weights θ, and the rest is left to the inner step. Each round has three parts:

    1. The M adapted policies θ'ₘ play the real task.
    2. Each model fits  s' ≈ s + fₘ(s, a)  to its own part of all real steps, until it stops
       improving on the rest.
    3. MAML, on imagined episodes alone:  θ'ₘ = θ + α ∇θ Jₘ(θ),  and θ climbs the mean of Jₘ(θ'ₘ).

Only the motion is learned. Rewards and ends come from the task's known rules. Part 3 is explained
in maml.py.

`Args` is `Settings` plus the flags of every script, such as --seed. It and the other names that
the lesson does not define (`Envs`, `Run`, ...) are in the plumbing, below the lesson.

Paper: arXiv 1809.05214, whose outer step is TRPO's where this has PPO's.
Shapes: M models, E episodes each, T steps, N = E × T, O entries of an observation, A of an action.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

Tensors = dict[str, Tensor]  # an observation's parts, or a core's state, with environments first

# ------------------------------------------- Arguments --------------------------------------------


@dataclass
class MetaSettings:
    """The settings that maml.py and mbmpo.py have in common."""

    inner_steps: Count = 1  # gradient steps that adapt the policy to a task, each on new episodes
    first_order: bool = False  # hold the inner gradient constant, which drops second derivatives
    learning_rate: float = 1e-3  # Adam's rate for the outer objective
    update_epochs: Count = 5  # outer steps on the same episodes
    clip_coef: float = 0.3  # ε
    target_kl: float | None = None  # stop the outer steps once the adapted policies move this far
    ent_coef: float = 0.0  # the weight of a bonus for their entropy
    max_grad_norm: float = 0.0  # clip the outer gradient to this norm; 0 turns clipping off
    gamma: Fraction = 0.99  # the discount γ
    gae_lambda: Fraction = 1.0  # λ of the advantages
    num_layers: Count = 2  # the policy's hidden layers
    init_log_std: Signed = 0.0  # the log of its deviation at the start
    norm_reward: bool = False  # not offered here, where each task's advantages are standardised
    save_interval: Count = 50  # updates between checkpoints; also one every five minutes


@dataclass
class Settings(MetaSettings):
    """Train MB-MPO. The defaults follow --gym-id: give it before --help to see a task's."""

    gym_id: str = "Pendulum-v1"  # the task (also --env-id); your own is my_module:MyEnv-v0
    total_timesteps: Count = 10_000  # real steps to learn from, rounded down to whole rounds
    num_tasks: Count = 5  # M: models (also --num-models)
    num_envs: Count = 1  # real environments of each adapted policy, played for a time limit a round
    trial_envs: int = 2  # more, only to log real returns by inner step; their steps are not counted
    imagined_envs: Count = 20  # E: episodes per model, before each inner step and after the last
    meta_steps: Count = 20  # MAML updates in a round
    inner_lr: float = 0.01  # α
    learning_rate: float = 2e-3  # Adam's rate for the outer objective
    target_kl: float | None = 0.02  # stop the outer steps once the adapted policies move this far
    ent_coef: float = 0.01  # the weight of a bonus for their entropy
    gae_lambda: Fraction = 0.95  # λ of the advantages
    hidden_dim: Count = 32  # the policy's width
    model_hidden_dim: Count = 128  # each model's width
    model_layers: Count = 3  # its hidden layers
    model_lr: float = 1e-3  # Adam's rate for the models
    model_batch_size: Count = 256  # transitions in a step of each model
    model_epochs: Count = 50  # the most passes over the data in a round
    patience: Count = 2  # a model stops after this many passes without a 1% lower validation error
    validation_share: Fraction = 0.2  # of the real steps, which each model draws and never fits

    def defaults(self, suite: str) -> Args:
        """The settings that this command line starts from."""
        if suite != "mujoco":
            return Args()
        is_hopper = RULES.get(self.gym_id) is hopper_rules
        return Args(**(MUJOCO | HOPPER)) if is_hopper else Args(**MUJOCO)


MUJOCO: dict[str, Any] = {
    "total_timesteps": 100_000,
    "num_envs": 4,
    "max_episode_steps": 200,
    "init_log_std": -0.5,
}
HOPPER: dict[str, Any] = {
    "gamma": 0.995,  # with a shorter horizon, it learns to dive forwards
    "gae_lambda": 1.0,
    "ent_coef": 0.008,  # with less, its noise dies out; with much more, it grows unchecked
    "inner_lr": 0.001,
    "learning_rate": 1e-2,
    "target_kl": 0.03,
    "init_log_std": 0.0,
}
ALIASES = {"env-id": "gym-id", "obs-stack": "frame-stack", "num-models": "num-tasks"}

# -------------------------------------- The rules of a task ---------------------------------------

Rules = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # (s, a, s') → reward, is the end


def pendulum_rules(obs: Tensor, actions: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin, speed = obs.unbind(-1)
    angle = torch.atan2(sin, cos)
    torque = actions[..., 0]
    rewards = -(angle.square() + 0.1 * speed.square() + 0.001 * torque.square())
    return rewards, torch.zeros_like(rewards, dtype=torch.bool)


def half_cheetah_rules(obs: Tensor, actions: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
    """The task pays for distance covered, which it does not show. The mean speed stands in."""
    speed = (obs[..., 8] + next_obs[..., 8]) / 2
    rewards = speed - 0.1 * actions.square().sum(-1)
    return rewards, torch.zeros_like(rewards, dtype=torch.bool)


def hopper_rules(obs: Tensor, actions: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
    height, angle = next_obs[..., 0], next_obs[..., 1]
    healthy = (height > 0.7) & (angle.abs() < 0.2) & (next_obs[..., 1:].abs().amax(-1) < 100)
    speed = (obs[..., 5] + next_obs[..., 5]) / 2
    return speed + healthy - 0.001 * actions.square().sum(-1), ~healthy


RULES: dict[str, Rules] = {
    "Pendulum-v1": pendulum_rules,
    "HalfCheetah-v4": half_cheetah_rules,
    "HalfCheetah-v5": half_cheetah_rules,
    "Hopper-v4": hopper_rules,
    "Hopper-v5": hopper_rules,
}


def find_rules(args: Args, envs: Envs) -> Rules:
    """The environment's own rules, or else those above."""
    with suppress(AttributeError):
        return envs.vector.envs[0].get_wrapper_attr("reward_and_end")
    require(
        args.gym_id in RULES,
        f"the reward of --gym-id {args.gym_id} is not known: take one of {', '.join(RULES)}, "
        "or give your environment the method reward_and_end(obs, actions, next_obs)",
    )
    changed = json.loads(args.env_kwargs).keys() - {"g", "reset_noise_scale", "frame_skip"}
    names = ", ".join(sorted(changed))
    require(not changed, f"--env-kwargs may change the reward or the end ({names}): drop those")
    return RULES[args.gym_id]


# --------------------------------------------- Agent ----------------------------------------------

Weights = dict[str, Tensor]  # one policy's; or with a first axis of M, one policy's for each task


def mean_actions(weights: Weights, obs: Tensor) -> Tensor:
    """A tanh MLP, [..., N, O] → [..., N, A]."""
    x = obs
    for layer in range(len(weights) // 2):
        if layer > 0:
            x = x.tanh()
        x = x @ weights[f"weight{layer}"] + weights[f"bias{layer}"]
    return x


def log_probabilities(weights: Weights, obs: Tensor, actions: Tensor) -> Tensor:
    """log π(a | s), [..., N]. The Gaussian's deviation is a weight, and adapts like any other."""
    noise = (actions - mean_actions(weights, obs)) / weights["log_std"].exp()
    return -(noise.square() / 2 + weights["log_std"] + math.log(2 * math.pi) / 2).sum(-1)


class Agent(nn.Module):
    """Holds θ, the weights before any adaptation."""

    def __init__(self, args: Args, envs: Envs) -> None:
        super().__init__()
        space = envs.action_space
        task = f"--gym-id {args.gym_id}"
        require(isinstance(space, spaces.Box), f"{task} acts in {space}, not in a Box: use ppo.py")
        require(list(envs.shapes) == ["vector"], f"{task} shows images, not a vector: use ppo.py")
        actions = math.prod(space.shape)
        sizes = [envs.shapes["vector"][0], *[args.hidden_dim] * args.num_layers, actions]
        self.weights = nn.ParameterDict({"log_std": torch.zeros(1, actions) + args.init_log_std})
        for layer, shape in enumerate(pairwise(sizes)):
            gain = 1.0 if layer < args.num_layers else 0.01
            self.weights[f"weight{layer}"] = nn.init.orthogonal_(torch.empty(shape), gain)
            self.weights[f"bias{layer}"] = torch.zeros(1, shape[1])

    def forward(self, weights: Weights, obs: Tensor, greedy: bool = False) -> Tensor:
        """The actions of a policy with these weights."""
        mean = mean_actions(weights, obs)
        return mean if greedy else mean + weights["log_std"].exp() * torch.randn_like(mean)

    def act(self, obs: Tensors, greedy: bool = False) -> Tensor:
        """Actions, for playing a trained agent without adapting it."""
        return self(dict(self.weights), obs["vector"], greedy)


# ------------------------------------------- The models -------------------------------------------


class Data:
    """All real steps, and for each model the rows that it learns from and is validated on."""

    def __init__(self, args: Args, device: torch.device) -> None:
        self.args = args
        self.device = device
        self.tables: Tensors = {}

    def add(self, inputs: Tensor, changes: Tensor, first_obs: Tensor) -> None:
        """Append steps, and split them for each model into training and validation rows.

        A row keeps its side for good. The models start each round from their last weights, so a
        new split would validate them on rows that they already know.
        """
        before = len(self.tables.get("inputs", ()))
        held = max(1, int(len(inputs) * self.args.validation_share))
        shuffles = torch.rand(len(inputs), self.args.num_tasks, device=self.device).argsort(0)
        rows = before + shuffles  # [new rows, M]
        new = {"inputs": inputs, "changes": changes, "first_obs": first_obs}
        new |= {"training": rows[held:], "validation": rows[:held]}
        old = self.tables or {name: x[:0] for name, x in new.items()}
        self.tables = {name: torch.cat([old[name], x]) for name, x in new.items()}

    def state_dict(self) -> Tensors:
        return self.tables

    def load_state_dict(self, saved: Tensors) -> None:
        self.tables = {name: x.to(self.device) for name, x in saved.items()}


class Models(nn.Module):
    """M independent MLPs, computed as one batch. Each predicts the change of the observation."""

    input_scale: Tensor  # [2, O + A]: the data's means, and its deviations
    change_scale: Tensor  # [2, O], likewise

    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        sizes = [obs_size + action_size, *[args.model_hidden_dim] * args.model_layers, obs_size]
        for before, after in pairwise(sizes):
            self.weights.append(torch.randn(args.num_tasks, before, after) / math.sqrt(before))
            self.biases.append(torch.zeros(args.num_tasks, 1, after))
        self.register_buffer("input_scale", torch.ones(2, sizes[0]))
        self.register_buffer("change_scale", torch.ones(2, obs_size))

    def rescale(self, data: Tensors) -> None:
        """Take the means and deviations of this data, in its own precision."""
        inputs, changes = data["inputs"], data["changes"]
        spread = inputs.std(0)
        units = torch.where(spread > 0, spread, 1)  # so that the deviations' floor suits any scale
        floors = 1e-6 * units
        self.input_scale = torch.stack([inputs.mean(0), spread + floors])
        change_std = changes.std(0) + floors[: changes.shape[1]]
        self.change_scale = torch.stack([changes.mean(0), change_std])

    def forward(self, inputs: Tensor) -> Tensor:
        """Observations and actions [M, N, O + A] → changes [M, N, O]."""
        input_mean, input_std = self.input_scale.unbind()
        x = ((inputs - input_mean) / input_std).clamp(-10, 10)  # clip what is far outside the data
        x = x.to(self.weights[0].dtype)
        layers = zip(self.weights.parameters(), self.biases.parameters())
        for layer, (weight, bias) in enumerate(layers):
            if layer > 0:
                x = F.silu(x)
            x = torch.baddbmm(bias, x, weight)  # bias + x @ weight, for every model
        change_mean, change_std = self.change_scale.unbind()
        return torch.addcmul(change_mean, x, change_std)  # mean + x × deviation

    def errors(self, inputs: Tensor, changes: Tensor) -> Tensor:
        """Each model's mean squared error [M], scaled so that predicting the mean change has 1."""
        return ((self(inputs) - changes) / self.change_scale[1]).square().mean((1, 2))


def fit_models(models: Models, optimizer: torch.optim.Optimizer, data: Tensors, args: Args) -> dict[str, Any]:
    """Train until every model has stopped, and leave each with the weights that validated best."""

    def errors(rows: Tensor) -> Tensor:
        return models.errors(data["inputs"][rows.T], data["changes"][rows.T])

    models.rescale(data)

    def validate() -> Tensor:
        return errors(data["validation"])

    stopper = EarlyStopping(models, args.patience)
    while stopper.goes_on(validate) and stopper.epochs < args.model_epochs:
        shuffled = data["training"][torch.randperm(len(data["training"]))]
        for rows in shuffled.split(args.model_batch_size):
            optimizer.zero_grad()
            errors(rows).sum().backward()
            optimizer.step()
    stopper.restore()
    return {
        "losses/model_validation_error": stopper.best.mean(),
        "charts/model_epochs": stopper.epochs,
    }


class EarlyStopping:
    """Keeps each model's best weights. One out of patience stays in the batch, but is ignored."""

    def __init__(self, models: Models, patience: int) -> None:
        self.parameters = list(models.parameters())
        self.patience = patience
        self.epochs = -1  # the first validation comes before any training
        self.kept = [x.detach().clone() for x in self.parameters]
        self.best = torch.full_like(self.kept[0][:, 0, 0], math.inf)  # [M]
        self.waited = torch.zeros_like(self.best)

    @torch.no_grad()
    def goes_on(self, validate: Callable[[], Tensor]) -> bool:
        """Validate the models, and say whether any of them should train for another epoch."""
        errors = validate()  # [M]
        active = self.waited < self.patience
        self.waited = torch.where(active & (errors < 0.99 * self.best), 0, self.waited + 1)
        better = active & (errors < self.best)
        pairs = zip(self.parameters, self.kept)
        self.kept = [torch.where(better[:, None, None], new, old) for new, old in pairs]
        self.best = torch.where(better, errors, self.best)
        self.epochs += 1
        return bool((self.waited < self.patience).any())

    @torch.no_grad()
    def restore(self) -> None:
        for parameter, kept in zip(self.parameters, self.kept):
            parameter.copy_(kept)


class Senses:
    """What lies between the policy and raw states: --norm-obs, and the units of the actions."""

    def __init__(self, envs: Envs, args: Args, like: Tensor | None = None) -> None:
        """States and actions will have the precision and the device of `like`."""
        like = torch.zeros((), device=envs.device) if like is None else like

        def as_tensor(x: Any) -> Tensor:
            return like.new_tensor(np.ravel(x))

        stats = envs.observer.stats
        self.normalises = args.norm_obs
        self.mean = as_tensor(stats.mean)
        self.std = as_tensor(deviations_of(stats))
        self.middle, self.half_width = map(as_tensor, envs.units)
        self.takes_integers = envs.action_space.dtype.kind != "f"
        self.low = as_tensor(envs.action_space.low)
        self.high = as_tensor(envs.action_space.high)

    def see(self, obs: Tensor) -> Tensor:
        seen = ((obs - self.mean) / self.std).clamp(-10, 10) if self.normalises else obs
        return seen.float()

    def clip(self, actions: Tensor) -> Tensor:
        """The policy's actions as the task gets them: in its units, and within its bounds."""
        actions = self.middle + self.half_width * actions
        return (actions.round() if self.takes_integers else actions).clamp(self.low, self.high)


class ImaginedWorld:
    """Like a World, with a model for each task. Episodes begin where real ones did."""

    def __init__(self, models: Models, rules: Rules, first_obs: Tensor, senses: Senses, args: Args) -> None:
        self.models = models
        self.rules = rules
        self.first_obs = first_obs
        self.senses = senses
        self.shape = (args.num_tasks, args.imagined_envs)
        self.horizon = time_limit(args)
        self.acting = nullcontext()  # imagined steps are not timed as acting

    def reset(self) -> Tensor:
        self.obs = self.first_obs[torch.randint(len(self.first_obs), self.shape)]
        return self.senses.see(self.obs)

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        obs = self.obs
        actions = self.senses.clip(actions)
        self.obs = obs + self.models(torch.cat([obs, actions], 2))
        rewards, ended = self.rules(obs, actions, self.obs)
        return self.senses.see(self.obs), rewards.float(), ended


# -------------------------------------------- Episodes --------------------------------------------


class World:
    """M × E environments, seen as M tasks."""

    def __init__(self, envs: Envs, args: Args) -> None:
        self.envs = envs
        self.shape = (args.num_tasks, args.num_envs)
        self.acting = Stopwatch(envs.device)
        self.horizon = time_limit(args)
        self.enders: list[int] = []  # the environment of each episode that has ended since `reset`

    def reset(self) -> Tensor:
        self.envs.reset(int(torch.randint(2**62, ())))
        self.envs.ended.clear()
        self.enders.clear()
        return self.envs.obs["vector"].unflatten(0, self.shape)

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next observations [M, E, O], the rewards, and which episodes ended."""
        rewards, done, _, _ = self.envs.step(actions.flatten(0, 1))
        self.enders += done.nonzero()[:, 0].tolist()
        obs = self.envs.obs["vector"].unflatten(0, self.shape)
        return obs, rewards.view(self.shape), done.view(self.shape)


class Episodes(NamedTuple):
    """The steps of each task's episodes, as [M, N, ...], and their totals, as [M, E]."""

    obs: Tensor
    actions: Tensor
    logprobs: Tensor
    advantages: Tensor
    shares: Tensor  # of each step in its task's means: equal, but 0 after an episode's end
    returns: Tensor
    lengths: Tensor


@torch.no_grad()
def run_episodes(agent: Agent, weights: Weights, world: Any, args: Args, greedy: bool = False) -> Episodes:
    """Play one episode in each environment of a World, with the weights of its task."""
    obs = world.reset()  # [M, E, O]
    steps = []
    alive = torch.ones_like(obs[..., 0], dtype=torch.bool)
    for _ in range(world.horizon):
        with world.acting:
            action = agent(weights, obs, greedy)
        next_obs, reward, ended = world.step(action)
        steps.append((obs, action, reward * alive, alive))
        obs = next_obs
        alive = alive & ~ended
    obs, actions, rewards, alive = (torch.stack(x, 2) for x in zip(*steps))  # [M, E, T, ...]
    advantages = advantages_of(obs, rewards, alive, args).flatten(1)  # [M, N]
    shares = alive.flatten(1) / alive.sum((1, 2))[:, None]
    advantages -= (shares * advantages).sum(1, keepdim=True)  # standardise them within each task
    advantages /= (shares * advantages.square()).sum(1, keepdim=True).sqrt() + 1e-8
    obs = obs.flatten(1, 2)  # [M, N, O]
    actions = actions.flatten(1, 2)
    logprobs = log_probabilities(weights, obs, actions)
    return Episodes(obs, actions, logprobs, advantages, shares, rewards.sum(2), alive.sum(2))


def advantages_of(obs: Tensor, rewards: Tensor, alive: Tensor, args: Args) -> Tensor:
    """GAE, [M, E, T]. The objective is one episode's return, so nothing follows the time limit."""
    if args.centre_rewards:
        rewards = without_constant(rewards, alive)
    returns = discounted_sums(rewards, args.gamma)
    values = fit_baseline(obs, returns, alive)
    next_values = F.pad(values[..., 1:], (0, 1))
    deltas = rewards + args.gamma * next_values - values
    return discounted_sums(deltas, args.gamma * args.gae_lambda)


def without_constant(rewards: Tensor, alive: Tensor) -> Tensor:
    """Take out a task's mean reward if it dwarfs their spread, which the baseline fits too roughly.

    Where a task's episodes differ in length, the constant is the pay for staying alive, and stays.
    """
    steps = alive.sum((1, 2), keepdim=True)
    centred = (rewards - rewards.sum((1, 2), keepdim=True) / steps) * alive
    is_large = rewards.square().sum((1, 2)) > 100 * centred.square().sum((1, 2))  # [M]
    is_even = (alive == alive[:, :1]).flatten(1).all(1)
    return torch.where((is_large & is_even)[:, None, None], centred, rewards)


def discounted_sums(x: Tensor, discount: float) -> Tensor:
    """Sₜ = xₜ + discount × Sₜ₊₁, along the last axis."""
    sums = [torch.zeros_like(x[..., 0])]
    for x_t in reversed(x.unbind(-1)):
        sums.insert(0, torch.add(x_t, sums[0], alpha=discount))
    return torch.stack(sums[:-1], -1)


def fit_baseline(obs: Tensor, returns: Tensor, alive: Tensor) -> Tensor:
    """Values [M, E, T], by regression on powers of the observation and the time.

    Each task gets a fit of its own, because a new task has no trained critic.
    """
    clock = torch.linspace(0, 1, alive.shape[2], device=obs.device).expand(alive.shape)
    powers = [obs, obs.square(), *(clock[..., None] ** n for n in range(4))]
    x = (torch.cat(powers, 3) * alive[..., None]).flatten(1, 2).cpu().double()  # [M, N, 2 O + 4]
    y = returns.flatten(1)[..., None].cpu().double()  # [M, N, 1]
    gram = x.mT @ x
    ridge = torch.diag_embed(1e-5 + 1e-10 * gram.diagonal(0, 1, 2))
    coefficients = torch.linalg.solve_ex(gram + ridge, x.mT @ y).result
    return (x @ coefficients).view(alive.shape).float().to(returns)


# ----------------------------------------- Meta-learning ------------------------------------------


def inner_step(weights: Weights, episodes: Episodes, args: Args) -> Weights:
    """The adapted weights θ', for one task."""

    def objective(weights: Weights) -> Tensor:
        logprobs = log_probabilities(weights, episodes.obs, episodes.actions)
        ratios = (logprobs - episodes.logprobs).exp()
        return (episodes.shares * ratios * episodes.advantages).sum()

    gradients = torch.func.grad(objective)(weights)
    if args.first_order:
        gradients = {name: gradient.detach() for name, gradient in gradients.items()}
    return {name: weights[name] + args.inner_lr * gradient for name, gradient in gradients.items()}


def adapt(agent: Agent, world: Any, args: Args) -> tuple[list[Weights], list[Episodes]]:
    """Each task's weights before and after every inner step, and those steps' episodes."""
    theta = {name: x.detach().expand(args.num_tasks, -1, -1) for name, x in agent.weights.items()}
    policies = [theta]
    rollouts = []
    for _ in range(args.inner_steps):
        rollouts.append(run_episodes(agent, policies[-1], world, args))
        policies.append(torch.func.vmap(inner_step)(policies[-1], rollouts[-1], args=args))
    return policies, rollouts


def outer_loss(weights: Weights, rollouts: list[Episodes], args: Args) -> tuple[Tensor, Tensors]:
    """For one task: repeat its inner steps from θ, and judge the result on the last episodes."""
    *earlier, last = rollouts
    for episodes in earlier:
        weights = inner_step(weights, episodes, args)
    log_ratios = log_probabilities(weights, last.obs, last.actions) - last.logprobs
    ratios = log_ratios.exp()
    clipped = ratios.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    surrogate = torch.minimum(ratios * last.advantages, clipped * last.advantages)
    loss = -(last.shares * surrogate).sum()
    entropy = (weights["log_std"] + math.log(2 * math.pi * math.e) / 2).sum()
    return loss - args.ent_coef * entropy, {
        "losses/policy_loss": loss,
        "losses/approx_kl": (last.shares * (ratios - 1 - log_ratios)).sum(),
        "losses/clipfrac": (last.shares * (ratios != clipped)).sum(),
        "losses/entropy": entropy,
        "losses/logprob_drift": log_ratios.abs().amax(),
    }


def meta_update(agent: Agent, optimizer: torch.optim.Optimizer, rollouts: list[Episodes], args: Args) -> Tensors:
    """The outer steps. Returns the last one's diagnostics."""
    for_each_task = torch.func.vmap(outer_loss, in_dims=(None, 0))  # one θ, and M tasks' episodes
    drifts: list[Tensor] = []
    for epoch in range(args.update_epochs):
        losses, stats = for_each_task(dict(agent.weights), rollouts, args=args)
        kl = stats["losses/approx_kl"].mean()
        if epoch > 0 and args.target_kl is not None and kl > args.target_kl:
            break
        grad_norm = descend(optimizer, losses.mean(), args.max_grad_norm)
        drifts.append(stats["losses/logprob_drift"].detach().amax())
    means = {tag: x.detach().mean() for tag, x in stats.items()}
    return means | {"losses/grad_norm": grad_norm, "losses/logprob_drift": drifts[0]}


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float) -> Tensor:
    """Take one gradient step. Returns the gradient's norm before clipping."""
    optimizer.zero_grad()
    loss.backward()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    norm = nn.utils.clip_grad_norm_(parameters, max_norm or math.inf)
    optimizer.step()
    return norm


def adaptation_tags(rollouts: list[Episodes], kind: str = "") -> Tensors:
    """The mean return after 0, 1, ... inner steps, and what all the steps gained."""
    means = [episodes.returns.mean() for episodes in rollouts]
    tags = {f"charts/{kind}return_step_{step}": mean for step, mean in enumerate(means)}
    return tags | {f"charts/{kind}adaptation_delta": means[-1] - means[0]}


def time_limit(args: Args) -> int:
    limit = args.max_episode_steps or find_task(args.gym_id)[0].max_episode_steps or 0
    require(limit > 0, f"--gym-id {args.gym_id} has no time limit: give --max-episode-steps")
    return limit


# --------------------------------------------- Rounds ---------------------------------------------


@torch.no_grad()
def gather(agent: Agent, weights: Weights, envs: Envs, rules: Rules, data: Data, run: Run) -> Tensors:
    """Play the real task for one time limit, each adapted policy in its own environments."""
    observer: Any = envs.observer  # a StateObserver, whose raw states are on the CPU
    senses = Senses(envs, run.args, observer.states)
    steps = []
    for _ in range(time_limit(run.args)):
        obs, starts = observer.states, envs.starts
        with run.meters.acting:
            seen = senses.see(obs).unflatten(0, (run.args.num_tasks, -1))  # [M, environments, O]
            actions = agent(weights, seen.to(envs.device)).flatten(0, 1)
        rewards, done, _, final_obs = envs.step(actions)
        next_obs = observer.states
        if final_obs is not None:  # where an episode ended, these are already the next one's
            next_obs = torch.where(done[:, None].cpu(), observer.last_states, next_obs)
        steps.append((obs, senses.clip(actions.cpu()), next_obs, rewards, starts))
    obs, actions, next_obs, rewards, starts = map(torch.cat, zip(*steps))
    observer.stats.update(obs.numpy())
    precision = precision_for(torch.cat([obs, actions], 1), envs)
    obs, actions, next_obs = (x.to(envs.device, precision) for x in (obs, actions, next_obs))
    data.add(torch.cat([obs, actions], 1), next_obs - obs, obs[starts])
    rule_rewards, _ = rules(obs, actions, next_obs)
    return {"losses/reward_error": (rule_rewards - rewards).square().mean().sqrt()}


@torch.no_grad()
def error_on_new_steps(models: Models, data: Tensors, args: Args) -> Tensor:
    """The error of the models that the policy was trained in, on the steps that it then took."""
    inputs, changes = (data[name][-steps_per_round(args) :] for name in ("inputs", "changes"))
    return models.errors(inputs.expand(args.num_tasks, -1, -1), changes).mean()


def train(args: Args) -> dict[str, Any]:
    """Run MB-MPO, and return the run's summary."""
    check_args(args)
    # The models and the rules work on raw states and rewards. `Senses` normalises for the policy.
    count = args.num_tasks * args.num_envs
    envs = set_up(replace(args, num_envs=count, norm_obs=False, centre_rewards=False))
    agent = Agent(args, envs).to(envs.device)
    show_true_states(envs)
    rules = find_rules(args, envs)
    data = Data(args, envs.device)
    action_size = math.prod(envs.action_space.shape)
    models = Models(args, envs.shapes["vector"][0], action_size).to(envs.device)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate)
    model_optimizer = torch.optim.Adam(models.parameters(), args.model_lr, fused=True)
    parts = {
        "optimizer": optimizer,
        "models": models,
        "model_optimizer": model_optimizer,
        "data": data,
    }

    def imagine() -> ImaginedWorld:
        first_obs = data.tables["first_obs"]
        return ImaginedWorld(models, rules, first_obs, Senses(envs, args, first_obs), args)

    with Run(args, envs, agent, speed_up(agent, args, "torch"), **parts) as run:
        trial = make_trial(run) if args.trial_envs else None
        if data.tables:  # a resumed run has loaded the models' scales in float32
            models.rescale(data.tables)
        while run.meters.global_step + steps_per_round(args) <= args.total_timesteps:
            has_models = run.meters.global_step > 0  # the first round has none to adapt to
            weights = dict(agent.weights)
            if has_models:
                policies, _ = adapt(agent, imagine(), args)
                weights = policies[-1]
            tags = gather(agent, weights, envs, rules, data, run)
            if has_models:
                tags["losses/model_error"] = error_on_new_steps(models, data.tables, args)
            with run.meters.updating:
                tags |= fit_models(models, model_optimizer, data.tables, args)
                tags |= meta_train(agent, optimizer, imagine(), args)
            tags |= compare(agent, imagine(), trial, args)
            run.log(steps_per_round(args), tags | {"charts/learning_rate": args.learning_rate})
    return run.summary


def meta_train(agent: Agent, optimizer: torch.optim.Optimizer, dream: ImaginedWorld, args: Args) -> Tensors:
    """A round's MAML updates. Returns the last one's diagnostics."""
    for _ in range(args.meta_steps):
        policies, rollouts = adapt(agent, dream, args)
        rollouts.append(run_episodes(agent, policies[-1], dream, args))
        stats = meta_update(agent, optimizer, rollouts, args)
    return stats


def make_trial(run: Run) -> World:
    """Real environments that nothing is learned from, the normaliser included."""
    args = run.args
    count = args.num_tasks * args.trial_envs
    envs = Envs(replace(args, num_envs=count, centre_rewards=False, env_workers=0), run.envs.device)
    envs.observer.stats = run.envs.observer.stats
    envs.observer.frozen = True
    run.closing.callback(envs.vector.close)
    return World(envs, replace(args, num_envs=args.trial_envs))


def compare(agent: Agent, dream: ImaginedWorld, trial: World | None, args: Args) -> Tensors:
    """The same policies' returns, before and after each inner step, imagined and real."""
    policies, imagined = adapt(agent, dream, args)
    imagined.append(run_episodes(agent, policies[-1], dream, args))
    tags = adaptation_tags(imagined, "imagined_")
    if trial is not None:
        tags |= adaptation_tags([run_episodes(agent, weights, trial, args) for weights in policies])
    return tags


def steps_per_round(args: Args) -> int:
    return args.num_tasks * args.num_envs * time_limit(args)


# The algorithm ends here. The rest is plumbing, which rightnet's scripts/sync.py copies from plumbing/.

import hashlib
import importlib
import io
import os
import platform
import random
import re
import shlex
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, fields
from datetime import datetime
from pathlib import Path
from shutil import copytree, ignore_patterns
from types import ModuleType
from typing import Literal

import filelock
import gymnasium as gym
import tyro
from gymnasium.envs.registration import EnvSpec, load_env_creator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm


# -------------------------------------------- Settings --------------------------------------------
class UsageError(Exception):
    """Bad input or a non-finite number. Its message names the cause and the fix, and is shown without a traceback."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(message)


SCRIPT = Path(__file__)
SOURCE = SCRIPT.read_text("utf-8-sig") if SCRIPT.is_file() else ""  # a Ray node may lack the file
STOCK_DIGEST = "33bd4a499d612818"  # this script's digest as scripts/sync.py left it
FORMAT_VERSION = 2  # of the run folder
Count = int  # a setting that must be at least 1; no other may be negative
Fraction = float  # a setting that must be at most 1
Signed = float  # a setting that may be negative
# PORTABLE's values work on any machine. MOVABLE's settings may change on a resume.
PORTABLE = {"device": "cpu", "cuda": True, "threads": None, "compile": False, "scan": "torch", "env_backend": "python"}
PORTABLE |= {"env_workers": 0, "cuda_graphs": False, "bfloat16": False}
MOVABLE = {*PORTABLE, "ray_address", "save_interval", "save_replay", "capture_video", "track", "eval_interval"}


@dataclass
class CommonArgs:
    """The settings of every rightnet script."""

    gym_id: str = "CartPole-v1"  # the task (also --env-id); your own is my_module:MyEnv-v0
    seed: int = 1  # fixes the whole run, unless it has actors on Ray
    exp_name: str = SCRIPT.stem  # names the run
    cuda: bool = True  # --no-cuda keeps the run on the CPU
    device: str = "auto"  # auto (CUDA for images or a wide network, else the CPU), cpu, mps, cuda or cuda:N
    threads: Count | None = None  # CPU threads; by default one, or up to eight for images without a GPU
    compile: bool = False  # run the network through torch.compile, which takes a minute or so to start
    torch_deterministic: bool = True  # keep cuDNN to its repeatable kernels
    run_dir: str | None = None  # a new folder for the run; by default one under runs/
    resume: str | None = None  # the folder of a run to go on with; needs no other flag
    init_from: str | None = None  # the folder of a run, or its best.pt, whose weights and normalisers to start from
    eval_interval: Count | None = None  # steps between scores on separate episodes; keeps the best weights in best.pt
    eval_episodes: Count = 10  # greedy episodes in each such score
    save_model: bool = True  # write checkpoint.pt, which resuming and evaluating need
    track: bool = False  # mirror the metrics to Weights & Biases
    wandb_project_name: str = "rightnet"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    capture_video: bool = False  # record the policy a few times, into videos/ in the run folder

    env_kwargs: str = "{}"  # a JSON object of keyword arguments for the environment
    env_backend: Literal["auto", "python"] = "auto"  # auto takes a faster simulator where fast/ has an exact one
    env_workers: int = 0  # processes that step a slow task's environments side by side; the result stays the same
    max_episode_steps: Count | None = None  # replaces the task's time limit
    frame_stack: Count = 1  # how many of the latest observations the agent sees (also --obs-stack)
    masked_indices: tuple[int, ...] = ()  # entries of the observation vector to hide, such as 1,3
    observe_action: bool = False  # show the agent its last action
    observe_reward: bool = False  # show the agent its last reward
    action_mask: bool = True  # take only the actions that the task's mask allows, if it has one
    rescale_actions: bool = True  # stretch the agent's [-1, 1] to the bounds of each entry of a Box action
    centre_rewards: bool = True  # take a large constant part out of the rewards, where the best policy stays the same
    norm_obs: bool = True  # standardise each entry of the observation, other than a picture's, as training goes
    norm_images: bool = False  # subtract each pixel's running mean, which leaves what moves, and scale that up
    norm_reward: bool = True  # divide rewards by the running deviation of the discounted return
    clip_rewards: bool = False  # learn from the sign of each reward
    sticky_actions: Fraction | None = None  # Atari: the chance that a frame keeps the last action; by default the id's
    noop_max: int = 30  # Atari: a game begins with a random number of idle frames, fewer than this
    episodic_life: bool = True  # Atari: for learning, a lost life ends the episode
    agent_view_size: Count | None = None  # MiniGrid: the side of the agent's view, odd and at least 3
    minigrid_obs: Literal["symbolic", "pixels"] = "symbolic"  # MiniGrid: one-hot cells, or 84×84 pixels


def check_ranges(args: Any) -> None:
    for field in fields(args):
        value, kind = getattr(args, field.name), str(field.type).removesuffix(" | None")
        low, high = {"Count": (1, 2**63), "Fraction": (0, 1), "Signed": (-(2**63), 2**63)}.get(kind, (0, 2**63))
        if isinstance(value, (int, float)) and not low <= value <= high:
            wanted = "from 0 to 1" if high == 1 else "finite" if low < 0 else f"finite and at least {low}"
            raise UsageError(f"--{field.name.replace('_', '-')} {value} is out of range: it must be {wanted}")


@dataclass
class MetaArgs(MetaSettings, CommonArgs):
    __doc__ = MetaSettings.__doc__


@dataclass
class Args(Settings, MetaArgs):
    __doc__ = Settings.__doc__


# ------------------------------------------ Environments ------------------------------------------
def discrete_range(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first value and the number of values of each choice in a Discrete, MultiDiscrete or MultiBinary space."""
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(math.prod(space.shape), int), np.full(math.prod(space.shape), 2)
    options = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(space.start).astype(int), np.ravel(options).astype(int)


def action_units(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The middle and half the width of each entry's range. An open range counts as 2 wide, as near 0 as it can be."""
    low, high = (np.clip(bound.astype(float), -1e30, 1e30) for bound in (space.low, space.high))
    is_open = np.maximum(-low, high) == 1e30
    return np.where(is_open, np.clip(0, low + 1, high - 1), (high + low) / 2), np.where(is_open, 1, (high - low) / 2)


def to_env_actions(space: Any, actions: Tensor, units: tuple[Any, Any] = (0, 1)) -> np.ndarray:
    batch = actions.cpu().numpy().reshape(len(actions), *space.shape)
    if isinstance(space, spaces.Box):
        require(bool(np.isfinite(batch).all()), "the policy gave a non-finite action: lower --learning-rate")
        batch = units[0] + units[1] * batch
        return (batch if space.dtype.kind == "f" else batch.round()).clip(space.low, space.high).astype(space.dtype)
    return (batch + getattr(space, "start", 0)).astype(space.dtype)


def import_companion(name: str) -> ModuleType | None:
    """A module from rightnet's envs/, fast/ or scripts/, beside this file or installed; None if there is none."""
    here = SCRIPT.resolve().parent
    if "rightnet" not in sys.modules and (here / "scripts" / "sync.py").exists() and (here / "fast").exists():
        sys.modules["rightnet"] = ModuleType("rightnet")  # under this name, no package of the user's can collide
        sys.modules["rightnet"].__path__ = [str(here)]
    with suppress(ImportError):
        return importlib.import_module(f"rightnet.{name}")
    return None


def diagnose(check: str, *facts: Any) -> Any:
    """What this function of scripts/diagnoses/ makes of the facts. A lone copy does without, and gets None."""
    diagnoses = import_companion("assistant.hooks")
    return diagnoses and getattr(diagnoses, check)(UsageError, *facts)


def speed_up(network: nn.Module, args: Any, backend: str) -> str:
    """Apply what fast/ offers for any network. Returns `backend`, the core's, joined by the names of those."""
    fast = import_companion("fast.networks")
    for flag in [] if fast else ["compile", "env-workers", "capture-video"]:
        require(not vars(args).get(flag.replace("-", "_")), f"--{flag} needs rightnet's other folders: use a checkout")
    return "+".join([backend, *(fast.speed_up(network, args.compile, args) if fast else [])])


def make_recorder(args: Args) -> Any:
    return diagnose("make_recorder", args)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pick_device(args: Any) -> torch.device:
    present = ["cuda", *(f"cuda:{n}" for n in range(torch.cuda.device_count()))] if torch.cuda.is_available() else []
    present += ["cpu", "mps"] if torch.backends.mps.is_available() else ["cpu"]
    chosen = {"auto": present[0], "auto:cpu": "cpu"}.get(args.device, args.device) if args.cuda else "cpu"
    require(chosen in present, f"--device {args.device} is not available here: use {' or '.join(present)}")
    return torch.device(chosen)


def legal_actions(space: gym.Space, masks: list[Any]) -> np.ndarray:
    """Each environment's mask, laid out as the policy's logits are: [B, choices × most options]. None allows all."""
    _, options = discrete_range(space)
    legal = np.tile(np.ravel(np.arange(options.max()) < options[:, None]), (len(masks), 1))
    for row, mask in zip(legal, masks):
        row[row.copy()] = mask is None or (np.hstack(mask) if isinstance(mask, (tuple, list)) else np.ravel(mask))
    return legal


class RunningStats:
    """The mean and deviation of each feature, over all batches so far (Chan et al.'s parallel update)."""

    def __init__(self, shape: tuple[int, ...], pooled: tuple[int, ...] = ()) -> None:
        self.pooled = pooled  # the axes that share a deviation
        self.mean, self.var, self.count = np.zeros(shape), np.ones(shape), 0

    def scale(self, x: np.ndarray, least: Any = 0) -> np.ndarray:
        """Divide by the deviation, or by `least`, and clip to ±10. A feature that has never varied gives 0."""
        var = self.var.mean(self.pooled) if self.pooled else self.var
        deviation = np.maximum(np.sqrt(abs(var)), least)
        return np.minimum(np.maximum(x / np.where(deviation, deviation, np.inf), -10), 10)

    def update(self, batch: np.ndarray) -> None:
        mean = self.mean if self.count else batch[0].astype(float)  # far from the data, rounding would swamp it
        total, deviations = self.count + len(batch), batch - mean
        shift = deviations.sum(0) / total
        self.var = (self.count * self.var + np.square(deviations).sum(0)) / total - np.square(shift)
        self.mean, self.count = mean + shift, total

    def state_dict(self) -> dict[str, Any]:
        return {name: np.asarray(x).tolist() for name, x in vars(self).items() if name != "pooled"}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update({name: np.array(x) for name, x in saved.items()})


FeatureStats = RunningStats  # for observations; the scripts that keep a replay have their own


def standardise(stats: RunningStats, x: np.ndarray, wanted: bool) -> np.ndarray:
    return stats.scale(x - stats.mean) if wanted else x


class Observer:
    """Turns raw observations into the agent's: split into parts, masked, normalised, and stacked on the last axis."""

    def __init__(self, args: Args, vector: Any) -> None:
        self.args, self.space, self.actions = args, vector.single_observation_space, vector.single_action_space
        self.frozen = False
        tasks: Any = vector.envs if isinstance(vector, gym.vector.SyncVectorEnv) else []
        first = vector.reset(seed=0)[0] if tasks else vector.observation_space.sample()
        can_mask = tasks and args.action_mask and not isinstance(self.actions, spaces.Box)
        self.maskers = tasks if can_mask and tasks[0].legal() is not None else []
        parts = split_observations(self.space, first, args.gym_id)
        size = parts.pop("vector").shape[1] if "vector" in parts else 0
        diagnose("check_masked_indices", args, size)
        self.stats, self.image_stats = FeatureStats((size,)), {}
        for name, (image, *_) in parts.items():
            large = min(image.shape[:2]) >= 36
            picture = large and image.dtype == np.uint8 and np.ptp(image) >= getattr(self.space, "contrast", 64)
            if args.norm_images or not picture:  # for a picture, dividing by 255 will do
                pooled = (0, 1, 2) if args.norm_images else (0, 1) if large else ()
                self.image_stats[name] = FeatureStats(image.shape, pooled)
        self.last = np.zeros((args.num_envs, spaces.flatdim(self.actions) * args.observe_action + args.observe_reward))
        self.last_stats = FeatureStats(self.last.shape[1:])
        parts = self.frames(first, np.ones(args.num_envs, bool), learn=False)
        self.stacks = {name: np.tile(x, args.frame_stack) for name, x in parts.items()}

    def remember(self, actions: np.ndarray, reward: np.ndarray) -> None:
        """For --observe-action and --observe-reward, which show these with the next observation."""
        if self.last.size:
            shown: Any = [[spaces.flatten(self.actions, x) for x in actions]] if self.args.observe_action else []
            self.last = np.column_stack(shown + ([reward] if self.args.observe_reward else []))
            if not self.frozen:
                self.last_stats.update(self.last)

    def frames(self, raw: Any, starts: np.ndarray, learn: bool) -> dict[str, np.ndarray]:
        parts = split_observations(self.space, raw, self.args.gym_id, float)
        if self.args.masked_indices:
            parts["vector"][:, self.args.masked_indices] = 0
        for name, x in parts.items():
            check_finite(x, "observation")
            if stats := self.stats if name == "vector" else self.image_stats.get(name):
                if learn:
                    stats.update(x)
                x = standardise(stats, x, self.args.norm_obs or (self.args.norm_images and name != "vector"))
            parts[name] = x if x.dtype == np.uint8 else x.astype(np.float32)
        if self.last.size:
            last = ~starts[:, None] * standardise(self.last_stats, self.last, self.args.norm_obs)
            parts["vector"] = np.hstack([parts.get("vector", last[:, :0]), last], dtype=np.float32)
        masks = [task.legal() for task in self.maskers]
        return parts | ({"mask": legal_actions(self.actions, masks)} if masks else {})

    def __call__(self, raw: Any, starts: np.ndarray, keep: bool = True) -> Tensors:
        """With `keep` off this is only a look ahead, which leaves the stacks and the statistics as they were."""
        parts = self.frames(raw, starts, learn=keep and not self.frozen)
        for name, frame in parts.items() if self.args.frame_stack > 1 else ():
            parts[name] = x = np.roll(self.stacks[name], -frame.shape[-1])  # as one flat array, which is far faster
            x[starts], x[..., -frame.shape[-1] :] = 0, frame
        if keep:
            self.stacks = parts
        return {name: torch.from_numpy(x) for name, x in parts.items()}


def split_observations(space: gym.Space, batch: Any, gym_id: str, dtype: Any = np.float32) -> dict[str, np.ndarray]:
    """Copy a batch into its images, channels last, and one float vector of all the rest, discrete values one-hot."""
    parts: dict[str, np.ndarray] = {}
    vector = []
    for leaf, x in leaves(space, batch):
        pixels = isinstance(leaf, spaces.Box) and x.ndim > 2 and x.dtype == np.uint8 and leaf.high.max() == 255
        if pixels and x.ndim == 5:  # colour frames that the environment has stacked itself
            x = np.concatenate(x.swapaxes(0, 1), -1)
        if isinstance(leaf, spaces.Box) and (x.ndim == 4 or (pixels and x.ndim == 3)):
            image = x[..., None] if x.ndim == 3 else x
            a, b, c = image.shape[1:]  # the channels are the axis beside a square, or else the shorter of a and c
            image = np.moveaxis(image, 1, 3) if x.ndim == 4 and a != b and (b == c or a < c) else image
            parts[f"image{len(parts)}"] = np.array(image, np.uint8 if pixels else dtype, order="C")
        elif isinstance(leaf, (spaces.Box, spaces.MultiBinary)):
            vector.append(x.reshape(len(x), -1))
        elif isinstance(leaf, (spaces.Discrete, spaces.MultiDiscrete)):
            first, options = discrete_range(leaf)
            vector.append(np.zeros((len(x), options.sum()), np.float32))
            np.put_along_axis(vector[-1], x.reshape(len(x), -1) - first + options.cumsum() - options, 1, axis=1)
        else:
            raise UsageError(f"--gym-id {gym_id} observes {leaf}: wrap it to show a Box or discrete values instead")
    return parts | ({"vector": np.concatenate(vector, 1, dtype=dtype)} if vector else {})


def check_finite(batch: np.ndarray, what: str) -> None:
    if batch.dtype.kind == "f" and np.count_nonzero(np.isfinite(batch)) < batch.size:
        where = np.argwhere(~np.isfinite(batch))[0]
        entry = f" at index {where[1:].tolist()}" if batch.ndim > 1 else ""
        raise UsageError(f"environment {where[0]} returned a non-finite {what}: {batch[*where]}{entry}")


def centre(reward: np.ndarray, terminated: np.ndarray, lengths: np.ndarray, known: Any, args: Args) -> np.ndarray:
    """While episodes are equally long, subtract a mean that dwarfs the spread: of all steps, then of the last steps."""
    known["lengths"] = list({*known["lengths"], *lengths.tolist()})[:2]
    for constant, sample, rows in (("offset", "rewards", np.ones_like(terminated)), ("bonus", "ends", terminated)):
        if len(known[sample]) < 1000 and rows.any():
            known[sample] = seen = known[sample] + reward[rows].tolist()
            size, spread = abs(np.mean(seen)), np.std(np.subtract(seen, seen[0]))
            large = len(seen) > 1 and size > 5 * spread and (size > 2 or (args.norm_reward and spread > 0))
            known[constant] = float(np.mean(seen)) if large else 0.0
        known[constant] *= len(known["lengths"]) < 2  # otherwise it is the pay for living long, or for finishing
        reward = reward - known[constant] * rows
    return reward


def make_minigrid(args: Args, spec: EnvSpec, kwargs: dict[str, Any]) -> gym.Env:
    settings: dict[str, Any] = {"agent_view_size": args.agent_view_size, "max_episode_steps": args.max_episode_steps}
    env: Any = gym.make(spec, **{name: value for name, value in settings.items() if value} | kwargs)
    # MiniGrid's rewards depend on a limit of its own, so move that only where it would end an episode too soon.
    env.unwrapped.max_steps = max(env.unwrapped.max_steps, args.max_episode_steps or 0)
    space, view = env.observation_space, env.unwrapped.agent_view_size
    usual = isinstance(space, spaces.Dict) and space.get("image") == spaces.Box(0, 255, (view, view, 3), np.uint8)
    if not (usual and space is env.unwrapped.observation_space):  # the user chose what to show
        return env
    pixels = np.arange(84) * view * (tile := math.ceil(84 / view)) // 84
    symbolic = args.minigrid_obs == "symbolic"  # each cell in view is an object, a colour and a state
    cells = spaces.MultiDiscrete(np.tile([11, 6, 3], (view, view, 1)))
    image = cells if symbolic else spaces.Box(0, 255, (84, 84, 3), np.uint8)
    added = {key: space[key] for key in space.keys() - {"image", "direction", "mission"}}

    def show(obs: dict[str, Any]) -> Any:
        x = obs["image"] if symbolic else env.unwrapped.get_frame(tile_size=tile, agent_pov=True)[pixels][:, pixels]
        return {key: obs[key] for key in added} | {"image": x} if added else x

    return gym.wrappers.TransformObservation(env, show, spaces.Dict(added | {"image": image}) if added else image)


def quieten_mujoco() -> None:
    diagnose("show_mujoco_warnings_once")


def prepare_opengl(gym_id: str) -> None:
    diagnose("choose_opengl", gym_id)
    if os.environ.get("MUJOCO_GL", "").lower() in ("egl", "osmesa") and "OpenGL" not in sys.modules:
        with suppress(ImportError):  # torch imports Triton late, which crashes once Mesa has loaded its own LLVM
            importlib.import_module("triton")


def make_doom(args: Args, spec: EnvSpec, kwargs: dict[str, Any]) -> gym.Env:
    """4 tics a step, on a small grey screen of which every other row and column is kept."""
    doom: dict[str, Any] = {"frame_skip": 4, "screen_resolution": "RES_160X120", "screen_format": "GRAY8"}
    kwargs = {"doom_config_path": os.devnull} | kwargs
    if spec.additional_wrappers or spec.max_episode_steps or doom.keys() & spec.kwargs:
        return gym.make(spec, args.max_episode_steps, **kwargs)  # the user's own registration, as it is
    game: Any = gym.make(spec, args.max_episode_steps, **doom | kwargs)
    screen = spaces.Box(0, 255, game.observation_space["screen"].low[::2, ::2].shape, np.uint8)
    space: Any = spaces.Dict({**game.observation_space, "screen": screen})
    space.contrast = 0  # the screen is a picture, however dim its first frame
    return gym.wrappers.TransformObservation(game, lambda obs: obs | {"screen": obs["screen"][::2, ::2]}, space)


class Suite(NamedTuple):
    mark: str  # the classes that its tasks descend from, or their namespace
    prefix: str | tuple[str, ...] = ""  # what their ids begin with, where that tells which packages to import
    packages: tuple[str, ...] = ()  # importing these registers its tasks
    make: Any = None  # builds one environment, where gym.make alone will not do


SUITES = {
    "mujoco": Suite("MujocoEnv"),
    "box2d": Suite("LunarLander BipedalWalker"),  # not CarRacing, which shows pixels
    "vizdoom": Suite("VizdoomEnv", "Vizdoom", ("vizdoom.gymnasium_wrapper",), make_doom),
    "dm_control": Suite("dm_control", "dm_control/", ("dm_control", "shimmy")),  # Shimmy alone registers nothing
    "popgym": Suite("", "popgym-", ("popgym",)),
    "robotics": Suite("", ("AdroitHand", "AntMaze", "FrankaKitchen", "PointMaze"), ("gymnasium_robotics",)),
    "atari": Suite("AtariEnv", packages=("ale_py",)),
    "minigrid": Suite("MiniGridEnv", packages=("minigrid",), make=make_minigrid),
}


def find_task(gym_id: str) -> tuple[EnvSpec, str]:
    """An id's registration, and the suite that this shows it to be from."""
    prepare_opengl(gym_id)
    module, _, name = gym_id.rpartition(":")
    require(not re.search(r"^\.|/|\.py$", module), f"--gym-id {gym_id} names a file: write it as my_module:{name}")
    try:
        if module:
            sys.path[:] = [os.getcwd(), *(folder for folder in sys.path if folder != os.getcwd())]
            importlib.import_module(module)
        spec = find_registration(name, gym_id)
        creator: Any = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        raise missing_package(gym_id, error) from None
    marks = {spec.namespace, *(ancestor.__name__ for ancestor in getattr(creator, "__mro__", ()))}
    suite = next((suite for suite in SUITES if marks & set(SUITES[suite].mark.split())), "other")
    varied = spec.kwargs.get("mode") or spec.kwargs.get("difficulty") or spec.kwargs.get("obs_type") == "ram"
    return spec, "other" if suite == "atari" and (varied or creator.__module__ != "ale_py.env") else suite


def find_registration(name: str, gym_id: str) -> EnvSpec:
    if name not in gym.registry:
        import_companion("envs")
    for suite in SUITES.values():
        for package in suite.packages if name not in gym.registry and name.startswith(suite.prefix) else ():
            with suppress(*[] if suite.prefix else [ModuleNotFoundError]):  # without a prefix it is only a guess
                importlib.import_module(package)
    if name not in gym.registry:
        fix = diagnose("suggest_task", name) or "write my_module:MyEnv-v0; rightnet's own tasks need its envs/ folder"
        raise UsageError(f"--gym-id {gym_id} is not registered: {fix}")
    return gym.registry[name]


def missing_package(gym_id: str, error: Exception) -> UsageError:
    fix = diagnose("suggest_package", gym_id, error) or "install what it needs"
    return UsageError(f"--gym-id {gym_id} cannot be loaded: {error}; {fix}")


def is_stock_game(spec: EnvSpec) -> bool:
    """Whether ALE's batched games can stand in for it: it adds no wrapper, limit or setting, and patches no method."""
    usual = {"frameskip": (1, 4, (2, 5)), "max_num_frames_per_episode": (108_000,)}
    passed_on = {"game", "full_action_space", "repeat_action_probability"}
    changed = any(value not in usual.get(name, ()) for name, value in spec.kwargs.items() if name not in passed_on)
    methods = [x for x in vars(sys.modules["ale_py"].AtariEnv).values() if hasattr(x, "__code__")]
    patched = any("ale_py" not in x.__globals__["__name__"] for x in methods)
    return not (patched or changed or spec.additional_wrappers or spec.max_episode_steps)


def make_atari(args: Args, registered: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """ALE's C++ environments: 84×84 grey frames, 4 emulator frames a step, the last two max-pooled."""
    sticky = registered.get("repeat_action_probability", 0.25) if args.sticky_actions is None else args.sticky_actions
    settings: dict[str, Any] = {
        "repeat_action_probability": sticky,
        "full_action_space": registered.get("full_action_space", False),
        "max_num_frames_per_episode": min(4 * (args.max_episode_steps or 27_000), 2**31 - 1),
        "noop_max": args.noop_max,
        "num_threads": min(args.num_envs, args.threads or usable_cores()),
        # Envs stacks, clips and counts lives itself. ALE would hide the raw score, and restart the game at a lost life.
        "stack_num": 1,
        "reward_clipping": False,
    }
    from ale_py.vector_env import AtariVectorEnv

    feeds_graphs = hasattr(args, "cuda_graphs") and args.env_backend == "auto" and pick_device(args).type == "cuda"
    games = import_companion("fast.simulators.games") if feeds_graphs else None
    batch = games.choose(args, kwargs) if games else AtariVectorEnv
    return batch(registered["game"], args.num_envs, **settings | kwargs)


class Task(gym.Wrapper):
    """One environment of a batch. It keeps its latest `info`, as batching those fails if they vary in shape."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.obs, self.info = self.env.reset(seed=seed, options=options or None)
        return self.obs, self.info

    def step(self, action: Any) -> Any:
        self.obs, reward, terminated, truncated, self.info = self.env.step(action)
        return self.obs, np.asarray(reward).item(), terminated, truncated, self.info

    def legal(self) -> Any:  # the mask for the next action, or None
        for source in (self.info, self.obs):
            if isinstance(source, dict) and "action_mask" in source:
                return source["action_mask"]
        masks = self.get_wrapper_attr("action_masks") if self.has_wrapper_attr("action_masks") else None
        return masks() if callable(masks) else masks


def make_vector_env(args: Args, render_mode: str | None = None) -> Any:
    """The raw environments. They never reset by themselves: Envs.step does that."""
    random.seed(args.seed)  # a constructor may draw from the global generators
    np.random.seed(args.seed % 2**32)
    spec, suite = find_task(args.gym_id)
    quieten_mujoco()
    try:
        if suite == "atari" and is_stock_game(spec):
            return make_atari(args, spec.kwargs, json.loads(args.env_kwargs))
        drawing = {"render_mode": render_mode} if render_mode else {}
        make = diagnose("make_in_workers", args, make_env) or make_env
        makers = [lambda: Task(make(args, spec, suite, json.loads(args.env_kwargs) | drawing))] * args.num_envs
        vector: Any = gym.vector.SyncVectorEnv(makers, copy=False, autoreset_mode=gym.vector.AutoresetMode.DISABLED)
    except Exception as error:
        diagnose("explain_construction", args, error)
        raise
    vector._add_info = lambda *_: {}
    simulators = import_companion("fast.simulators.batches") if args.env_backend == "auto" else None
    return (simulators and simulators.accelerate(vector)) or vector


def make_env(args: Args, spec: EnvSpec, suite: str, kwargs: dict[str, Any]) -> gym.Env:
    if suite in SUITES and (make := SUITES[suite].make):
        return make(args, spec, kwargs)
    return gym.make(spec, max_episode_steps=args.max_episode_steps, **kwargs)


def to_device(tensors: Tensors, device: torch.device) -> Tensors:
    if device.type != "cpu" and (fast := import_companion("fast.gpu.uploads")):
        return fast.in_one_transfer(tensors, device)
    return tensors if device.type == "cpu" else {name: x.to(device) for name, x in tensors.items()}


class Envs:
    """A batch of environments as the agent meets them. `obs` is what it acts on next; `starts` marks new episodes."""

    def __init__(self, args: Args, device: torch.device, render_mode: str | None = None) -> None:
        self.args, self.device = args, device
        self.deliver_to = device  # where observations and rewards are wanted
        self.shows_true_ends = False  # whether `step` gives the last observation of an episode that terminates, too
        self.vector = make_vector_env(args, render_mode)
        self.action_space = self.vector.single_action_space
        rescale = args.rescale_actions and isinstance(self.action_space, spaces.Box)
        self.units = action_units(self.action_space) if rescale else (0, 1)
        diagnose("guard", self)
        self.observer = Observer(args, self.vector)
        self.shapes = {name: x.shape[1:] for name, x in self.observer.stacks.items() if name != "mask"}
        self.atari = hasattr(self.vector, "ale")  # ALE's batch, or fast/'s
        self.return_stats = RunningStats(())
        self.normalisers = {"obs": self.observer.stats, "return": self.return_stats} | self.observer.image_stats
        self.normalisers |= {"last": self.observer.last_stats} if self.observer.last.size else {}
        self.centres = args.centre_rewards and not args.clip_rewards
        self.centring: dict[str, Any] = {"lengths": [], "rewards": [], "offset": 0.0, "ends": [], "bonus": 0.0}
        self.episodes, self.recent_returns = 0, deque[float](maxlen=100)
        self.ended: dict[str, list[float]] = {}  # by tag, the totals of what has ended since the last log

    def reset(self, step: int = 0) -> None:
        """Begin new episodes everywhere, seeded by the run's seed and the step that it has reached."""
        seeds = np.random.default_rng([self.args.seed, step]).integers(2**31, size=self.args.num_envs)
        random.seed(int(seeds[0]))  # for environments that draw from the global generators
        np.random.seed(seeds[0])
        raw, self.info = self.vector.reset(seed=seeds if self.atari else seeds.tolist())
        self.score, self.length, self.clipped_score, self.life_score, self.discounted = np.zeros((5, len(seeds)))
        self.observe(raw, np.ones(len(seeds), bool))

    def observe(self, raw: Any, starts: np.ndarray, **results: np.ndarray) -> list[Tensor]:
        """Set `obs` and `starts`. The step's other results travel with them, and are returned."""
        others = {name: torch.from_numpy(x) for name, x in (results | {"starts": starts}).items()}
        self.obs = to_device(self.observer(raw, starts) | others, self.deliver_to)
        self.starts = self.obs.pop("starts")
        return [self.obs.pop(name) for name in results]

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensors | None]:
        """Returns the rewards, which episodes ended, which of those were only cut off, and what those saw last."""
        taken = to_env_actions(self.action_space, actions, self.units)
        raw, reward, terminated, truncated, info = self.vector.step(taken.copy())  # a task may change it
        check_finite(reward, "reward")
        self.observer.remember(taken, np.sign(reward) if self.args.clip_rewards else reward)
        over = terminated | truncated
        if self.atari:
            terminated = terminated | self.loses_life(self.info["lives"], info["lives"])
        done, cut_off = terminated | truncated, truncated & ~terminated
        final_obs = None
        if np.count_nonzero(over if self.shows_true_ends else cut_off):
            final_obs = to_device(self.observer(raw, np.zeros_like(done), keep=False), self.deliver_to)
        learned = self.book_reward(reward, terminated, over, done)
        if np.count_nonzero(over):  # reset now, not in the next step, so that no step leads into another episode
            raw, info = self.vector.reset(options={"reset_mask": over})
        self.info = info
        rewards, cuts = self.observe(raw, done, rewards=learned, cuts=cut_off)
        return rewards, self.starts, cuts, final_obs

    def loses_life(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Whether a lost life ends the episode, for learning. Some games linger on 0 lives before they are over."""
        return self.args.episodic_life & (after < before) & (after > 0)

    def book_reward(self, reward: np.ndarray, terminated: np.ndarray, over: np.ndarray, done: np.ndarray) -> np.ndarray:
        """Add a step's raw rewards to the scores, and return those that the agent learns from."""
        learned = reward
        if self.centres and len(self.centring["lengths"]) < 2:
            learned = centre(reward, terminated, ((self.length + 1) * terminated)[over], self.centring, self.args)
        self.keep_score(reward, over, done)
        return self.shape_reward(learned, done)

    def shape_reward(self, reward: np.ndarray, done: np.ndarray) -> np.ndarray:
        reward = np.sign(reward) if self.args.clip_rewards else reward
        if self.args.norm_reward:
            self.discounted = self.args.gamma * self.discounted + reward
            self.return_stats.update(self.discounted)
            self.discounted[done] = 0
            reward = self.return_stats.scale(reward, least=abs(self.return_stats.mean) / 8)
        return reward.astype(np.float32)

    def keep_score(self, reward: np.ndarray, over: np.ndarray, done: np.ndarray) -> None:
        """Add up raw rewards over whole episodes or games, whatever the agent learns from."""
        totals: list[Any] = [("episodic_return", self.score, reward, over), ("episodic_length", self.length, 1, over)]
        if self.args.clip_rewards:
            totals.append(("clipped_return", self.clipped_score, np.sign(reward), over))
        if self.atari and self.args.episodic_life:
            totals.append(("life_return", self.life_score, reward, done))
        for _, total, gain, _ in totals:
            total += gain
        if np.count_nonzero(done):
            self.episodes += int(np.count_nonzero(over))
            self.recent_returns.extend(self.score[over].tolist())
            for tag, total, _, ended in totals:
                self.ended.setdefault(f"charts/{tag}", []).extend(total[ended].tolist())
                total[ended] = 0

    def state_dict(self) -> dict[str, Any]:
        saved = {f"{name}_stats": stats.state_dict() for name, stats in self.normalisers.items()}
        play = {"episodes": self.episodes, "recent_returns": list(self.recent_returns)}
        return saved | play | {"centring": {**self.centring}, "masked": bool(self.observer.maskers)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, stats in self.normalisers.items():
            stats.load_state_dict(saved[f"{name}_stats"])
        self.episodes, self.recent_returns = saved["episodes"], deque(saved["recent_returns"], maxlen=100)
        self.centring |= saved.get("centring", {})


def set_up(args: Args) -> Envs:
    """Make the environments, and set torch up for the run."""
    torch.manual_seed(args.seed)  # for the environments' constructors, and again below for the network
    envs = Envs(args, pick_device(args))
    diagnose("settle_device", envs)  # for a small network, --device auto becomes auto:cpu
    # A small network gains nothing from threads, and loses a lot when they have to share cores with other runs.
    convolves_here = "image0" in envs.shapes and envs.device.type == "cpu"
    torch.set_num_threads(args.threads or (min(8, usable_cores()) if convolves_here else 1))
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.backends.cudnn.allow_tf32 = False  # its rounding would set acting and training apart
    return envs


# ----------------------------------------- The run folder -----------------------------------------
def claim_folder(folder: Path, args: Args) -> Any:
    """Lock the folder for this process. The system drops the lock when the process ends, however it ends."""
    try:
        taken = folder.exists() and {path.name for path in folder.iterdir()} - {".lock", "checkpoint.pt.tmp"}
        require(bool(args.resume) or not taken, f"--run-dir {folder} is not empty: choose a new folder, or --resume it")
        folder.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise UsageError(f"another process is training in {folder}: stop it, or choose another folder") from None
    except OSError as error:
        raise UsageError(f"--run-dir {folder} cannot be written ({error.strerror}): choose another folder") from None


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """Whatever happens meanwhile, `path` holds either its old contents or all of the new."""
    temporary = path.with_name(path.name + ".tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        diagnose("replace_file", temporary, path) or temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def load_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / "checkpoint.pt"
    require(path.is_file(), f"{folder} holds no checkpoint.pt: name the folder of a run that was saved")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version, _, _ = int(checkpoint["format_version"]), checkpoint["script"], checkpoint["args"]
    except Exception:  # each kind of damage raises an error of its own
        raise UsageError(f"{path} is cut off, damaged or not rightnet's: restore it from a copy") from None
    require(version <= FORMAT_VERSION, f"{path} has format {version}, newer than {FORMAT_VERSION}: update rightnet")
    if version < FORMAT_VERSION:
        checkpoint = diagnose("migrate", checkpoint)
        require(bool(checkpoint), f"{path} has format {version}, which a lone copy cannot read: install rightnet")
    return checkpoint


class Logger:
    """Sends each row of metrics to metrics.jsonl, TensorBoard, W&B and the progress display."""

    def __init__(self, args: Args, folder: Path, run_id: str, step: int, closing: ExitStack) -> None:
        # metrics.jsonl is the record. Cut it back to the checkpoint's step, and write TensorBoard's copy anew.
        path, rows, end = folder / "metrics.jsonl", [], 0
        lines = path.read_bytes().splitlines() if path.exists() else []
        for number, line in enumerate(lines, 1):
            with suppress(Exception):  # a damaged line stays, unless it is after the cut
                event = Event(step=(row := json.loads(line))["global_step"])
                if event.step <= step and sum(row.values(), row["metrics/train_seconds"]):
                    rows.append(row)
                    end = number
        write_atomically(path, b"".join(line + b"\n" for line in lines[:end]))
        self.file = closing.enter_context(path.open("ab"))
        for events in folder.glob("events.out.tfevents.*"):
            events.unlink()
        # SummaryWriter would write from a thread, where a full disk cannot be caught.
        self.board = closing.enter_context((folder / f"events.out.tfevents.{time.time():.6f}").open("wb"))
        self.began = time.time() - (rows[-1]["metrics/train_seconds"] if rows else 0)
        for row in rows:
            self.plot(row)
        self.wandb = None
        if args.track:
            names = {"project": args.wandb_project_name, "entity": args.wandb_entity, "name": folder.name, "id": run_id}
            self.wandb = run = importlib.import_module("wandb").init(**names, dir=folder.resolve(), resume="allow")
            closing.push(lambda kind, *_: run.finish(exit_code=int(kind is not None)))
            self.wandb.config.update(asdict(args), allow_val_change=True)
        self.total, self.printed_at = args.total_timesteps, -math.inf
        self.bar = tqdm(total=self.total, initial=step, unit=" steps", unit_scale=True, disable=None, smoothing=0.1)
        closing.enter_context(self.bar)

    def say(self, text: str, file: Any = None) -> None:
        with suppress(OSError):  # Ctrl-C also ends the `tee` that reads this, and the run has yet to save
            print(text, file=file, flush=True)

    def plot(self, row: dict[str, Any]) -> None:
        event = Event(step=row["global_step"], wall_time=self.began + row["metrics/train_seconds"])
        for tag in row.keys() - {"global_step"}:
            event.summary.value.add(tag=tag, simple_value=row[tag])
        RecordWriter(self.board).write(event.SerializeToString())
        self.board.flush()

    def write(self, row: dict[str, Any], recent_return: float | None) -> None:
        step, speed = row["global_step"], row["charts/SPS"]
        self.file.write(json.dumps(row).encode() + b"\n")
        self.file.flush()
        self.plot(row)
        if self.wandb:
            self.wandb.log(row, step=step, commit=True)  # W&B drops the steps that it has from before a resume
        score = "return -" if recent_return is None else f"return {recent_return:.2f}"
        if not self.bar.disable:
            self.bar.set_description_str(score, refresh=False)
            self.bar.update(step - self.bar.n)
        elif time.monotonic() > self.printed_at + 10:
            left = tqdm.format_interval((self.total - step) / speed)
            self.say(f"step {step:,} of {self.total:,}, {score}, {speed:,.0f} steps/s, {left} left")
            self.printed_at = time.monotonic()


def check_wandb(project: str = "") -> None:
    diagnose("check_wandb", project)


class Stopwatch:
    """Adds up the time inside its `with` blocks. CUDA notes the times itself, so that no block waits for it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.calls = 0
        self.seconds = 0.0  # without the blocks in `unread`
        self.unread: list[tuple[Any, Any]] = []  # CUDA's events at the two ends of each block

    def now(self) -> Any:
        if self.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self.device))
            return event
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    def __enter__(self) -> None:
        self.began = self.now()

    def __exit__(self, *_: object) -> None:
        self.calls += 1
        if self.device.type == "cuda":
            self.unread.append((self.began, self.now()))
        else:
            self.seconds += self.now() - self.began

    def read(self) -> float:
        """The seconds so far, once the device has caught up."""
        while self.unread:
            began, ended = self.unread.pop()
            ended.synchronize()
            self.seconds += began.elapsed_time(ended) / 1000
        return self.seconds


class Meters:
    """A run's counters, clocks and peaks. They add up over resumes."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.acting, self.updating = device, Stopwatch(device), Stopwatch(device)
        self.global_step, self.updates, self.acts, self.act_seconds, self.train_seconds = 0, 0, 0, 0.0, 0.0
        self.peaks: dict[str, float] = {}

    def advance(self, steps: int, seconds: float, drift: float | None) -> dict[str, float]:
        """Count the work since the last call, and return its tags."""
        acting, updating = self.acting, self.updating
        self.acting, self.updating = Stopwatch(self.device), Stopwatch(self.device)
        self.global_step += steps
        self.updates += updating.calls
        self.acts += acting.calls
        self.act_seconds += acting.read()
        self.train_seconds += seconds
        memory = peak_memory(self.device)
        for tag, value in (memory | ({} if drift is None else {"losses/logprob_drift": drift})).items():
            self.peaks[tag] = max(self.peaks.get(tag, 0.0), value)
        clocks = {"metrics/inference_latency": acting, "metrics/training_time_per_update": updating}
        tags = {tag: clock.read() / clock.calls for tag, clock in clocks.items() if clock.calls} | memory
        return tags | {"charts/SPS": self.global_step / self.train_seconds, "metrics/train_seconds": self.train_seconds}

    def summary(self) -> dict[str, Any]:
        return {
            "global_step": self.global_step,
            "sps": self.global_step / self.train_seconds if self.global_step else None,
            "train_seconds": self.train_seconds,
            "inference_latency_ms": 1000 * self.act_seconds / self.acts if self.acts else None,
            "peak_rss_gb": self.peaks.get("metrics/peak_rss_GB"),
            "gpu_allocated_gb": self.peaks.get("metrics/GPU_memory_allocated_GB"),
            "gpu_reserved_gb": self.peaks.get("metrics/GPU_memory_reserved_GB"),
            "max_logprob_drift": self.peaks.get("losses/logprob_drift"),
        }

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, (int, float, dict))}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update({name: saved[name] for name in self.state_dict()})


def peak_memory(device: torch.device) -> dict[str, float]:
    peaks = {}
    with suppress(ImportError):  # Windows has no such meter
        resource = importlib.import_module("resource")
        unit = 1 if sys.platform == "darwin" else 1024
        peaks["metrics/peak_rss_GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    if device.type == "cuda":
        peaks["metrics/GPU_memory_allocated_GB"] = torch.cuda.max_memory_allocated(device) / 1e9
        peaks["metrics/GPU_memory_reserved_GB"] = torch.cuda.max_memory_reserved(device) / 1e9
    return peaks | (diagnose("own_peak_memory") or {})  # on Linux, getrusage may give the launching process's peak


def source_digest(text: str) -> str:
    """A fingerprint of a script's code, without its comments, its blank lines and its STOCK_DIGEST."""
    lines = re.sub(r"^STOCK_DIGEST = .*|(^|  )#.*", "", text, flags=re.MULTILINE).splitlines()
    return hashlib.sha256("\n".join(filter(None, map(str.rstrip, lines))).encode()).hexdigest()[:16]


def describe_source() -> dict[str, Any]:
    return {"digest": source_digest(SOURCE), "edited": source_digest(SOURCE) != STOCK_DIGEST}


def check_source(checkpoint: dict[str, Any], folder: Path) -> bool:
    """Refuse to go on with an edited script's run in stock code. Returns whether this is an edit that is new to it."""
    ours, theirs = describe_source(), checkpoint.get("source", {})
    differs = ours["digest"] != theirs.get("digest")
    if differs and theirs.get("edited") and not ours["edited"]:
        stored = folder / f"{Path(checkpoint['script']).name}.py"
        command = shlex.join([sys.executable, "-P", str(stored), "--resume", str(folder)])
        raise UsageError(f"an edited script made the run in {folder}: if you trust the copy there, run {command}")
    return differs and ours["edited"]


def store_source(folder: Path) -> None:
    """A version that the run used before this one stays too, under its digest."""
    path = folder / SCRIPT.name
    if path.exists() and (before := source_digest(path.read_text("utf-8", "replace"))) != source_digest(SOURCE):
        path.replace(path.with_suffix(f".{before}.py"))
    write_atomically(path, SOURCE.encode())


class Run:
    """Owns the run folder during a `with` block: restores, logs, saves, stops on a signal, and says how it ended."""

    def __init__(self, args: Args, envs: Envs, agent: nn.Module, backend: str, **parts: Any) -> None:
        self.args, self.envs, self.agent, self.meters = args, envs, agent, Meters(envs.device)
        self.parts = {"agent": agent, "envs": envs, "meters": self.meters, **parts}  # each has a state_dict
        self.config = describe_run(args, envs, backend)
        self.recorder = make_recorder(args) if args.capture_video else None  # `watch` sets it going
        if args.track:
            check_wandb(args.wandb_project_name)
        name = f"{args.gym_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.folder = Path(args.resume or args.run_dir or Path("runs", re.sub(r"[^\w.-]", "-", name)))
        self.run_id, self.stop_signal, self.saved_step = os.urandom(8).hex(), 0, -1
        if not diagnose("prepare_run", self):  # a lone copy. CQL, which has a dataset, does its own scoring
            wanted = (args.init_from and not args.resume) or (args.eval_interval and not hasattr(args, "dataset_id"))
            require(not wanted, "--init-from and --eval-interval need rightnet's other folders: use a checkout")

    def __enter__(self) -> Run:
        with ExitStack() as closing:
            closing.callback(self.envs.vector.close)
            closing.enter_context(claim_folder(self.folder, self.args))
            with suppress(ValueError):  # only the main thread can take signals
                for number in (signal.SIGINT, signal.SIGTERM):
                    closing.callback(signal.signal, number, signal.signal(number, self.on_signal))
            if self.args.resume:
                self.restore(diagnose("prepare_resume", self) or load_checkpoint(self.folder))
            (self.folder / "summary.json").unlink(missing_ok=True)
            self.save()
            store_source(self.folder)
            write_atomically(self.folder / "config.json", json.dumps(self.config, indent=2).encode())
            self.logger = Logger(self.args, self.folder, self.run_id, self.meters.global_step, closing)
            closing.push(self.conclude)
            self.logger.say(f"{self.folder}: training on {self.envs.device} from step {self.meters.global_step:,}")
            diagnose("watch", self, closing)
            self.envs.reset(self.meters.global_step)
            self.closing = closing.pop_all()
        self.logged_at = time.perf_counter()
        return self

    def on_signal(self, number: int, _: object) -> None:
        """Ask `log` to stop between two updates, where all is consistent. A second Ctrl-C stops at once."""
        if self.stop_signal and number == signal.SIGINT:  # but `timeout` and job schedulers repeat SIGTERM
            raise SystemExit(128 + number)
        self.stop_signal = number
        with suppress(OSError):
            os.write(2, b"\nStopping after this update. Ctrl-C now would stop at once, without saving.\n")

    def log(self, steps: int, stats: dict[str, Any]) -> None:
        """Record the last `steps` steps and what was learned from them; save or stop if that is due."""
        tags = {tag: float(value) for tag, value in stats.items()}
        if broken := [f"{tag} = {value}" for tag, value in tags.items() if not math.isfinite(value)]:
            raise UsageError(f"the update gave a non-finite loss ({', '.join(broken)}): lower --learning-rate")
        drift = tags.get("losses/logprob_drift")
        if (drift or 0) > 1e-3 >= self.meters.peaks.get("losses/logprob_drift", 0):
            tqdm.write(f"warning: logprob_drift is {drift:.2g}: training and acting differ in their policy", sys.stderr)
        seconds, save = time.perf_counter() - self.logged_at, self.save_is_due()
        self.logged_at += seconds
        tags |= self.meters.advance(steps, seconds, drift)
        tags = {tag: sum(totals) / len(totals) for tag, totals in self.envs.ended.items() if totals} | tags
        self.envs.ended.clear()
        self.logger.write({"global_step": self.meters.global_step} | tags, self.recent_return())
        if save or self.stop_signal:
            self.save()
        if self.stop_signal:
            raise SystemExit(128 + self.stop_signal)

    def save_is_due(self) -> bool:
        """Whether --save-interval has run out, or waiting as long again as since the last log would near 5 minutes."""
        updates = self.meters.updates % self.args.save_interval + self.meters.updating.calls
        next_chance = time.monotonic() + time.perf_counter() - self.logged_at
        return self.args.save_model and (updates >= self.args.save_interval or next_chance > self.saved_at + 270)

    def recent_return(self) -> float | None:
        return float(np.mean(self.envs.recent_returns)) if self.envs.recent_returns else None

    def save(self) -> None:
        self.saved_at = time.monotonic()
        if not self.args.save_model:
            return
        if self.saved_step >= 0:
            os.fsync(self.logger.file.fileno())  # the metrics must never be behind the checkpoint
        device = self.envs.device
        rng = {"cpu": torch.get_rng_state()}
        if device.type != "cpu":
            rng[device.type] = torch.get_device_module(device).get_rng_state(device)
        checkpoint = {name: self.config[name] for name in ("format_version", "script", "source", "args")}
        checkpoint |= {name: part.state_dict() for name, part in self.parts.items()}
        torch.save(checkpoint | {"run_id": self.run_id, "rng": rng}, buffer := io.BytesIO())
        write_atomically(self.folder / "checkpoint.pt", buffer.getbuffer())
        self.saved_step = self.meters.global_step

    def restore(self, checkpoint: dict[str, Any]) -> None:
        if check_source(checkpoint, self.folder):
            print("warning: the run began with other code than this edited script's", file=sys.stderr)
        for name, part in self.parts.items():
            part.load_state_dict(checkpoint[name])
        kept, rest = self.folder / f"before-{self.meters.global_step}", ("before-*", "events*", ".lock")
        if self.args.total_timesteps > checkpoint["args"]["total_timesteps"] and not kept.exists():  # it may be a slip
            Path(copytree(self.folder, f"{kept}.tmp", ignore=ignore_patterns(*rest), dirs_exist_ok=True)).rename(kept)
        self.run_id, device = checkpoint["run_id"], self.envs.device
        torch.set_rng_state(checkpoint["rng"]["cpu"])
        if device.type != "cpu" and device.type in checkpoint["rng"]:
            torch.get_device_module(device).set_rng_state(checkpoint["rng"][device.type], device)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self.closing:
            if error:
                raise error
            self.save()

    def conclude(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        interrupted = self.stop_signal and isinstance(error, SystemExit)
        status = "interrupted" if interrupted else "failed" if error else "finished"
        self.summary = {"status": status, "final_return": self.recent_return(), "episodes": self.envs.episodes}
        self.summary |= self.meters.summary() | {"parameters": sum(p.numel() for p in self.agent.parameters())}
        self.summary |= {"error": f"{type(error).__name__}: {error}"} if status == "failed" else {}
        self.logger.bar.close()
        score = "" if self.recent_return() is None else f", final return {self.recent_return():.2f}"
        self.logger.say(f"{self.folder}: {status} at step {self.meters.global_step:,}{score}")
        if error and self.saved_step >= 0:
            program = ["rightnet", SCRIPT.stem] if __package__ else [sys.executable, str(SCRIPT)]
            command = shlex.join([*program, "--resume", str(self.folder.resolve())])
            self.logger.say(f"To go on from the checkpoint at step {self.saved_step:,}:\n{command}", sys.stderr)
        with suppress(*[OSError] if error else []):  # on a full disk, let the first error be the one reported
            write_atomically(self.folder / "summary.json", json.dumps(self.summary, indent=2).encode())


def describe_run(args: Args, envs: Envs, backend: str) -> dict[str, Any]:
    gpu = torch.cuda.get_device_name(envs.device) if envs.device.type == "cuda" else None
    config = {
        "format_version": FORMAT_VERSION,
        "script": SCRIPT.stem,
        "source": describe_source(),
        "args": asdict(args) | {"run_dir": None, "resume": None},  # a run folder may be moved
        "versions": {"python": platform.python_version(), "torch": torch.__version__, "gymnasium": gym.__version__},
        "git_commit": None,
        "hardware": {"system": platform.platform(), "cpu": platform.processor(), "cores": usable_cores(), "gpu": gpu},
        "device": str(envs.device),
        "threads": torch.get_num_threads(),
        "backend": {"network": backend, "envs": type(envs.vector).__module__.removeprefix("rightnet.")},
    }
    return diagnose("add_details", config, args, SCRIPT) or config


# -------------------------------------------- The rest --------------------------------------------
def respell(argv: list[str]) -> list[str]:
    """Rewrite what people type (--cuda False, 1e7, 1,3, other names for a flag) into the forms that tyro takes."""
    kinds = {field.name.replace("_", "-"): str(field.type) for field in fields(Args)}
    words, name = [], ""
    for word in argv:
        if word.startswith("--"):
            name, has_value, word = word[2:].partition("=")
            name = ALIASES.get(name.replace("_", "-"), name.replace("_", "-"))
            words.append(f"--{name}")
            if not has_value:
                continue
        kind = kinds.get(name, "")
        if kind == "bool" and word != "-h":
            yes, no = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
            require(word.lower() in yes + no, f"--{name} {word} is not understood: give true or false")
            words[-1] = f"--{name}" if word.lower() in yes else f"--no-{name}"
        elif kind.startswith(("int", "Count")) and re.fullmatch(r"-?[\d_]*\d(\.\d*)?(e\+?\d\d?)?", word, re.I):
            words.append(str(int(float(word))) if re.search("[.eE]", word) and float(word).is_integer() else word)
        elif kind.startswith("tuple"):
            words += word.strip("[]()").replace(",", " ").split()
        elif words[-1:] == [f"--{name}"] and word != "-h":
            words[-1] += f"={word}"  # so that a value may begin with a dash
        else:
            words.append(word)
    return words


def parse_args(argv: list[str]) -> Args:
    """Flags override the defaults, which are the suite's preset or, with --resume, the run's own settings."""
    argv = respell(argv)
    flags = [word for word in argv if word not in ("-h", "--help")]
    first = tyro.cli(Args, args=flags)
    if first.resume is None:
        suite = find_task(first.gym_id)[1]
        first = tyro.cli(Args, args=flags, default=first.defaults(suite))  # a preset may switch on another
        return tyro.cli(Args, args=argv, default=first.defaults(suite))
    checkpoint = load_checkpoint(Path(first.resume))
    check_source(checkpoint, Path(first.resume))
    script = checkpoint["script"]
    require(script == SCRIPT.stem, f"--resume {first.resume} is a run of {script}.py: use that script")
    saved = saved_args(checkpoint)
    args = tyro.cli(Args, args=argv, default=saved)
    check_resumable(args, saved, diagnose("step_to_return_to", args) or checkpoint["meters"]["global_step"])
    return args


def saved_args(checkpoint: dict[str, Any]) -> Args:
    unknown = ", ".join(sorted(checkpoint["args"].keys() - {field.name for field in fields(Args)}))
    require(not unknown, f"the run has settings that this script lacks ({unknown}): use the script that made it")
    return Args(**checkpoint["args"])


def check_resumable(args: Args, saved: Args, step: float = math.inf) -> None:
    """A run has one set of settings. Only where it runs, what it records and how long it lasts may change."""
    free = {*MOVABLE, "resume", "eval_episodes"} | (set() if saved.track else {"wandb_project_name", "wandb_entity"})
    free |= {"total_timesteps"} if args.total_timesteps >= min(step, saved.total_timesteps) else set()
    free |= {"run_dir"} if args.run_dir and Path(args.run_dir).resolve() == Path(str(args.resume)).resolve() else set()
    for name, value in asdict(args).items():
        flag, before = name.replace("_", "-"), getattr(saved, name)
        problem = f"--{flag} {value} contradicts the run in {args.resume}, which has {before}"
        require(name in free or value == before, f"{problem}: drop the flag, or start a new run")


def is_finished(args: Args) -> bool:
    with suppress(OSError, ValueError, LookupError):
        summary, config = (json.loads(Path(args.resume or "", f"{x}.json").read_text()) for x in ("summary", "config"))
        return summary["status"] == "finished" and config["args"]["total_timesteps"] == args.total_timesteps
    return False


def main(argv: list[str] | None = None) -> None:
    getattr(sys.stdout, "reconfigure", dict)(encoding="utf-8")  # on Windows, a pipe would refuse the γ of --help
    try:
        args = parse_args(sys.argv[1:] if argv is None else argv)
        if args.resume and (diagnose("return_to_finished", args) or is_finished(args)):
            print(f"{args.resume} is finished. A larger --total-timesteps would extend it.")
        else:
            train(args)
    except UsageError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        diagnose("explain_full_disk", error)
        raise


def check_args(args: Args) -> None:
    check_ranges(args)
    diagnose("check_size", args)
    changes = {"norm-reward": args.norm_reward, "clip-rewards": args.clip_rewards}
    changes |= {"frame-stack": args.frame_stack > 1, "masked-indices": bool(args.masked_indices)}
    changes |= {"observe-action": args.observe_action, "observe-reward": args.observe_reward}
    for flag, given in changes.items():
        require(not given, f"--{flag} changes what the models and the task's rules work on: drop the flag")
    require(args.validation_share < 1, "--validation-share 1 leaves nothing to learn from: give less")
    require(steps_per_round(args) > 1, "a round of one step cannot both train and validate: raise --num-envs")
    require(
        args.total_timesteps >= steps_per_round(args),
        f"--total-timesteps {args.total_timesteps} is less than one round: give at least {steps_per_round(args)} "
        "(--num-models × --num-envs × the time limit)",
    )


def leaves(space: Any, batch: Any) -> Iterator[tuple[gym.Space, Any]]:
    """The innermost spaces, each with its part of the batch. Any Box but a picture is flattened."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, batch[key])
    elif isinstance(space, spaces.Box) and len(space.shape) > 1 and not has_picture_size(space):
        yield space, np.reshape(batch, (len(batch), -1))
    elif type(space).__name__ != "MissionSpace":  # MiniGrid's instruction is text, which no network here reads
        yield space, batch


def has_picture_size(space: spaces.Box) -> bool:
    """Whether two of its sides have 36 entries or more."""
    return sorted(space.shape)[-2] >= 36


class StateObserver(Observer):
    """Also keeps the raw vectors in float64: the `states` to act in, and the `last_states` of episodes that ended."""

    def __call__(self, raw: Any, starts: np.ndarray, keep: bool = True) -> Tensors:
        states = torch.from_numpy(split_observations(self.space, raw, self.args.gym_id, float)["vector"])
        if keep:
            self.states = states
        else:
            self.last_states = states
        return super().__call__(raw, starts, keep)


def show_true_states(envs: Any) -> None:
    """Give `envs` a StateObserver. Its statistics change only between rounds, when `gather` updates them."""
    envs.observer = StateObserver(envs.args, envs.vector)
    envs.normalisers["obs"] = envs.observer.stats
    envs.shows_true_ends = envs.observer.frozen = True


def deviations_of(stats: RunningStats) -> np.ndarray:
    """What `stats.scale` divides by. It is infinite for an entry that has never varied, which so shows as 0."""
    return np.where((stats.var != 0) & (stats.count > 0), np.sqrt(abs(stats.var)), np.inf)


def precision_for(inputs: Tensor, envs: Any) -> torch.dtype:
    """float32, unless its rounding would blur some column of these float64 rows, such as 1e5 ± 1e-5."""
    blurred = ((inputs - inputs.float()).abs().amax(0) > 1e-3 * inputs.std(0)) & (inputs != inputs[0]).any(0)
    if not blurred.any():
        return torch.float32
    require(envs.device.type != "mps", f"--gym-id {envs.args.gym_id} needs float64, which MPS lacks: give --device cpu")
    return torch.float64


if __name__ == "__main__":
    main()
