"""Conservative Q-learning (CQL), which learns continuous actions from a fixed dataset.

    python scripts/collect.py --gym-id Hopper-v5 --dataset-id mine/hopper/random-v0
    python cql.py --dataset-id mine/hopper/random-v0

Without new play, nothing corrects a critic that overrates an action the data never took, and the
actor of sac.py seeks out just those actions. CQL(H) adds a penalty that pushes down the highest
values and pushes up those of the data:

    gap = log ∫ exp Q(s, a) da - Q(s, a_data)
    critics   ½ (Q(s, a_data) - y)²  +  cql_weight × gap

The integral is estimated from uniform actions and the policy's own, each weighted by 1 / its
density. With --lagrange-threshold, cql_weight is learned too: it rises while the gap is above the
threshold, and otherwise falls.

For its first --bc-iters updates the actor clones the data's behaviour instead, by the loss
-log π(a_data | s). If those are all its updates, this is plain behaviour cloning. In this script a
step is one update, and the task is played only to score the agent.

`Args` is `Settings` plus the flags of every script, such as --seed. It and the other names that
the lesson does not define (`Envs`, `Run`, ...) are in the plumbing, below the lesson.

Paper: arXiv 2006.04779, equation 4 and appendix F.
Shapes: B environments or transitions, O entries of an observation, A of an action, N drawn actions.
"""

from __future__ import annotations

import copy
import math
import os
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # idle threads soon sleep; torch reads this as it loads

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

Tensors = dict[str, Tensor]  # an observation's parts, or a core's state, with environments first

# ------------------------------------------- Arguments --------------------------------------------


@dataclass
class SACSettings:
    """The settings that sac.py and cql.py have in common."""

    learning_rate: float = 3e-4  # Adam's rate for the critics (also --q-lr)
    policy_lr: float | None = None  # its rate for the actor and α; by default --learning-rate
    gamma: Fraction = 0.99  # the discount γ
    tau: Fraction = 0.005  # how far the target critics move towards the critics in each update
    batch_size: Count = 256  # transitions in an update
    alpha: float = 1.0  # the temperature α at the start
    autotune: bool = True  # learn α
    target_entropy: Signed | None = None  # the entropy that α steers towards; by default -A
    hidden_dim: Count = 256  # the width of the actor and the critics
    num_layers: Count = 2  # their hidden layers
    rescale_rewards: bool = True  # learn from rewards in units of their usual size; not for a fixed α
    norm_reward: bool = False  # divide rewards by the running deviation of the discounted return
    log_interval: Count = 1000  # steps between rows of metrics
    save_interval: Count = 25_000  # updates between checkpoints; also one every five minutes


@dataclass
class Settings(SACSettings):
    """Train CQL, or clone behaviour. The task is the dataset's, unless --gym-id is given."""

    dataset_id: str = ""  # a Minari dataset on this machine, such as D4RL/pen/expert-v2
    total_timesteps: Count = 1_000_000  # updates
    bc_iters: int = 20_000  # the first updates, in which the actor clones the data's behaviour
    cql_weight: float = 5.0  # the weight of the gap
    lagrange_threshold: Signed | None = None  # learn that weight, to keep the gap at most this
    num_actions: Count = 10  # N: estimate the gap from N uniform actions and N of the policy's
    backup_entropy: bool = False  # count the entropy in the critics' target, as SAC does
    policy_lr: float | None = 1e-4  # Adam's rate for the actor and α
    eval_interval: Count | None = 5000  # updates between scorings; there is also one at the end
    num_envs: Count = 10  # the episodes of a scoring
    norm_obs: bool = True  # standardise the observation vector by the dataset's statistics

    def defaults(self: Any, suite: str) -> Args:
        """The settings that this command line starts from."""
        settings = task_settings(self) if self.dataset_id else {}
        return Args(**settings, rescale_rewards=self.autotune)


ALIASES = {"env-id": "gym-id", "obs-stack": "frame-stack", "q-lr": "learning-rate"}

# --------------------------------------------- Agent ----------------------------------------------


class Actor(nn.Module):
    """A Gaussian whose samples are squashed by tanh."""

    def __init__(self, inputs: int, actions: int, args: Args) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for size in [inputs] + [args.hidden_dim] * (args.num_layers - 1):
            self.layers.extend([nn.Linear(size, args.hidden_dim), nn.ReLU(True)])
        self.layers.append(nn.Linear(args.hidden_dim, 2 * actions))

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """[B, O] → μ and log σ, each [B, A]"""
        mean, log_std = self.layers(obs).chunk(2, -1)
        return mean, log_std.clamp(-20, 2)


def squash(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(u) for u = μ + σ ε, and its log-density: that of u, less log(1 - tanh² u)."""
    u = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # stays finite where tanh rounds to ±1
    logprobs = -(noise.square() / 2 + log_std + log_slope + math.log(2 * math.pi) / 2)  # [..., A]
    return u.tanh(), logprobs.sum(-1)


def sample(mean: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
    return squash(mean, log_std, torch.randn_like(mean))


class Critics(nn.Module):
    """Two independent Q-networks, computed as one batch."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        sizes = [inputs] + [args.hidden_dim] * args.num_layers + [1]
        for before, after in pairwise(sizes):
            bound = 1 / math.sqrt(before)  # as nn.Linear starts
            self.weights.append(torch.empty(2, before, after).uniform_(-bound, bound))
            self.biases.append(torch.empty(2, 1, after).uniform_(-bound, bound))

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        """[B, O] and [B, A] → [2, B]"""
        x = torch.cat([obs, actions], 1).expand(2, -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases)):
            if layer > 0:
                x = x.relu_()
            x = torch.baddbmm(bias, x, weight)  # bias + x @ weight, for both critics
        return x[..., 0]


class Agent(nn.Module):
    """The actor, the critics and the temperature."""

    low: Tensor
    high: Tensor

    def __init__(self, args: Args, envs: Envs) -> None:
        super().__init__()
        space = envs.action_space
        problem = f"--gym-id {args.gym_id} acts in {space}, not in a Box"
        require(isinstance(space, spaces.Box), f"{problem}: use ppo.py")
        is_vector = list(envs.shapes) == ["vector"]
        require(is_vector, f"--gym-id {args.gym_id} shows images, not a vector: use ppo.py")
        inputs = envs.shapes["vector"][0]
        actions = space.low.size
        self.actor = Actor(inputs, actions, args)
        self.critics = Critics(inputs + actions, args)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.target_entropy = -actions if args.target_entropy is None else args.target_entropy
        for name, bound in zip(("low", "high"), bounds_for_step(envs)):
            flat = torch.tensor(bound.ravel().tolist(), dtype=torch.float32)
            self.register_buffer(name, flat, persistent=False)

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        """Both critics' values, [2, B]."""
        return self.critics(obs, actions)

    def stretch(self, actions: Tensor) -> Tensor:
        """From [-1, 1] to what `Envs.step` takes. Unless --no-rescale-actions, that is the same."""
        return torch.lerp(self.low, self.high, (actions + 1) / 2)

    def act(self, obs: Tensors, greedy: bool = False) -> Tensor:
        """Actions, for playing a trained agent."""
        mean, log_std = self.actor(obs["vector"])
        if greedy:
            return self.stretch(mean.tanh())
        actions, _ = sample(mean, log_std)
        return self.stretch(actions)


# -------------------------------------------- Learning --------------------------------------------


class Batch(NamedTuple):
    """Transitions, for which the target is rewards + discounts × the value of next_obs."""

    obs: Tensor
    actions: Tensor
    rewards: Tensor
    discounts: Tensor  # γ, or 0 if the episode terminated; a time limit is no termination
    next_obs: Tensor


def draw(data: Batch, count: int) -> Batch:
    rows = torch.randint(len(data.obs), (count,), device=data.obs.device)
    return Batch(*(take(x, rows) for x in data))


@torch.no_grad()
def soft_targets(agent: Agent, target: Critics, batch: Batch, alpha: Tensor | float) -> Tensor:
    """The critics' target y, [B]."""
    actions, logprobs = sample(*agent.actor(batch.next_obs))
    next_q = target(batch.next_obs, actions).amin(0)
    return batch.rewards + batch.discounts * (next_q - alpha * logprobs)


def critic_loss(q: Tensor, targets: Tensor) -> tuple[Tensor, Tensors]:
    """The sum of the two critics' losses, for their values [2, B]."""
    loss = (q - targets).square().mean(1).sum() / 2
    return loss, {"losses/qf_loss": loss.detach(), "losses/q_values": q.detach().mean()}


def actor_loss(agent: Agent, obs: Tensor, autotune: bool) -> tuple[Tensor, Tensors]:
    """The sum of the actor's loss and α's, which have no weights in common."""
    alpha = agent.log_alpha.detach().exp()
    actions, logprobs = sample(*agent.actor(obs))
    values = agent(obs, actions).amin(0)
    loss = (alpha * logprobs - values).mean()
    entropy = -logprobs.detach().mean()
    alpha_loss = autotune * agent.log_alpha * (entropy - agent.target_entropy)  # 0 without autotune
    return loss + alpha_loss, {
        "losses/actor_loss": loss.detach(),
        "losses/entropy": entropy,
        "losses/alpha": alpha,
        "charts/mean_value": values.detach().mean(),
    }


def make_optimizers(agent: Agent, args: Args) -> dict[str, torch.optim.Optimizer]:
    policy_lr = args.learning_rate if args.policy_lr is None else args.policy_lr
    actor_weights = [*agent.actor.parameters(), agent.log_alpha]
    critic_weights = agent.critics.parameters()
    return {
        "critic_optimizer": torch.optim.Adam(critic_weights, args.learning_rate, fused=True),
        "actor_optimizer": torch.optim.Adam(actor_weights, policy_lr, fused=True),
    }


def improve(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Take one gradient step. Only the gradients of this optimizer's weights are computed."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


@torch.no_grad()
def follow(target: Critics, critics: Critics, tau: float) -> None:
    """Move the target critics a share τ of the way to the critics."""
    for slow, fast in zip(target.parameters(), critics.parameters()):
        slow.lerp_(fast, tau)


def cloning_loss(agent: Agent, batch: Batch) -> tuple[Tensor, Tensors]:
    """Behaviour cloning: -log π(a_data | s)."""
    mean, log_std = agent.actor(batch.obs)
    actions = batch.actions.clamp(-0.999, 0.999)  # the squashed policy never reaches a bound
    noise = (actions.atanh() - mean) / log_std.exp()  # the ε that would have given these actions
    _, logprobs = squash(mean, log_std, noise)
    loss = -logprobs.mean()
    return loss, {"losses/bc_loss": loss.detach()}


@torch.no_grad()
def propose_actions(agent: Agent, obs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """N actions from the policy and N uniform ones, [2 N, B, A], and the log-density of each."""
    mean, log_std = agent.actor(obs)
    own, logprobs = sample(mean.expand(count, -1, -1), log_std)
    uniform = torch.empty_like(own).uniform_(-1, 1)
    uniform_logprobs = torch.full_like(logprobs, -own.shape[-1] * math.log(2))
    return torch.cat([own, uniform]), torch.cat([logprobs, uniform_logprobs])


def values_and_gaps(agent: Agent, batch: Batch, count: int) -> tuple[Tensor, Tensor]:
    """Both critics' values of the data's actions [2, B], and their mean gaps [2]."""
    proposed, log_densities = propose_actions(agent, batch.obs, count)
    actions = torch.cat([batch.actions[None], proposed])  # [1 + 2 N, B, A]
    obs = batch.obs.repeat(len(actions), 1)
    q = agent(obs, actions.flatten(0, 1)).unflatten(1, actions.shape[:2])  # [2, 1 + 2 N, B]
    data_q, proposed_q = q[:, 0], q[:, 1:]
    log_integral = (proposed_q - log_densities).logsumexp(1) - math.log(len(proposed))  # [2, B]
    return data_q, (log_integral - data_q).mean(1)


class GapWeight(nn.Module):
    """The gap's weight. It starts at --cql-weight, and is learned with --lagrange-threshold."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.start = args.cql_weight
        self.threshold = args.lagrange_threshold
        self.log_factor = nn.Parameter(torch.zeros(()))

    def forward(self, gaps: Tensor) -> tuple[Tensor, Tensors]:
        """The critics' penalty, plus the multiplier's own loss."""
        self.log_factor.data.clamp_(-14, 14)  # a million either way, from where it can come back
        weight = self.start * self.log_factor.exp()
        loss = weight.detach() * gaps.sum()
        if self.threshold is not None:
            loss = loss - weight * (gaps.detach().mean() - self.threshold)
        return loss, {"losses/cql_gap": gaps.detach().mean(), "losses/cql_weight": weight.detach()}


def learn(
    agent: Agent,
    target: Critics,
    weight: GapWeight,
    optimizers: dict[str, Any],
    batch: Batch,
    clones: bool,
    args: Args,
) -> Tensors:
    """One update. Returns its diagnostics."""
    stats: Tensors = {}
    if args.bc_iters < args.total_timesteps:  # plain cloning has no use for the critics
        alpha = agent.log_alpha.detach().exp() if args.backup_entropy else 0.0
        targets = soft_targets(agent, target, batch, alpha)
        q, gaps = values_and_gaps(agent, batch, args.num_actions)
        loss, stats = critic_loss(q, targets)
        penalty, gap_stats = weight(gaps)
        improve(optimizers["critic_optimizer"], loss + penalty)
        follow(target, agent.critics, args.tau)
        stats |= gap_stats
    if clones:
        loss, actor_stats = cloning_loss(agent, batch)
    else:
        loss, actor_stats = actor_loss(agent, batch.obs, args.autotune)
    improve(optimizers["actor_optimizer"], loss)
    return stats | actor_stats


@torch.no_grad()
def score(agent: Agent, envs: Envs, step: int, run: Run) -> None:
    """Play one greedy episode in each environment. Only these count as the run's recent returns."""
    envs.reset(step)
    scores = envs.state_dict()
    count = envs.args.num_envs
    enders: list[int] = []  # the environment of each episode that has ended, in order
    for _ in steps_of_a_score(envs.args):
        if run.stop_signal:
            break
        with run.meters.acting:
            actions = agent.act(envs.obs, greedy=True)
        _, done, _, _ = envs.step(actions)
        enders += done.nonzero()[:, 0].tolist()
        if len(set(enders)) == count:
            break
    ended = envs.ended
    envs.ended = {}
    if len(set(enders)) == count:
        envs.ended = first_episodes(ended, enders)
        scores["episodes"] += count
        scores["recent_returns"] = envs.ended["charts/episodic_return"]
    envs.load_state_dict(scores)


def train(args: Args) -> dict[str, Any]:
    """Run CQL, and return the run's summary."""
    check_args(args)
    check_episodes_end(args)
    envs = set_up(args)
    agent = Agent(args, envs).to(envs.device)
    weight = GapWeight(args).to(envs.device)
    target = copy.deepcopy(agent.critics).requires_grad_(False)
    optimizers = make_optimizers(agent, args)
    optimizers["critic_optimizer"].param_groups[0]["params"].append(weight.log_factor)
    data, data_return = read_transitions(args, envs)
    speed_up(agent, args)
    update = faster(learn, args, agent)  # the function above, or an equal of it
    with Run(args, envs, agent, target=target, weight=weight, **optimizers) as run:
        progress = Progress(run, 1)
        for step in progress:
            with run.meters.updating:
                batch = draw(data, args.batch_size)
                progress.record(update(agent, target, weight, optimizers, batch, step < args.bc_iters, args))
            tags = {
                "charts/learning_rate": args.learning_rate,
                "charts/dataset_return": data_return,
            }
            progress.record(tags)
            if (step + 1) % (args.eval_interval or math.inf) == 0 or step + 1 == args.total_timesteps:
                score(agent, envs, step + 1, run)
                progress.log_now = True
    return run.summary


# The algorithm ends here. The rest is plumbing, which rightnet's scripts/sync.py copies from plumbing/.

import difflib
import errno
import hashlib
import importlib
import io
import itertools
import json
import platform
import random
import re
import shlex
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import asdict, fields, replace
from datetime import datetime
from functools import cache, partial
from itertools import chain
from pathlib import Path
from shutil import copytree, ignore_patterns
from types import ModuleType
from typing import ClassVar, Literal
from unittest.mock import patch

import filelock
import gymnasium as gym
import numpy as np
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
STOCK_DIGEST = "f757cd29a0e9690a"  # this script's digest as scripts/sync.py left it
FORMAT_VERSION = 2  # of the run folder
Count = int  # a setting that must be at least 1; no other may be negative
Fraction = float  # a setting that must be at most 1
Signed = float  # a setting that may be negative
# Where and by which code a run computes, with values that work on any machine.
PORTABLE = {"device": "cpu", "cuda": True, "threads": None, "compile": False, "scan": "torch", "env_backend": "python"}
PORTABLE |= {"env_workers": 0, "cuda_graphs": False, "bfloat16": False}
# The settings that may change on a resume.
MOVABLE = {*PORTABLE, "ray_address", "save_interval", "save_replay", "capture_video", "track", "eval_interval"}


@dataclass
class CommonArgs:
    """The settings of every rightnet script."""

    gym_id: str = "CartPole-v1"  # the task (also --env-id); your own is my_module:MyEnv-v0
    seed: int = 1  # fixes the whole run, unless it has actors on Ray
    task_seed: int | None = None  # fixes what the task's constructor draws, such as a map; by default --seed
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
    hide_privileged: bool = True  # keep the observation's keys `critic` and `privileged_state` from the actor
    action_mask: bool = True  # take only the actions that the task's mask allows, if it has one
    rescale_actions: bool = True  # stretch the agent's [-1, 1] to the bounds of each entry of a Box action
    rescale_obs: bool = True  # let --norm-obs standardise images that are no pictures, such as boards
    join_frames: bool = True  # join the images that a task stacks on their channels, and not on their last axis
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
    ranges = {
        "Count": (1, 2**63, "finite and at least 1"),
        "Fraction": (0, 1, "from 0 to 1"),
        "Signed": (-(2**63), 2**63, "finite"),
    }
    for field in fields(args):
        value = getattr(args, field.name)
        kind = str(field.type).removesuffix(" | None")
        low, high, wanted = ranges.get(kind, (0, 2**63, "finite and at least 0"))
        if isinstance(value, (int, float)) and not low <= value <= high:
            raise UsageError(f"--{field.name.replace('_', '-')} {value} is out of range: it must be {wanted}")


@dataclass
class SACArgs(SACSettings, CommonArgs):
    __doc__ = SACSettings.__doc__


@dataclass
class Args(Settings, SACArgs):
    __doc__ = Settings.__doc__


# ------------------------------------------ Environments ------------------------------------------
NO_BOUND = 1e30  # many tasks write the largest float where they mean none
WIDE = 50  # bounds further apart than twice this may only stand in for "none"


class Ranges:
    """The bounds of the entries of some Boxes, as flat arrays."""

    def __init__(self, boxes: list[spaces.Box]) -> None:
        low = np.concatenate([[], *(box.low.ravel() for box in boxes)])
        high = np.concatenate([[], *(box.high.ravel() for box in boxes)])
        self.low = low.clip(-NO_BOUND, NO_BOUND)
        self.high = high.clip(-NO_BOUND, NO_BOUND)
        self.radius = (self.high - self.low) / 2
        self.is_open = np.concatenate([np.zeros(0, bool), *(lacks_a_bound(box).ravel() for box in boxes)])
        self.least = np.clip(0, self.low, self.high)  # the value that is nearest to zero
        self.is_wide = (self.radius > WIDE) & (abs(self.least) <= 1) & ~self.is_open


def lacks_a_bound(box: spaces.Box) -> np.ndarray:
    """For each entry. A Box of integers holds inf as its type's largest number, which some tasks write themselves."""
    is_open = ~(box.bounded_below & box.bounded_above)
    extent = np.maximum(-box.low.astype(float), box.high.astype(float))
    if box.dtype.kind == "f":
        return is_open | (extent >= NO_BOUND)
    return is_open | np.isin(extent, (2**31 - 1, 2**31, 2**32 - 1)) | (extent >= 2.0**63)


def action_units(ranges: Ranges, reach: Any = None, is_squashed: bool = False) -> tuple[Any, Any, Any]:
    """For each entry, the middle and half the width of what [-1, 1] stands for, and then any bends in the map to that.

    `reach` limits the half widths, and by default only the open entries', to 1. A part of a range lies as near to zero
    as it can. A squashed policy could never leave that part, so its map is a sinh that goes ten times as far.
    """
    if reach is None:
        reach = np.where(ranges.is_open, 1, np.inf)
    is_endless = np.maximum(-ranges.low, ranges.high) == NO_BOUND
    radius = np.minimum(ranges.radius, np.where(is_endless & np.isinf(reach), 1, reach))
    is_part = radius < ranges.radius
    middle = (ranges.high + ranges.low) / 2
    if not (is_squashed and is_part.any()):
        return np.where(is_part, np.clip(0, ranges.low + radius, ranges.high - radius), middle), radius, None
    ends = (np.array([ranges.low, ranges.high]) - ranges.least) / np.where(is_part, radius, np.inf)
    first, last = np.arcsinh(ends.clip(-10, 10))
    return np.where(is_part, ranges.least, middle), radius, ((last + first) / 2, (last - first) / 2)


def in_task_units(numbers: np.ndarray, units: tuple[Any, ...]) -> np.ndarray:
    middle, radius, bends = units
    if bends:
        shift, slope = bends  # 0 for an entry that is straight
        numbers = np.where(slope, np.sinh(shift + slope * numbers), numbers)
    return middle + radius * numbers


def action_parts(space: Any) -> list[Any]:
    """The innermost spaces of a Tuple or a Dict, or else the space itself."""
    if not isinstance(space, (spaces.Tuple, spaces.Dict)):
        return [space]
    parts = space.values() if isinstance(space, spaces.Dict) else space
    return [inner for part in parts for inner in action_parts(part)]


def boxes_of(space: Any) -> list[spaces.Box]:
    return [part for part in action_parts(space) if isinstance(part, spaces.Box)]


def count_numbers(space: Any) -> int:
    return sum(box.low.size for box in boxes_of(space))


def count_options(space: Any) -> list[int]:
    """For each choice in the space's discrete parts."""
    discrete = [part for part in action_parts(space) if not isinstance(part, spaces.Box)]
    return [count for part in discrete for count in discrete_range(part)[1].tolist()]


def discrete_range(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first value and the number of values of each choice in a Discrete, MultiDiscrete or MultiBinary space."""
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(math.prod(space.shape), int), np.full(math.prod(space.shape), 2)
    options = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(space.start).astype(int), np.ravel(options).astype(int)


def to_env_actions(space: Any, actions: Tensor, units: tuple[Any, ...] = (0, 1, None)) -> Any:
    """The policy's actions as a batch of tasks takes them. `units` are those of `action_units`."""
    batch = actions.cpu().numpy().reshape(actions.shape[0], -1)
    if isinstance(space, spaces.Box):
        return as_part(space, in_task_units(batch, units))
    if space.shape is not None:  # only a Tuple or a Dict has none
        return as_part(space, batch)
    numbers, choices = np.split(batch, [count_numbers(space)], axis=1)
    return assemble(space, iter(in_task_units(numbers, units).T), iter(choices.astype(int).T))


def assemble(space: Any, numbers: Iterator[np.ndarray], choices: Iterator[np.ndarray]) -> Any:
    """Deal the columns of a batch out to the parts of a space."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(part, numbers, choices) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(part, numbers, choices) for part in space)
    columns = numbers if isinstance(space, spaces.Box) else choices
    return as_part(space, np.column_stack([next(columns) for _ in range(math.prod(space.shape))]))


def as_part(space: Any, batch: np.ndarray) -> np.ndarray:
    """[B, entries] → values of a space that has no parts."""
    batch = batch.reshape(len(batch), *space.shape)
    if not isinstance(space, spaces.Box):
        return (batch + getattr(space, "start", 0)).astype(space.dtype)
    is_finite = np.count_nonzero(np.isfinite(batch)) == batch.size
    require(is_finite, "the policy gave a non-finite action: lower --learning-rate")
    if space.dtype.kind == "f":
        return np.minimum(np.maximum(batch, space.low), space.high).astype(space.dtype)
    highest = np.minimum(space.high, np.nextafter(2.0**63, 0))  # as a float, the largest int64 rounds up and overflows
    return batch.round().clip(space.low, highest).astype(space.dtype)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min([cores, *cpu_quotas()]))


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """In cores, those of the process's control group, such as a container, and of the groups above it."""
    groups = [Path()]
    with suppress(OSError):
        for name in re.findall(r"^\d+:(?:|.*\bcpu\b.*?):/(.*)", (root / "proc/self/cgroup").read_text(), re.MULTILINE):
            groups += [Path(name), *Path(name).parents]
    for group in groups:
        version_2 = [group / "cpu.max"]
        version_1 = ["cpu" / group / "cpu.cfs_quota_us", "cpu" / group / "cpu.cfs_period_us"]
        for files in (version_2, version_1):
            with suppress(OSError, ValueError):  # without a quota, it reads "max" or -1
                quota, period = " ".join((root / "sys/fs/cgroup" / file).read_text() for file in files).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)


def pick_device(args: Any) -> torch.device:
    present = []
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{n}" for n in range(torch.cuda.device_count()))]
    present.append("cpu")
    if torch.backends.mps.is_available():
        present.append("mps")
    chosen = args.device
    if not args.cuda or chosen == "auto:cpu":
        chosen = "cpu"
    elif chosen == "auto":
        chosen = present[0]
    require(chosen in present, f"--device {args.device} is not available here: use {' or '.join(present)}")
    return torch.device(chosen)


def legal_actions(space: gym.Space, masks: list[Any]) -> np.ndarray:
    """Each environment's mask, laid out as the policy's outputs are: [B, numbers + choices × most options].

    None allows all. So does a choice with nothing legal, which some tasks have where any action ends the episode.
    """
    flat = np.array([flat_mask(space, mask) for mask in masks], bool)
    if isinstance(space, spaces.Discrete):
        return flat | ~flat.any(1, keepdims=True)
    options = np.array(count_options(space))
    exists = np.arange(options.max()) < options[:, None]
    legal = np.zeros((len(masks), *exists.shape), bool)
    legal[:, exists] = flat
    legal |= exists & ~legal.any(-1, keepdims=True)
    numbers = np.ones((len(masks), count_numbers(space)), bool)
    return np.hstack([numbers, legal.reshape(len(masks), -1)])


def flat_mask(space: gym.Space, mask: Any) -> np.ndarray:
    """An entry for each option of each choice. A Tuple's or a Dict's mask may have its parts, with None for a Box."""
    if mask is None or isinstance(space, spaces.Box):
        return np.ones(sum(count_options(space)), bool)
    if type(mask) is np.ndarray:
        return mask.ravel()
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        return np.hstack([flat_mask(part, mask.get(key)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple) and has_parts_of(space, mask):
        return np.hstack([flat_mask(part, own) for part, own in zip(space, mask)])
    return np.hstack(mask) if isinstance(mask, (tuple, list)) else np.ravel(mask)


def has_parts_of(space: spaces.Tuple, mask: Any) -> bool:
    return isinstance(mask, (tuple, list)) and len(mask) == len(space) and not np.isscalar(mask[0])


PRIVILEGED_KEYS = ("critic", "privileged_state")  # Isaac Lab's and MuJoCo Playground's names


def private_keys(args: Args) -> set[str]:
    usual = PRIVILEGED_KEYS if args.hide_privileged else ()
    return {*usual, *getattr(args, "critic_keys", ())}


def keys_in(space: Any) -> list[str]:
    """Those of a Dict, and of the Dicts in it."""
    if not isinstance(space, spaces.Dict):
        return []
    return [name for key, part in space.items() for name in (key, *keys_in(part))]


def without_keys(space: Any, hidden: set[str]) -> Any:
    if hidden.isdisjoint(keys_in(space)):
        return space
    return spaces.Dict([(key, without_keys(part, hidden)) for key, part in space.items() if key not in hidden])


def actors_space(space: Any, args: Args) -> Any:
    shown = without_keys(space, private_keys(args))
    problem = f"all that {args.gym_id} shows is for the critic alone"
    require(shown is space or len(shown) > 0, f"{problem}: shorten --critic-keys, or give --no-hide-privileged")
    return shown


def find_privileged(observer: Any, vector: Any, first: Any) -> Any:
    """This script's critic sees what its actor does."""
    return None


NEEDS_RIGHTNET = "needs rightnet, which a lone copy of a script lacks: install it, or run from a checkout"


class Alone:
    """All that a script asks of rightnet, and what a lone copy does instead. assistant/seam.py has the other side."""

    # What each task has changed in this process. Its module is imported only once, so all scripts must know.
    choices_of_tasks: ClassVar[dict[str, dict[str, Any]]] = {}

    def faster(self, function: Any, args: Any = None, agent: Any = None) -> Any:
        return function

    def speed_up(self, network: Any, args: Any) -> None:
        """Give torch's own layers faster kernels, or apply --compile."""

    def check_settings(self, args: Any) -> None:
        """Refuse what this machine cannot do."""
        wanted = {
            "--compile": args.compile,
            "--track": args.track,
            "--capture-video": args.capture_video,
            "--env-workers": args.env_workers,
            "--init-from": args.init_from and not args.resume,
            "--eval-interval": args.eval_interval and not hasattr(args, "dataset_id"),  # CQL does its own scoring
            "--scan": getattr(args, "scan", "auto") not in ("auto", "torch"),
        }
        for flag, is_given in wanted.items():
            require(not is_given, f"{flag} {NEEDS_RIGHTNET}")

    def check_replay(self, args: Any, frame_bytes: int) -> None:
        """Refuse a replay that would not fit in memory."""

    def checking_core(self, core: Any, width: int, rebuild: Any) -> AbstractContextManager[None]:
        """Look for the rarer faults in a core, round the script's own check."""
        return nullcontext()

    def script_core(self, args: Any) -> Any:
        """The class of the core that --core names, from another script."""
        raise UsageError(f"--core {args.core} {NEEDS_RIGHTNET}")

    def finding(self, gym_id: str) -> AbstractContextManager[None]:
        """Register rightnet's own tasks, and explain why this block finds no task."""
        return nullcontext()

    def building(self, args: Any) -> AbstractContextManager[None]:
        """Explain why this block cannot build the task."""
        return nullcontext()

    def find_batched(self, name: str) -> Any:
        """If the id names a task that is a whole batch already, a registration with only a vector entry point."""

    def make_batched(self, args: Any, spec: Any, render_mode: str | None) -> Any:
        """The raw environments of such a task."""
        raise UsageError(f"--gym-id {args.gym_id} is a batched task, and that {NEEDS_RIGHTNET}")

    def for_batches(self, kind: Any) -> Any:
        """A subclass of this `Envs` that knows of such a task's idle steps, and of its device."""
        return kind

    def guard(self, envs: Any) -> None:
        """Check what the task returns, and collect the measures in its infos."""

    def lending(self, envs: Any) -> AbstractContextManager[None]:
        """If the task allows only one open instance, let this block borrow that of `envs`."""
        return nullcontext()

    def keeping_counters(self, args: Any) -> AbstractContextManager[Any]:
        """Undo what this block's play adds to the counters in the task's module, such as a curriculum's."""
        return nullcontext()

    def settle_device(self, envs: Any) -> None:
        """Keep a small network off the GPU."""

    def take_normalisers(self, envs: Any) -> None:
        """Load those of the run that --init-from names, before there is a Run."""
        raise UsageError(f"--init-from {NEEDS_RIGHTNET}")

    def migrate(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        raise UsageError(f"reading a checkpoint of format {checkpoint['format_version']} {NEEDS_RIGHTNET}")

    def replace_file(self, new: Path, path: Path) -> None:
        new.replace(path)

    def step_to_return_to(self, args: Any) -> int | None:
        """If these settings undo an extension of the run, the step that it goes back to."""
        return None

    def return_to_finished(self, args: Any) -> bool:
        """Undo an extension of a finished run, if these settings ask for that."""
        return False

    def prepare(self, run: Any) -> None:
        """Complete the run's config and apply --init-from, before it has a folder."""

    def checkpoint_to_resume(self, run: Any) -> dict[str, Any] | None:
        """None leaves it to the run."""
        return None

    def accompany(self, run: Any, closing: ExitStack) -> None:
        """Add notices, scores, films and W&B to the run, as its `annotators` and `listeners`."""


@cache
def assistant() -> Alone:
    """rightnet, if this script lies in a checkout of it or it is installed. Only its absence is silent."""
    here = SCRIPT.resolve().parent
    if "rightnet" not in sys.modules and (here / "assistant" / "seam.py").exists():
        sys.modules["rightnet"] = ModuleType("rightnet")  # under this name, no package of the user's can collide
        sys.modules["rightnet"].__path__ = [str(here)]
    try:
        importlib.import_module("rightnet")
    except ModuleNotFoundError:
        return Alone()
    try:
        seam = importlib.import_module("rightnet.assistant.seam")
    except ImportError as error:
        raise UsageError(f"rightnet is installed, but broken or too old ({error}): install it again") from error
    return seam.Installed(globals())


def faster(function: Callable[..., Any], args: Any = None, agent: Any = None) -> Callable[..., Any]:
    """The function itself, or an equal of it from rightnet's fast/ folder.

    An equal steps aside, and says so, once it would bypass an edit or a hook. So whatever you write here is what runs.
    """
    return assistant().faster(function, args, agent)


def speed_up(network: Any, args: Any) -> None:
    assistant().speed_up(network, args)


FAR = 20  # how many times the usual distance from the middle makes an outlier


class RunningStats:
    """The mean and deviation of each feature, over all batches so far (Chan et al.'s parallel update)."""

    def __init__(self, shape: tuple[int, ...], pooled: tuple[int, ...] = ()) -> None:
        self.pooled = pooled  # the axes that share a deviation
        self.mean = np.zeros(shape)
        self.var = np.ones(shape)
        self.count: Any = 0
        self.limits = np.array([-10.0, 10.0])

    def scale(self, x: np.ndarray, least: Any = 0) -> np.ndarray:
        """Divide by the deviation, or by `least`, and clip. A feature that has never varied gives 0, but for inf."""
        var = self.var.mean(self.pooled) if self.pooled else self.var
        deviation = np.maximum(np.sqrt(abs(var)), least)
        scaled = x / np.where(deviation, deviation, 1e100)
        return np.minimum(np.maximum(scaled, self.limits[0]), self.limits[1])

    def update(self, batch: np.ndarray) -> None:
        if not self.count:  # far from the data, rounding would swamp the mean
            self.mean = batch[0].astype(float)
        self.add(batch - self.mean, len(batch))

    def add(self, deviations: np.ndarray, count: Any) -> None:
        """Take in `count` values, given by their deviations from the present mean."""
        total = np.maximum(self.count + count, 1)
        shift = deviations.sum(0) / total
        self.var = (self.count * self.var + np.square(deviations).sum(0)) / total - np.square(shift)
        self.mean = self.mean + shift
        self.count = self.count + count

    def state_dict(self) -> dict[str, Any]:
        return {name: np.asarray(getattr(self, name)).tolist() for name in ("mean", "var", "count", "limits")}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, x in saved.items():
            setattr(self, name, np.array(x))


class RobustStats(RunningStats):
    """Leaves outliers out, such as an inf, or the -99999 of a failed sensor. They are then shown at the limits.

    It takes many values to tell an outlier, so rows are held back and counted a block at a time. Until the first block
    is full, the statistics are made afresh from it each time that it has doubled.
    """

    def __init__(self, shape: tuple[int, ...], pooled: tuple[int, ...] = ()) -> None:
        super().__init__(shape, pooled)
        self.block: float = np.clip(2**22 // max(1, math.prod(shape)), 64, 1024)  # in rows
        self.held: list[np.ndarray] = []
        self.rows = 0  # that are held
        self.early = 0  # how many of them have been counted for the time being

    def update(self, batch: np.ndarray) -> None:
        is_early = self.early or (not self.rows and not np.count_nonzero(self.count))
        self.held.append(batch)
        self.rows += len(batch)
        if is_early and self.rows >= min(2 * self.early, self.block):
            self.count = 0
            self.early = self.rows
            self.add_usual(np.concatenate(self.held, dtype=float))
        elif self.rows >= self.block:
            self.add_usual(np.concatenate(self.held, dtype=float))
        if self.rows >= self.block:
            self.release()

    def release(self) -> list[np.ndarray]:
        held = self.held
        self.held = []
        self.rows = self.early = 0
        return held

    def add_usual(self, rows: np.ndarray) -> None:
        """A value counts if it is near the mean so far, or near the others of its block."""
        counts = (abs(rows - self.mean) <= FAR * np.sqrt(abs(self.var))) & (self.count > 0)
        doubtful = ~counts.all(0)
        if doubtful.any():
            counts[:, doubtful] |= is_usual(rows[:, doubtful])
            self.mean = np.where(self.count, self.mean, rows.max(0, where=counts, initial=-1e99))
        self.add(np.where(counts, rows - self.mean, 0), counts.sum(0))


def is_usual(rows: np.ndarray) -> np.ndarray:
    """Which values lie near the middle of their column, as measured by all but its farthest tenth and two more.

    Equal values count once. So a flag that is seldom raised is usual, and a sentinel is not, however often it comes.
    """
    values = np.sort(np.where(abs(rows) < 1e99, rows, np.nan), 0)
    values[1:][values[1:] == values[:-1]] = np.nan
    count = np.count_nonzero(~np.isnan(values), 0, keepdims=True)
    middle = np.take_along_axis(np.sort(values, 0), (count - 1) // 2, 0)  # sorting puts NaN last
    farthest = count // 10 + np.minimum(count // 3, 2)
    reach = np.take_along_axis(np.sort(abs(values - middle), 0), count - farthest - 1, 0)
    return abs(rows - middle) <= FAR * reach


def standardise(stats: RunningStats, x: np.ndarray, wanted: bool) -> np.ndarray:
    return stats.scale(x - stats.mean) if wanted else x


class Observer:
    """Turns raw observations into the agent's: split into parts, masked, normalised, and stacked on the last axis.

    The parts are "vector", "image0", "image1" and so on, the action "mask", and what is "privileged" for a critic, as
    far as the task has them.
    """

    blank: float = 0  # what is shown of the time before an episode

    def __init__(self, args: Args, vector: Any) -> None:
        self.args = args
        self.space = actors_space(vector.single_observation_space, args)
        self.actions = vector.single_action_space
        self.frozen = False  # whether the statistics stay as they are, as for a trained agent
        self.normalise = faster(normalise, args)

        is_python = isinstance(vector, gym.vector.SyncVectorEnv) or hasattr(vector, "rows")  # which may have masks
        first = vector.reset(seed=0)[0] if is_python else vector.observation_space.sample()
        can_mask = is_python and args.action_mask and count_options(self.actions)
        tasks = (getattr(vector, "rows", None) or vector.envs) if can_mask else []
        self.maskers = tasks if tasks and tasks[0].legal() is not None else []

        parts = self.split(first, np.float32)
        size = parts.pop("vector").shape[1] if "vector" in parts else 0
        check_masked_indices(args, size)
        boxes = boxes_of(self.space)
        self.allows_inf = not all(box.is_bounded() for box in boxes)
        has_numbers = any(box.dtype != bool for box in boxes)  # flags and one-hot values have no outliers
        self.stats = (RobustStats if has_numbers else RunningStats)((size,))
        self.image_stats = {}
        for name, images in parts.items():
            kind = RobustStats if has_numbers and images.dtype != np.uint8 else RunningStats
            if args.norm_images:
                self.image_stats[name] = kind(images[0].shape, pooled=(0, 1, 2))
            elif args.rescale_obs and not self.is_picture(images[0]):
                self.image_stats[name] = kind(images[0].shape, pooled=(0, 1) if is_large(images[0]) else ())

        # The last action and reward, for --observe-action and --observe-reward.
        width = spaces.flatdim(self.actions) * args.observe_action + args.observe_reward
        self.last = np.zeros((args.num_envs, width))
        self.last_stats = RobustStats((width,))

        frames = self.frames(first, np.ones(args.num_envs, bool), learn=False)
        self.stacks = {name: np.tile(frame, args.frame_stack) for name, frame in frames.items()}
        self.privileged = find_privileged(self, vector, first)

    def split(self, raw: Any, dtype: Any = float) -> dict[str, np.ndarray]:
        return split_observations(self.space, raw, self.args.gym_id, dtype, self.args.join_frames)

    def is_picture(self, image: np.ndarray) -> bool:
        """A picture needs no statistics. The network divides it by 255."""
        contrast = getattr(self.space, "contrast", 64)
        return bool(is_large(image) and image.dtype == np.uint8 and np.ptp(image) >= contrast)

    def remember(self, actions: Any, reward: np.ndarray) -> None:
        """Keep the action and the reward, if the next observation is to show them."""
        if not self.last.size:
            return
        columns: list[Any] = []
        if self.args.observe_action:
            columns += [as_columns(part, x) for part, x in leaves(self.actions, actions)]
        if self.args.observe_reward:
            columns.append(reward)
        self.last = np.column_stack(columns).astype(float)
        if not self.frozen:
            self.last_stats.update(self.last)

    def frames(self, raw: Any, starts: np.ndarray, learn: bool) -> dict[str, np.ndarray]:
        """One step's parts, before they are stacked."""
        args = self.args
        parts = self.split(raw)
        if args.masked_indices:
            parts["vector"][:, args.masked_indices] = 0
        for name, x in parts.items():
            if name == "vector":
                parts[name] = self.show(self.stats, x, learn, args.norm_obs)
            else:
                parts[name] = self.show(self.image_stats.get(name), x, learn, args.norm_obs or args.norm_images)
        if self.last.size:
            last = self.show(self.last_stats, self.last, False, args.norm_obs)
            last[starts] = self.blank
            columns = [parts["vector"], last] if "vector" in parts else [last]
            parts["vector"] = np.hstack(columns)
        if self.maskers:
            parts["mask"] = legal_actions(self.actions, [task.legal() for task in self.maskers])
        return parts

    def show(self, stats: Any, x: np.ndarray, learn: bool, wanted: bool) -> np.ndarray:
        return self.normalise(stats, x, learn, wanted, self.allows_inf)

    def __call__(self, raw: Any, starts: np.ndarray, keep: bool = True) -> Tensors:
        """With `keep` off this is only a look ahead, which leaves the stacks and the statistics as they were."""
        parts = self.frames(raw, starts, learn=keep and not self.frozen)
        if self.args.frame_stack > 1:
            parts = {name: pushed(self.stacks[name], frame, starts, self.blank) for name, frame in parts.items()}
        if keep:
            self.stacks = parts
        if self.privileged and not self.frozen:  # a trained agent needs no critic
            parts = parts | {"privileged": self.privileged(raw, learn=keep)}
        return {name: torch.from_numpy(x) for name, x in parts.items()}


def is_large(image: np.ndarray) -> bool:
    return min(image.shape[:2]) >= 36


def check_masked_indices(args: Args, size: int) -> None:
    fix = f"choose from 0 to {size - 1}" if size else "this task shows only images, so drop the flag"
    for index in args.masked_indices:
        require(0 <= index < size, f"--masked-indices {index} is out of range: {fix}")


def normalise(stats: Any, x: np.ndarray, learn: bool, wanted: bool, allows_inf: bool) -> np.ndarray:
    """One part of an observation as the network takes it: in float32, or a picture's bytes. That has no `stats`."""
    check_observation(x, allows_inf and wanted and bool(stats))
    if stats:
        if learn:
            stats.update(x)
        x = standardise(stats, x, wanted)
    return x if x.dtype == np.uint8 else x.astype(np.float32)


def pushed(stack: np.ndarray, frame: np.ndarray, starts: np.ndarray, blank: float) -> np.ndarray:
    """A new stack, with this frame as its latest. An episode begins with a blank one."""
    width = frame.shape[-1]
    stack = np.roll(stack, -width)  # as one flat array, which is far faster
    stack[starts] = blank if stack.dtype.kind == "f" else 0
    stack[..., -width:] = frame
    return stack


def split_observations(
    space: gym.Space, batch: Any, gym_id: str, dtype: Any = np.float32, joins: bool = True
) -> dict[str, np.ndarray]:
    """Copy a batch into its images, and one float vector of all the rest, with discrete values one-hot."""
    if isinstance(space, spaces.Box) and len(space.shape) == 1:
        return {"vector": np.array(batch, dtype)}
    parts: dict[str, np.ndarray] = {}
    vectors = []
    for leaf, x in leaves(space, batch):
        if isinstance(leaf, spaces.Box) and (image := as_image(leaf, x, dtype, joins)) is not None:
            parts[f"image{len(parts)}"] = image
        elif isinstance(leaf, (spaces.Box, spaces.MultiBinary, spaces.Discrete, spaces.MultiDiscrete)):
            vectors.append(as_columns(leaf, x))
        else:
            raise UsageError(f"--gym-id {gym_id} observes {leaf}: wrap it to show a Box or discrete values instead")
    if vectors:
        parts["vector"] = np.concatenate(vectors, 1, dtype=dtype)
    return parts


def as_image(space: spaces.Box, x: np.ndarray, dtype: Any, joins: bool) -> np.ndarray | None:
    """A batch as [B, height, width, channels], or None if it holds no images."""
    are_pixels = x.ndim > 2 and x.dtype == np.uint8 and space.high.max() == 255
    if are_pixels and x.ndim == 3:  # grey
        return np.array(x[..., None], order="C")
    if x.ndim == 5 and joins and (are_pixels or sorted(x.shape[2:])[1] >= 36):  # the task has stacked them itself
        x = np.concatenate([channels_last(frames) for frames in x.swapaxes(0, 1)], -1)
    elif x.ndim == 5 and are_pixels:
        x = channels_last(np.concatenate(x.swapaxes(0, 1), -1))
    elif x.ndim == 4:
        x = channels_last(x)
    else:
        return None
    return np.array(x, np.uint8 if are_pixels else dtype, order="C")


def channels_last(images: np.ndarray) -> np.ndarray:
    """The channels are the axis beside a square, or else the shorter of the first and the last."""
    a, b, c = images.shape[1:]
    return np.moveaxis(images, 1, 3) if a != b and (b == c or a < c) else images


def as_columns(space: gym.Space, x: np.ndarray) -> np.ndarray:
    return one_hot(space, x) if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) else x.reshape(len(x), -1)


def one_hot(space: gym.Space, x: np.ndarray) -> np.ndarray:
    first, options = discrete_range(space)
    offsets = options.cumsum() - options  # where each value's options begin
    vector = np.zeros((len(x), options.sum()), np.float32)
    vector[np.arange(len(x))[:, None], x.reshape(len(x), -1) - first + offsets] = 1
    return vector


def check_observation(x: np.ndarray, allows_inf: bool) -> None:
    """An inf passes if the task's space allows it, and it will be scaled."""
    if x.dtype.kind == "f" and np.count_nonzero(np.isfinite(x)) < x.size:
        check_finite(np.where(np.isinf(x), 0, x) if allows_inf else x, "observation")


def check_finite(batch: np.ndarray, what: str) -> None:
    if batch.dtype.kind == "f" and np.count_nonzero(np.isfinite(batch)) < batch.size:
        where = np.argwhere(~np.isfinite(batch))[0]
        entry = f" at index {where[1:].tolist()}" if batch.ndim > 1 else ""
        raise UsageError(f"environment {where[0]} returned a non-finite {what}: {batch[*where]}{entry}")


class LongEnough(gym.Wrapper):
    """For a task that works its own limit out anew at each reset, as BabyAI's do."""

    def __init__(self, env: gym.Env, steps: int) -> None:
        super().__init__(env)
        self.steps = steps

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        task: Any = self.unwrapped
        task.max_steps = max(task.max_steps, self.steps)
        return result


def make_minigrid(args: Args, spec: EnvSpec, kwargs: dict[str, Any]) -> gym.Env:
    """Shows the cells in view or their picture, without the direction and the mission."""
    flags: dict[str, Any] = {"agent_view_size": args.agent_view_size, "max_episode_steps": args.max_episode_steps}
    given = {name: value for name, value in flags.items() if value}
    env: Any = gym.make(spec, **given | kwargs)
    # MiniGrid's rewards depend on a limit of its own, so move that only where it would end an episode too soon.
    env.unwrapped.max_steps = max(env.unwrapped.max_steps, args.max_episode_steps or 0)
    if args.max_episode_steps and hasattr(env.unwrapped, "fixed_max_steps"):
        env = LongEnough(env, args.max_episode_steps)

    space = env.observation_space
    view = env.unwrapped.agent_view_size
    is_usual = isinstance(space, spaces.Dict) and space.get("image") == spaces.Box(0, 255, (view, view, 3), np.uint8)
    if not is_usual or space is not env.unwrapped.observation_space:  # the user chose what to show
        return env
    added = {key: space[key] for key in space.keys() - {"image", "direction", "mission"}}  # by a task of the user's
    tile = math.ceil(84 / view)
    pixels = np.arange(84) * view * tile // 84  # the rows and columns that are kept

    def show(obs: dict[str, Any]) -> Any:
        image = obs["image"]
        if args.minigrid_obs == "pixels":
            image = env.unwrapped.get_frame(tile_size=tile, agent_pov=True)[pixels][:, pixels]
        return {key: obs[key] for key in added} | {"image": image} if added else image

    shown: gym.Space = spaces.MultiDiscrete(np.tile([11, 6, 3], (view, view, 1)))  # objects, colours and states
    if args.minigrid_obs == "pixels":
        shown = spaces.Box(0, 255, (84, 84, 3), np.uint8)
    if added:
        shown = spaces.Dict(added | {"image": shown})
    return gym.wrappers.TransformObservation(env, show, shown)


def prepare_opengl(gym_id: str) -> None:
    if os.environ.get("MUJOCO_GL", "").lower() in ("egl", "osmesa") and "OpenGL" not in sys.modules:
        with suppress(ImportError):  # torch imports Triton late, which crashes once Mesa has loaded its own LLVM
            importlib.import_module("triton")


def make_doom(args: Args, spec: EnvSpec, kwargs: dict[str, Any]) -> gym.Env:
    """4 tics a step, on a small grey screen of which every other row and column is kept."""
    doom: dict[str, Any] = {"frame_skip": 4, "screen_resolution": "RES_160X120", "screen_format": "GRAY8"}
    kwargs = {"doom_config_path": os.devnull} | kwargs
    if args.max_episode_steps:
        kwargs = {"episode_timeout": 0} | kwargs  # the scenario's own limit gives way
    if spec.additional_wrappers or spec.max_episode_steps or doom.keys() & spec.kwargs:
        return gym.make(spec, args.max_episode_steps, **kwargs)  # the user's own registration, as it is
    game: Any = gym.make(spec, args.max_episode_steps, **doom | kwargs)
    screen = spaces.Box(0, 255, game.observation_space["screen"].low[::2, ::2].shape, np.uint8)
    space: Any = spaces.Dict({**game.observation_space, "screen": screen})
    space.contrast = 0  # the screen is a picture, however dim its first frame
    return gym.wrappers.TransformObservation(game, lambda obs: obs | {"screen": obs["screen"][::2, ::2]}, space)


def working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return None


def move_to(directory: str | None) -> None:
    with suppress(OSError):
        os.chdir(directory or ".")


def default_device() -> torch.device | None:
    return torch.get_default_device() if torch._C._len_torch_function_stack() else None


# What a task may change for the whole process: how each is read, and how it is set.
PROCESS_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "directory": (working_directory, move_to),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "device": (default_device, torch.set_default_device),
    "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
    "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "determinism": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "threads": (torch.get_num_threads, torch.set_num_threads),
}
USUAL_DEFAULTS = {"dtype": torch.float32, "device": None, "gradients": True}


def change_process(wanted: dict[str, Any]) -> dict[str, Any]:
    """Apply these settings. Returns the earlier values of those that were otherwise."""
    earlier = {}
    for name, value in wanted.items():
        read, write = PROCESS_SETTINGS[name]
        if (found := read()) != value:
            earlier[name] = found
            write(value)
    return earlier


def seed_torch(seed: int) -> None:
    """The CPU's generator ignores the highest bit. No task sets that, so `Surroundings` can tell its seed from ours."""
    torch.manual_seed(seed)
    torch.default_generator.manual_seed(seed | 2**63)


class Surroundings:
    """Calls a task in the directory and with the defaults of torch that it has chosen, and then puts the caller's back.

    `shared` holds the choices of the task's module and its environments. Only a directory is an environment's own.
    """

    is_inside = False

    def __init__(self, shared: dict[str, Any], is_environment: bool = True) -> None:
        self.shared = shared
        self.own = {} if is_environment else shared

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if Surroundings.is_inside:
            return function(*arguments, **keywords)
        ours = {name: read() for name, (read, _) in PROCESS_SETTINGS.items()}
        generators = (torch.default_generator, *torch.cuda.default_generators)
        states = [(generator, generator.initial_seed(), generator.get_state()) for generator in generators]
        try:
            Surroundings.is_inside = True
            change_process(self.shared | self.own)
            return function(*arguments, **keywords)
        finally:
            Surroundings.is_inside = False
            self.remember(ours, change_process(ours))
            for generator, seed, state in states:
                if generator.initial_seed() != seed:  # or the agent would draw the same noise after each reset
                    generator.set_state(state)

    def remember(self, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
        theirs.pop("threads", None)  # they are too slow to start and stop at each step
        for name in (*theirs, *self.shared, *self.own):
            chosen = self.own if name == "directory" else self.shared
            chosen[name] = theirs.get(name, ours[name])


def in_one_call(step: Callable[[Any], Any], environments: list[Surroundings]) -> Callable[[Any], Any]:
    """A batch's `step`, which pays for one `call` instead of one each, until they have directories of their own."""
    first, *others = environments
    owns = [each.own for each in environments]

    def step_all(actions: Any) -> Any:
        if any(owns):
            return step(actions)
        result = first.call(step, actions)
        for other in others if first.own else ():  # any of them may be the one that moved
            other.own |= first.own
        return result

    return step_all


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
    module, _, name = gym_id.rpartition(":")
    require(not re.search(r"^\.|/|\.py$", module), f"--gym-id {gym_id} names a file: write it as my_module:{name}")
    try:
        with assistant().finding(gym_id):
            prepare_opengl(gym_id)
            search_here_first(module)
            spec, creator = Surroundings(choices_of(gym_id), is_environment=False).call(import_task, module, name)
    except gym.error.UnregisteredEnv:
        fix = "write my_module:MyEnv-v0; rightnet's own tasks need its envs/ folder"
        raise UsageError(f"--gym-id {gym_id} is not registered: {fix}") from None
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        raise UsageError(f"--gym-id {gym_id} cannot be loaded: {error}; install what it needs") from None
    return spec, suite_of(spec, creator)


def choices_of(gym_id: str) -> dict[str, Any]:
    """For the task's `Surroundings`."""
    return assistant().choices_of_tasks.setdefault(gym_id.partition(":")[0], {})


def search_here_first(module: str) -> None:
    """A module of the user's may lie in the working directory."""
    if module and module.partition(".")[0] not in sys.modules:
        sys.path[:] = [os.getcwd(), *(folder for folder in sys.path if folder != os.getcwd())]


def import_task(module: str, name: str) -> tuple[EnvSpec, Any]:
    if module:
        importlib.import_module(module)
    spec = assistant().find_batched(name) or find_registration(name)
    return spec, load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point


def find_registration(name: str) -> EnvSpec:
    for suite in SUITES.values():
        if name in gym.registry or not name.startswith(suite.prefix):
            continue
        for package in suite.packages:
            try:
                importlib.import_module(package)
            except ModuleNotFoundError:
                if suite.prefix:  # without one, the package was only a guess
                    raise
    if name not in gym.registry:
        raise gym.error.UnregisteredEnv(name)
    return gym.registry[name]


def suite_of(spec: EnvSpec, creator: Any) -> str:
    if spec.entry_point is None:  # it has only a vector entry point
        return "batched"
    marks = {spec.namespace, *(ancestor.__name__ for ancestor in getattr(creator, "__mro__", ()))}
    suite = next((name for name in SUITES if marks & set(SUITES[name].mark.split())), "other")
    is_variant = spec.kwargs.get("mode") or spec.kwargs.get("difficulty") or spec.kwargs.get("obs_type") == "ram"
    if suite == "atari" and (is_variant or creator.__module__ != "ale_py.env"):  # ALE's batch cannot play those
        return "other"
    return suite


def centre(reward: np.ndarray, terminated: np.ndarray, lengths: np.ndarray, known: Any, args: Args) -> np.ndarray:
    """Subtract a constant that dwarfs the rewards' spread, if all episodes so far have been equally long.

    `lengths` are those of the episodes that this step ends, or 0 at a time limit. `known` is `Envs.centring`.
    """
    if len(lengths):
        known["lengths"] = list({*known["lengths"], *lengths.tolist()})[:2]
    for constant, sample, rows in (("offset", "rewards", True), ("bonus", "ends", terminated)):
        if len(known[sample]) < 1000 and np.count_nonzero(rows):
            known[sample] = known[sample] + reward[rows].ravel().tolist()
            known[constant] = constant_part(known[sample], args)
        if len(known["lengths"]) > 1:  # then it is the pay for living long, or for finishing
            known[constant] = 0.0
        if known[constant]:
            reward = reward - known[constant] * rows
    return reward


def constant_part(rewards: list[float], args: Args) -> float:
    """Their mean if that is large, and otherwise 0."""
    mean, spread = mean_and_spread(rewards)
    is_large = len(rewards) > 1 and abs(mean) > 5 * spread
    return mean if is_large and constant_matters(mean, spread, args) else 0.0


def mean_and_spread(rewards: Any) -> tuple[float, float]:
    middle = float(np.median(rewards))
    deviations = Ceiling().cap(np.subtract(rewards, middle))
    return middle + float(deviations.mean()), float(deviations.std())


def constant_matters(mean: float, spread: float, args: Args) -> bool:
    return abs(mean) > 2 or (args.norm_reward and spread > 0)


class Ceiling:
    """Keeps a mishap, such as the -1e6 of a solver that diverged, from setting the scale of all other rewards.

    A size is the task's own once three rewards have reached it, and one more for each 10,000 steps. The ceiling is
    30 times the largest such size.
    """

    def __init__(self) -> None:
        self.largest = np.zeros(100)  # of the sizes so far, in falling order
        self.count = 0
        self.came_late = False  # whether the last call found the first ceiling, below a reward that had been let pass

    def cap(self, reward: np.ndarray) -> np.ndarray:
        """The very same array, unless some reward is beyond the ceiling."""
        self.count += len(reward)
        self.came_late = False
        size = np.maximum.reduce(abs(reward))
        if size <= self.largest[-1]:
            return reward
        let_pass = 0 if self.largest[2] else self.largest[0]
        self.largest = np.sort(np.append(self.largest, abs(reward)))[:-101:-1]
        if not self.largest[2]:
            return reward
        rank = min(3 + self.count // 10_000, int(np.count_nonzero(self.largest)))
        height = 30 * self.largest[rank - 1]
        self.came_late = let_pass > height
        return reward if size <= height else reward.clip(-height, height)

    def state_dict(self) -> dict[str, Any]:
        return {"largest": self.largest.tolist(), "count": self.count}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.largest = np.array(saved["largest"])
        self.count = saved["count"]


def scale_rewards(
    stats: RunningStats, discounted: np.ndarray, reward: np.ndarray, done: np.ndarray, gamma: float
) -> np.ndarray:
    """Divide by the deviation of the discounted returns. Those are kept in `discounted`, and move on a step."""
    discounted[:] = gamma * discounted + reward
    stats.update(discounted)
    discounted[done] = 0
    return in_deviations(stats, reward)


def in_deviations(stats: RunningStats, reward: np.ndarray) -> np.ndarray:
    return stats.scale(reward, least=abs(stats.mean) / 8).astype(np.float32)


def seed_of_task(args: Any) -> int:
    return args.seed if args.task_seed is None else args.task_seed


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def seeded_constructor(later_seed: int) -> Iterator[None]:
    """A generator that is made without a seed gets one from NumPy's global generator. So the problem can be had again.

    Once the task is built, such generators follow `later_seed`, so that its episodes still differ with --seed.
    """
    plain_rng, plain_np_random = np.random.default_rng, gym.utils.seeding.np_random
    made: dict[int, np.random.Generator] = {}

    def default_rng(seed: Any = None) -> np.random.Generator:
        if seed is not None:
            return plain_rng(seed)
        return np_random()[0]

    def np_random(seed: int | None = None) -> tuple[np.random.Generator, int]:
        if seed is not None:
            return plain_np_random(seed)
        seed = int(np.random.randint(2**31 - 1))
        made[seed] = plain_rng(seed)
        return made[seed], seed

    with patch.object(np.random, "default_rng", default_rng), patch.object(gym.utils.seeding, "np_random", np_random):
        yield
    for seed, generator in made.items():
        generator.bit_generator.state = plain_rng([later_seed, seed]).bit_generator.state


def spaces_of(env: Any) -> list[gym.Space]:
    """Those of an environment and of each of its wrappers, from the inside out."""
    inner = spaces_of(env.env) if isinstance(env, gym.Wrapper) else []
    held = [*inner, env.observation_space, env.action_space, *vars(type(env)).values(), *vars(env).values()]
    return list({id(x): x for x in held if isinstance(x, gym.Space)}.values())


def seed_spaces(env: gym.Env, seed: int) -> None:
    """A task may draw its states from its spaces."""
    seeds = np.random.default_rng([seed, 1])
    for space in spaces_of(env):
        space.seed(int(seeds.integers(2**31)))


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
    sticky = args.sticky_actions
    if sticky is None:
        sticky = registered.get("repeat_action_probability", 0.25)
    frames = 108_000  # ALE's limit counts these, and not steps
    skip = kwargs.get("frameskip", 4)
    if args.max_episode_steps and isinstance(skip, int):  # ALE refuses any other
        frames = min(args.max_episode_steps * skip, 2**31 - 1)
    settings: dict[str, Any] = {
        "repeat_action_probability": sticky,
        "full_action_space": registered.get("full_action_space", False),
        "max_num_frames_per_episode": frames,
        "noop_max": args.noop_max,
        "num_threads": min(args.num_envs, args.threads or usable_cores()),
        # Envs stacks, clips and counts lives itself. ALE would hide the raw score, and restart the game at a lost life.
        "stack_num": 1,
        "reward_clipping": False,
    }
    return faster(make_games, args)(registered["game"], args.num_envs, **settings | kwargs)


def make_games(game: str, num_envs: int, **settings: Any) -> Any:
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(game, num_envs, **settings)


class Task(gym.Wrapper):
    """One environment of a batch. It keeps its latest `info`, as batching those fails if they vary in shape."""

    def __init__(self, env: gym.Env, surroundings: Surroundings | None = None) -> None:
        super().__init__(env)
        self.surroundings = surroundings or Surroundings({})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            seed_spaces(self.env, seed)
        self.obs, self.info = self.surroundings.call(self.env.reset, seed=seed, options=options or None)
        return self.obs, self.info

    def step(self, action: Any) -> Any:
        result = self.env.step(action) if Surroundings.is_inside else self.surroundings.call(self.env.step, action)
        self.obs, reward, terminated, truncated, self.info = result
        if type(reward) not in (float, int):
            reward = np.asarray(reward).item()
        return self.obs, reward, terminated, truncated, self.info

    def render(self) -> Any:
        return self.surroundings.call(self.env.render)

    def close(self) -> None:
        self.surroundings.call(self.env.close)

    def get_wrapper_attr(self, name: str) -> Any:
        value = super().get_wrapper_attr(name)
        has_chosen = self.surroundings.shared or self.surroundings.own
        return partial(self.surroundings.call, value) if has_chosen and callable(value) else value

    def legal(self) -> Any:
        """The mask for the next action, or None."""
        for source in (self.info, self.obs):
            if isinstance(source, dict) and "action_mask" in source:
                return source["action_mask"]
        if not self.has_wrapper_attr("action_masks"):
            return None
        masks = self.get_wrapper_attr("action_masks")
        return masks() if callable(masks) else masks


def make_vector_env(args: Args, render_mode: str | None = None) -> Any:
    """The raw environments. They never reset by themselves: Envs.step does that."""
    seed_globals(seed_of_task(args))  # a constructor may draw from them
    spec, suite = find_task(args.gym_id)
    with assistant().building(args):
        if suite == "batched":
            return assistant().make_batched(args, spec, render_mode)
        if suite == "atari" and is_stock_game(spec):
            return make_atari(args, spec.kwargs, json.loads(args.env_kwargs))
        return faster(make_batch, args)(args, spec, suite, render_mode)


def make_batch(args: Args, spec: EnvSpec, suite: str, render_mode: str | None) -> Any:
    make = faster(make_env, args)  # --env-workers runs it in other processes
    drawing = {"render_mode": render_mode} if render_mode else {}

    def make_task() -> Task:
        surroundings = Surroundings(choices_of(args.gym_id))
        env = surroundings.call(make, args, spec, suite, json.loads(args.env_kwargs) | drawing)
        return Task(env, surroundings)

    never = gym.vector.AutoresetMode.DISABLED
    vector: Any = gym.vector.SyncVectorEnv([make_task] * args.num_envs, copy=False, autoreset_mode=never)
    vector._add_info = lambda *_: {}  # each Task keeps its own
    vector.step = in_one_call(vector.step, [task.surroundings for task in vector.envs])
    return vector


def make_env(args: Args, spec: EnvSpec, suite: str, kwargs: dict[str, Any]) -> gym.Env:
    """One environment. Atari's own ids never come here: `make_atari` builds their whole batch, in C++."""
    if suite in SUITES and (make := SUITES[suite].make):
        return make(args, spec, kwargs)
    if args.max_episode_steps and "max_num_frames_per_episode" in spec.kwargs:
        kwargs = {"max_num_frames_per_episode": None} | kwargs  # an Atari game's own limit gives way
    with seeded_constructor(args.seed):
        return gym.make(spec, max_episode_steps=args.max_episode_steps, **kwargs)


def upload(tensors: Tensors, device: torch.device) -> Tensors:
    return {name: x.to(device) for name, x in tensors.items()}


def to_device(tensors: Tensors, device: torch.device) -> Tensors:
    """From the CPU."""
    return tensors if device.type == "cpu" else faster(upload)(tensors, device)


def take(x: Any, rows: Tensor) -> Any:
    """These rows of a tensor, or of each tensor in a dict."""
    if isinstance(x, dict):
        return {name: take(part, rows) for name, part in x.items()}
    return x.index_select(0, rows.to(x.device, non_blocking=x.is_cuda))


class Envs:
    """A batch of environments as the agent meets them. Call `reset`, and then `step` with actions for `obs`.

    An environment whose episode ends is reset within the same step, so `obs` is always one to act on. `starts` marks
    those that begin an episode. The agent learns from shaped rewards, while the scores add up the raw ones.
    """

    observer_kind = Observer

    def __init__(self, args: Args, device: torch.device, render_mode: str | None = None) -> None:
        self.args = args
        self.device = device
        self.callers_defaults: dict[str, Any] = {}  # of torch, which a run puts back as it ends
        self.deliver_to = device  # where observations and rewards are wanted
        self.shows_true_ends = False  # whether `step` gives the last observation of an episode that terminates, too

        self.vector = make_vector_env(args, render_mode)  # the raw environments
        self.atari = hasattr(self.vector, "ale")
        self.action_space = self.vector.single_action_space
        self.ranges = Ranges(boxes_of(self.action_space))
        self.set_reach(None)
        assistant().guard(self)

        self.observer = self.observer_kind(args, self.vector)
        self.shapes = {name: x.shape[1:] for name, x in self.observer.stacks.items() if name != "mask"}
        self.privileged_size = self.observer.privileged.size if self.observer.privileged else 0

        self.return_stats = RunningStats(())
        self.ceiling = Ceiling()
        self.scale_rewards = faster(scale_rewards, args)
        self.centres = args.centre_rewards and not args.clip_rewards
        self.centring: dict[str, Any] = {
            "lengths": [],  # of the episodes so far; only whether they differ matters
            "rewards": [],  # the first thousand
            "offset": 0.0,  # their constant part
            "ends": [],  # the first thousand of an episode's last step
            "bonus": 0.0,  # the constant part of those
        }

        # All the statistics that a checkpoint holds.
        self.normalisers = {"obs": self.observer.stats, "return": self.return_stats, **self.observer.image_stats}
        if self.observer.last.size:  # the last action or reward is shown
            self.normalisers["last"] = self.observer.last_stats
        if self.observer.privileged:
            self.normalisers["privileged"] = self.observer.privileged.stats

        self.episodes = 0  # that have ended
        self.recent_returns = deque[float](maxlen=100)
        self.ended: dict[str, list[float]] = {}  # by tag, the totals of what has ended since the last log

    def set_reach(self, reach: Any) -> None:
        """How far the agent's ±1 goes in each entry of a Box action. None until a run has chosen."""
        self.reach = reach
        self.units = action_units(self.ranges, reach, IS_SQUASHED) if self.args.rescale_actions else (0, 1, None)

    def reset(self, step: int = 0) -> None:
        """Begin new episodes everywhere, seeded by the run's seed and the step that it has reached."""
        count = self.args.num_envs
        seeds = np.random.default_rng([self.args.seed, step]).integers(2**31, size=count)
        seed_globals(int(seeds[0]))  # for environments that draw from them
        raw, self.info = self.vector.reset(seed=seeds if self.atari else seeds.tolist())
        # The totals of each environment's episode so far.
        self.score = np.zeros(count)
        self.length = np.zeros(count)
        self.clipped_score = np.zeros(count)
        self.life_score = np.zeros(count)
        self.discounted = np.zeros(count)
        self.obs = to_device(self.observer(raw, np.ones(count, bool)), self.deliver_to)
        self.starts = torch.ones(count, dtype=torch.bool, device=self.deliver_to)

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensors | None]:
        """Returns the rewards, which episodes ended, which of those were only cut off, and what those saw last.

        The last is None if none was cut off.
        """
        taken = to_env_actions(self.action_space, actions, self.units)
        given = deepcopy(taken) if self.args.observe_action else taken  # a task may change its actions
        raw, reward, terminated, truncated, info = self.vector.step(given)
        check_finite(reward, "reward")
        self.observer.remember(taken, np.sign(reward) if self.args.clip_rewards else reward)

        over = terminated | truncated  # the environment needs a reset
        if self.atari:
            terminated = terminated | self.loses_life(self.info["lives"], info["lives"])
        done = terminated | truncated  # the episode has ended for the agent
        cut_off = truncated & ~terminated

        final_obs = None
        if np.count_nonzero(over if self.shows_true_ends else cut_off):
            final_obs = to_device(self.observer(raw, np.zeros_like(done), keep=False), self.deliver_to)
        learned = self.book_reward(reward, terminated, over, done)
        if np.count_nonzero(over):
            raw, info = self.vector.reset(options={"reset_mask": over})
        self.info = info

        # One transfer takes all of it to the device.
        parts = self.observer(raw, done)
        parts["rewards"] = torch.from_numpy(learned)
        parts["done"] = torch.from_numpy(done)
        parts["cut_off"] = torch.from_numpy(cut_off)
        self.obs = to_device(parts, self.deliver_to)
        self.starts = self.obs.pop("done")
        return self.obs.pop("rewards"), self.starts, self.obs.pop("cut_off"), final_obs

    def loses_life(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Whether a lost life ends the episode, for learning. Some games linger on 0 lives before they are over."""
        return self.args.episodic_life & (after < before) & (after > 0)

    def book_reward(self, reward: np.ndarray, terminated: np.ndarray, over: np.ndarray, done: np.ndarray) -> np.ndarray:
        """Add a step's raw rewards to the scores, and return those that the agent learns from."""
        lengths = None  # of the episodes that end, as `centre` takes them
        if self.centres and len(self.centring["lengths"]) < 2:
            lengths = ((self.length + 1) * terminated)[over]
        self.keep_score(reward, over, done)
        return self.scale_reward(self.shape_reward(reward, done), terminated, lengths, done)

    def shape_reward(self, reward: np.ndarray, done: np.ndarray) -> np.ndarray:
        """What is changed here reaches the agent alone, and not the scores. It is still in the task's units."""
        return np.sign(reward) if self.args.clip_rewards else reward

    def scale_reward(self, reward: np.ndarray, terminated: np.ndarray, lengths: Any, done: np.ndarray) -> np.ndarray:
        if lengths is not None:
            reward = centre(reward, terminated, lengths, self.centring, self.args)
        if not self.args.norm_reward:
            return reward.astype(np.float32)
        capped = self.ceiling.cap(reward)
        if self.ceiling.came_late:  # a mishap has set the scale, so begin again
            self.return_stats.count = 0
            self.discounted[:] = 0
        scaled = self.scale_rewards(self.return_stats, self.discounted, capped, done, self.args.gamma)
        return scaled if capped is reward else in_deviations(self.return_stats, reward)

    def keep_score(self, reward: np.ndarray, over: np.ndarray, done: np.ndarray) -> None:
        """Add up raw rewards over whole episodes or games, whatever the agent learns from."""
        counts_lives = self.atari and self.args.episodic_life
        self.score += reward
        self.length += 1
        if self.args.clip_rewards:
            self.clipped_score += np.sign(reward)
        if counts_lives:
            self.life_score += reward
        if not np.count_nonzero(done):
            return
        self.episodes += int(np.count_nonzero(over))
        self.recent_returns.extend(self.score[over].tolist())
        self.close_totals("charts/episodic_return", self.score, over)
        self.close_totals("charts/episodic_length", self.length, over)
        if self.args.clip_rewards:
            self.close_totals("charts/clipped_return", self.clipped_score, over)
        if counts_lives:
            self.close_totals("charts/life_return", self.life_score, done)

    def close_totals(self, tag: str, totals: np.ndarray, ended: np.ndarray) -> None:
        self.ended.setdefault(tag, []).extend(totals[ended].tolist())
        totals[ended] = 0

    def state_dict(self) -> dict[str, Any]:
        """Without the episodes under way, which no task can be trusted to save. A resumed run begins new ones."""
        saved = {f"{name}_stats": stats.state_dict() for name, stats in self.normalisers.items()}
        return saved | {
            "episodes": self.episodes,
            "recent_returns": list(self.recent_returns),
            "centring": dict(self.centring),
            "reach": self.reach,
            "ceiling": self.ceiling.state_dict(),
            "masked": bool(self.observer.maskers),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, stats in self.normalisers.items():
            stats.load_state_dict(saved[f"{name}_stats"])
        self.set_reach(saved.get("reach"))
        self.episodes = saved["episodes"]
        self.recent_returns = deque(saved["recent_returns"], maxlen=100)
        self.centring |= saved.get("centring", {})
        if "ceiling" in saved:
            self.ceiling.load_state_dict(saved["ceiling"])


def set_up(args: Args, kind: Any = None) -> Any:
    """Make the environments, an `Envs` or another `kind` of it, and set torch up for the run."""
    found = change_process(USUAL_DEFAULTS)  # a program may have imported the task already
    choices_of(args.gym_id).update(found)
    seed_torch(seed_of_task(args))  # for the environments' constructors
    kind = kind or Envs
    if find_task(args.gym_id)[1] == "batched":
        kind = assistant().for_batches(kind)
    envs = kind(args, pick_device(args))
    envs.callers_defaults = found
    assistant().settle_device(envs)
    # A small network gains nothing from threads, and loses a lot when they have to share cores with other runs.
    convolves_here = "image0" in envs.shapes and envs.device.type == "cpu"
    usual_threads = min(8, usable_cores()) if convolves_here else 1
    torch.set_num_threads(args.threads or usual_threads)
    seed_torch(args.seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.backends.cudnn.allow_tf32 = False  # its rounding would set acting and training apart
    return envs


# ----------------------------------------- The run folder -----------------------------------------
def module_named(settings: dict[str, Any], name: str) -> str:
    return str(settings.get(name) or "").removeprefix("rightnet.envs:").rpartition(":")[0]


def flags_to_repeat(settings: dict[str, Any]) -> dict[str, list[str]]:
    """Of a run's settings, those that import a module or take results from a cluster, as flags."""
    names = [name for name in ("gym_id", "core", "encoder") if module_named(settings, name)]
    if settings.get("ray_address") not in (None, "auto"):
        names.append("ray_address")
    return {name: [f"--{name.replace('_', '-')}", str(settings[name])] for name in names}


def resume_command(program: list[str], folder: Path, settings: dict[str, Any]) -> str:
    return shlex.join([*program, "--resume", str(folder), *chain(*flags_to_repeat(settings).values())])


def check_consent(folder: Path, settings: dict[str, Any], given: dict[str, Any]) -> None:
    """`given` are the settings that the command line alone would make."""
    lacking = []
    for name, flag in flags_to_repeat(settings).items():
        module = "" if name == "ray_address" else module_named(settings, name)
        if module in sys.modules:  # the program has imported it itself
            continue
        if given[name] != settings[name]:
            lacking += flag
        is_inside = bool(module) and Path.cwd().is_relative_to(folder.resolve())
        require(not is_inside, f"importing {module!r} from inside the run folder could run its files: work in another")
    flags = "".join(filter(str.isprintable, shlex.join(lacking)))
    require(not lacking, f"the run in {folder} names code that resuming would run: if you trust it, add {flags}")


def claim_folder(folder: Path, args: Args) -> Any:
    """Lock the folder for this process. The system drops the lock when the process ends, however it ends."""
    try:
        if folder.exists() and not args.resume:
            files = {path.name for path in folder.iterdir()} - {".lock", "checkpoint.pt.tmp"}
            require(not files, f"--run-dir {folder} is not empty: choose a new folder, or --resume it")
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
        assistant().replace_file(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, data: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(data, indent=2).encode())


def load_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / "checkpoint.pt"
    require(path.is_file(), f"{folder} holds no checkpoint.pt: name the folder of a run that was saved")
    damaged = f"{path} is cut off, damaged or not rightnet's: restore it from a copy"
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = int(checkpoint["format_version"])
    except Exception:  # each kind of damage raises an error of its own
        raise UsageError(damaged) from None
    require("script" in checkpoint and "args" in checkpoint, damaged)
    require(version <= FORMAT_VERSION, f"{path} has format {version}, newer than {FORMAT_VERSION}: update rightnet")
    return checkpoint if version == FORMAT_VERSION else assistant().migrate(checkpoint)


def cut_metrics(path: Path, step: int) -> list[dict[str, Any]]:
    """Cut metrics.jsonl back to a checkpoint's step, and return its rows. A damaged line before the cut stays."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    rows = []
    kept = 0
    for number, line in enumerate(lines, 1):
        with suppress(Exception):  # each kind of damage raises an error of its own
            row = json.loads(line)
            if as_event(row, 0).step <= step:
                rows.append(row)
                kept = number
    write_atomically(path, b"".join(line + b"\n" for line in lines[:kept]))
    return rows


def show_return(score: float) -> str:
    """Two decimals, or three digits of a return that those would hide or drown."""
    return f"{score:.2f}" if score == 0 or 0.1 <= abs(score) < 1e6 else f"{score:.3g}"


def as_event(row: dict[str, Any], began: float) -> Event:
    """A row of metrics as TensorBoard stores it."""
    event = Event(step=row["global_step"], wall_time=began + row["metrics/train_seconds"])
    for tag in row.keys() - {"global_step"}:
        event.summary.value.add(tag=tag, simple_value=float(row[tag]))
    return event


class Logger:
    """Sends each row of metrics to metrics.jsonl, which is the record, to TensorBoard and to the progress display."""

    def __init__(self, args: Args, folder: Path, step: int, closing: ExitStack) -> None:
        rows = cut_metrics(folder / "metrics.jsonl", step)
        self.file = closing.enter_context((folder / "metrics.jsonl").open("ab"))

        # TensorBoard's copy is written anew. SummaryWriter would use a thread, where a full disk cannot be caught.
        for events in folder.glob("events.out.tfevents.*"):
            events.unlink()
        self.board = closing.enter_context((folder / f"events.out.tfevents.{time.time():.6f}").open("wb"))
        self.began = time.time() - (rows[-1]["metrics/train_seconds"] if rows else 0)
        for row in rows:
            self.plot(row)

        self.total = args.total_timesteps
        self.printed_at = -math.inf
        self.bar = tqdm(total=self.total, initial=step, unit=" steps", unit_scale=True, disable=None, smoothing=0.1)
        closing.enter_context(self.bar)

    def say(self, text: str, file: Any = None) -> None:
        with suppress(OSError):  # Ctrl-C also ends the `tee` that reads this, and the run has yet to save
            print(text, file=file, flush=True)

    def plot(self, row: dict[str, Any]) -> None:
        RecordWriter(self.board).write(as_event(row, self.began).SerializeToString())
        self.board.flush()

    def write(self, row: dict[str, Any], recent_return: float | None) -> None:
        self.file.write(json.dumps(row).encode() + b"\n")
        self.file.flush()
        self.plot(row)
        self.show_progress(row["global_step"], row["charts/SPS"], recent_return)

    def show_progress(self, step: int, speed: float, recent_return: float | None) -> None:
        """A bar on a terminal, and elsewhere a line every ten seconds."""
        score = "return -" if recent_return is None else f"return {show_return(recent_return)}"
        if not self.bar.disable:
            self.bar.set_description_str(score, refresh=False)
            self.bar.update(step - self.bar.n)
        elif time.monotonic() > self.printed_at + 10:
            left = tqdm.format_interval((self.total - step) / speed)
            self.say(f"step {step:,} of {self.total:,}, {score}, {speed:,.0f} steps/s, {left} left")
            self.printed_at = time.monotonic()


class Stopwatch:
    """Adds up the time inside its `with` blocks. CUDA notes the times itself, so that no block waits for it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.calls = 0
        self.began: Any = None  # while it is within a block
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
        self.began = None

    def read(self) -> float:
        """The seconds so far, once the device has caught up."""
        while self.unread:
            began, ended = self.unread.pop()
            ended.synchronize()
            self.seconds += began.elapsed_time(ended) / 1000
        return self.seconds


class Meters:
    """A run's counters, clocks and peaks. They add up over resumes. Time work with `acting` and `updating`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.acting = Stopwatch(device)  # these two begin afresh at each log
        self.updating = Stopwatch(device)
        self.global_step = 0
        self.updates = 0
        self.acts = 0
        self.act_seconds = 0.0
        self.train_seconds = 0.0
        self.peaks: dict[str, float] = {}

    def advance(self, steps: int, seconds: float, drift: float | None) -> dict[str, float]:
        """Count the work since the last call, and return its tags."""
        self.global_step += steps
        self.train_seconds += seconds
        self.updates += self.updating.calls
        self.acts += self.acting.calls
        self.act_seconds += self.acting.read()

        tags = {}
        if self.acting.calls:
            tags["metrics/inference_latency"] = self.acting.read() / self.acting.calls
        if self.updating.calls:
            tags["metrics/training_time_per_update"] = self.updating.read() / self.updating.calls
        self.acting = Stopwatch(self.device)
        self.updating = Stopwatch(self.device)

        for tag, gigabytes in peak_memory(self.device).items():
            tags[tag] = gigabytes
            self.note_peak(tag, gigabytes)
        if drift is not None:
            self.note_peak("losses/logprob_drift", drift)
        tags["charts/SPS"] = self.global_step / self.train_seconds
        tags["metrics/train_seconds"] = self.train_seconds
        return tags

    def note_peak(self, tag: str, value: float) -> None:
        self.peaks[tag] = max(self.peaks.get(tag, 0.0), value)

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
        for name in self.state_dict():
            setattr(self, name, saved[name])


def peak_memory(device: torch.device) -> dict[str, float]:
    peaks = {}
    with suppress(OSError, IndexError):
        if sys.platform == "linux":  # there getrusage may give the peak of the process that launched this one
            kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
            peaks["metrics/peak_rss_GB"] = int(kilobytes) * 1024e-9
        elif sys.platform == "darwin":
            import resource

            peaks["metrics/peak_rss_GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    if device.type == "cuda":
        peaks["metrics/GPU_memory_allocated_GB"] = torch.cuda.max_memory_allocated(device) / 1e9
        peaks["metrics/GPU_memory_reserved_GB"] = torch.cuda.max_memory_reserved(device) / 1e9
    return peaks


# A closed terminal sends SIGHUP, which Windows lacks.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def heeded_stops() -> list[signal.Signals]:
    """Under nohup, SIGHUP stays ignored."""
    return [number for number in STOP_SIGNALS if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN]


def mute_closed_terminal() -> None:
    """Every `print` to it would raise an error, and the run has yet to save."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


@cache
def source_digest(text: str) -> str:
    """A fingerprint of a script's code, without its comments, its blank lines and its STOCK_DIGEST."""
    lines = re.sub(r"^STOCK_DIGEST = .*|(^|  )#.*", "", text, flags=re.MULTILINE).splitlines()
    return hashlib.sha256("\n".join(filter(None, map(str.rstrip, lines))).encode()).hexdigest()[:16]


def describe_source() -> dict[str, Any]:
    return {"digest": source_digest(SOURCE), "edited": source_digest(SOURCE) != STOCK_DIGEST}


def check_source(checkpoint: dict[str, Any], folder: Path) -> bool:
    """Refuse to go on with an edited script's run in stock code. Returns whether this is an edit that is new to it."""
    ours = describe_source()
    theirs = checkpoint.get("source", {})
    differs = ours["digest"] != theirs.get("digest")
    if differs and theirs.get("edited") and not ours["edited"]:
        stored = folder / f"{Path(checkpoint['script']).name}.py"
        command = resume_command([sys.executable, "-P", str(stored)], folder, checkpoint["args"])
        raise UsageError(f"an edited script made the run in {folder}: if you trust the copy there, run {command}")
    return differs and ours["edited"]


def store_source(folder: Path) -> None:
    """A version that the run used before this one stays too, under its digest."""
    path = folder / SCRIPT.name
    if path.exists():
        before = source_digest(path.read_text("utf-8", "replace"))
        if before != source_digest(SOURCE):
            path.replace(path.with_suffix(f".{before}.py"))
    write_atomically(path, SOURCE.encode())


class Run:
    """Owns the run folder during a `with` block.

    Entering claims the folder, restores a run that is resumed, and resets the environments. Then the lesson calls `log`
    after each update. That is the one moment at which all is consistent, so it is also when the run saves, or stops
    for a signal. Leaving saves once more, and writes summary.json however the block ended.

    `parts` are what a checkpoint holds beside the agent, such as the optimiser. Each has a `state_dict`.
    """

    def __init__(self, args: Args, envs: Envs, agent: nn.Module, **parts: Any) -> None:
        self.args = args
        self.envs = envs
        self.agent = agent
        self.meters = Meters(envs.device)
        self.parts = {"agent": agent, "envs": envs, "meters": self.meters, **parts}
        self.config = describe_run(args, envs)
        self.folder = Path(args.resume or args.run_dir or new_folder(args))
        self.run_id = os.urandom(8).hex()
        self.stop_signal = 0  # the number of the signal that has asked the run to stop
        self.saved_step = -1  # that of the last checkpoint
        self.annotators: list[Callable[[dict[str, Any]], None]] = []  # each may add to a row before it is written
        self.listeners: list[Callable[[dict[str, Any]], None]] = []  # each is shown the row afterwards
        self.gappy_tags: set[str] = set()  # those that have been warned of
        self.wandb: Any = None  # W&B's run, under --track
        assistant().prepare(self)

    def __enter__(self) -> Run:
        with ExitStack() as closing:  # it undoes, in reverse, all that is begun here
            closing.callback(change_process, self.envs.callers_defaults)
            closing.callback(self.envs.vector.close)
            closing.enter_context(claim_folder(self.folder, self.args))
            self.take_signals(closing)
            if self.args.resume:
                self.restore(assistant().checkpoint_to_resume(self) or load_checkpoint(self.folder))
            else:
                choose_reach(self.envs)
            step = self.meters.global_step

            (self.folder / "summary.json").unlink(missing_ok=True)
            self.save()
            store_source(self.folder)
            self.write_config()
            self.logger = Logger(self.args, self.folder, step, closing)
            closing.push(self.conclude)  # from here on, any ending is summarised

            self.logger.say(f"{self.folder}: training on {self.envs.device} from step {step:,}")
            assistant().accompany(self, closing)
            self.envs.reset(step)
            self.closing = closing.pop_all()  # nothing has failed, so leave the undoing to __exit__
        self.logged_at = time.perf_counter()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        with self.closing:
            if error:  # the state may be inconsistent, so the last checkpoint stays
                raise error
            self.save()

    def write_config(self) -> None:
        write_json(self.folder / "config.json", self.config)

    def take_signals(self, closing: ExitStack) -> None:
        with suppress(ValueError):  # only the main thread can
            for number in heeded_stops():
                earlier_handler = signal.signal(number, self.on_signal)
                closing.callback(signal.signal, number, earlier_handler)

    def on_signal(self, number: int, _: object) -> None:
        """Ask `log` to stop the run. A second Ctrl-C stops it at once."""
        if self.stop_signal and number == signal.SIGINT:  # but `timeout` and job schedulers repeat SIGTERM
            raise SystemExit(128 + number)
        self.stop_signal = number
        mute_closed_terminal()
        with suppress(OSError):
            os.write(2, b"\nStopping after this update. Ctrl-C now would stop at once, without saving.\n")

    def log(self, steps: int, stats: dict[str, Any]) -> None:
        """Record the last `steps` steps and what was learned from them; save or stop if that is due."""
        tags = self.checked({tag: float(value) for tag, value in stats.items()})
        is_due = self.save_is_due()
        seconds = time.perf_counter() - self.logged_at
        self.logged_at += seconds
        tags |= self.meters.advance(steps, seconds, tags.get("losses/logprob_drift"))

        episodes = {tag: sum(totals) / len(totals) for tag, totals in self.envs.ended.items() if totals}
        self.envs.ended.clear()
        row = {"global_step": self.meters.global_step} | episodes | tags
        for annotate in self.annotators:
            annotate(row)
        self.logger.write(row, self.recent_return())
        for listen in self.listeners:
            listen(row)

        if is_due or self.stop_signal:
            self.save()
        if self.stop_signal:
            raise SystemExit(128 + self.stop_signal)

    def checked(self, tags: dict[str, float]) -> dict[str, float]:
        """The finite tags. A loss that is not ends the run."""
        broken = [tag for tag, value in tags.items() if not math.isfinite(value)]
        if any(tag.startswith("losses/") for tag in broken):
            values = ", ".join(f"{tag} = {tags[tag]}" for tag in broken)
            raise UsageError(f"the update gave a non-finite loss ({values}): lower --learning-rate")
        for tag in sorted(set(broken) - self.gappy_tags):
            tqdm.write(f"warning: {tag} is {tags[tag]}, and is left out of the rows where it is not finite", sys.stderr)
            self.gappy_tags.add(tag)
        drift = tags.get("losses/logprob_drift", 0)
        has_warned = self.meters.peaks.get("losses/logprob_drift", 0) > 1e-3
        if drift > 1e-3 and not has_warned:
            tqdm.write(f"warning: logprob_drift is {drift:.2g}: training and acting differ in their policy", sys.stderr)
        return {tag: value for tag, value in tags.items() if tag not in broken}

    def recent_return(self) -> float | None:
        return float(np.mean(self.envs.recent_returns)) if self.envs.recent_returns else None

    def save_is_due(self) -> bool:
        """Whether --save-interval has run out, or the next log would come nearly five minutes after the last save."""
        unsaved_updates = self.meters.updates % self.args.save_interval + self.meters.updating.calls
        next_log = time.perf_counter() - self.logged_at  # in seconds from now, if it takes as long as this one
        is_overdue = time.monotonic() - self.saved_at + next_log > 4.5 * 60
        return self.args.save_model and (unsaved_updates >= self.args.save_interval or is_overdue)

    def save(self) -> None:
        self.saved_at = time.monotonic()
        if not self.args.save_model:
            return
        if self.saved_step >= 0:  # the first save comes before the logger
            os.fsync(self.logger.file.fileno())  # the metrics must never be behind the checkpoint
        checkpoint = {name: self.config[name] for name in ("format_version", "script", "source", "args")}
        checkpoint |= {name: part.state_dict() for name, part in self.parts.items()}
        checkpoint |= {"run_id": self.run_id, "rng": generator_states(self.envs.device)}
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_atomically(self.folder / "checkpoint.pt", buffer.getbuffer())
        self.saved_step = self.meters.global_step

    def restore(self, checkpoint: dict[str, Any]) -> None:
        if check_source(checkpoint, self.folder):
            print("warning: the run began with other code than this edited script's", file=sys.stderr)
        for name, part in self.parts.items():
            part.load_state_dict(checkpoint[name])
        self.run_id = checkpoint["run_id"]
        restore_generators(checkpoint["rng"], self.envs.device)
        if self.args.total_timesteps > checkpoint["args"]["total_timesteps"]:  # a longer run may be a typing error
            keep_copy(self.folder, f"before-{self.meters.global_step}")

    def conclude(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Say how the run ended, and write summary.json."""
        status = "failed" if error else "finished"
        if self.stop_signal and isinstance(error, SystemExit):
            status = "interrupted"
        score = self.recent_return()
        self.summary = {"status": status, "final_return": score, "episodes": self.envs.episodes}
        self.summary["final_return_std"] = None if score is None else float(np.std(self.envs.recent_returns))
        self.summary |= self.meters.summary()
        self.summary["parameters"] = sum(weight.numel() for weight in self.agent.parameters())
        if status == "failed":
            self.summary["error"] = f"{type(error).__name__}: {error}"

        self.logger.bar.close()
        ending = "" if score is None else f", final return {show_return(score)}"
        self.logger.say(f"{self.folder}: {status} at step {self.meters.global_step:,}{ending}")
        if error and self.saved_step >= 0:
            program = ["rightnet", SCRIPT.stem] if __package__ else [sys.executable, str(SCRIPT)]
            command = resume_command(program, self.folder.resolve(), asdict(self.args))
            self.logger.say(f"To go on from the checkpoint at step {self.saved_step:,}:\n{command}", sys.stderr)
        try:
            write_json(self.folder / "summary.json", self.summary)
        except OSError:
            if not error:  # on a full disk, the first error is the one to report
                raise


def new_folder(args: Args) -> Path:
    name = f"{args.gym_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    return Path("runs", re.sub(r"[^\w.-]", "-", name))


def keep_copy(folder: Path, name: str) -> None:
    """Copy the run into a folder of this name within its own, unless that exists."""
    if not (folder / name).exists():
        temporary = folder / f"{name}.tmp"
        copytree(folder, temporary, ignore=ignore_patterns("before-*", "events*", ".lock"), dirs_exist_ok=True)
        temporary.rename(folder / name)


def generator_states(device: torch.device) -> dict[str, torch.Tensor]:
    states = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def restore_generators(states: dict[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def describe_run(args: Args, envs: Envs) -> dict[str, Any]:
    """What config.json holds."""
    gpu = torch.cuda.get_device_name(envs.device) if envs.device.type == "cuda" else None
    return {
        "format_version": FORMAT_VERSION,
        "script": SCRIPT.stem,
        "source": describe_source(),
        "args": asdict(args) | {"run_dir": None, "resume": None},  # a run folder may be moved
        "versions": {"python": platform.python_version(), "torch": torch.__version__, "gymnasium": gym.__version__},
        "git_commit": None,
        "hardware": {"system": platform.platform(), "cpu": platform.processor(), "cores": usable_cores(), "gpu": gpu},
        "device": str(envs.device),
        "threads": torch.get_num_threads(),
        "backend": {"network": "torch", "envs": type(envs.vector).__module__.removeprefix("rightnet.")},
    }


# -------------------------------------------- The rest --------------------------------------------
def respell(argv: list[str]) -> list[str]:
    """Rewrite what people type (--cuda False, 1e7, 1,3, other names for a flag) into the forms that tyro takes."""
    kinds = {field.name.replace("_", "-"): str(field.type) for field in fields(Args)}
    words: list[str] = []
    flag = ""  # the latest
    for word in argv:
        if word.startswith("--"):
            flag, has_value, word = word[2:].partition("=")
            flag = flag.replace("_", "-")
            flag = ALIASES.get(flag, flag)
            words.append(f"--{flag}")
            if not has_value:
                continue
        kind = kinds.get(flag, "")
        if word == "-h":
            words.append(word)
        elif kind == "bool":
            words[-1] = f"--{flag}" if is_yes(flag, word) else f"--no-{flag}"
        elif kind.startswith(("int", "Count")) and re.fullmatch(r"-?[\d_]*\d(\.\d*)?(e\+?\d\d?)?", word, re.I):
            is_whole_float = re.search("[.eE]", word) and float(word).is_integer()
            words.append(str(int(float(word))) if is_whole_float else word)
        elif kind.startswith("tuple"):
            words += word.strip("[]()").replace(",", " ").split()
        elif words[-1:] == [f"--{flag}"]:
            words[-1] += f"={word}"  # so that a value may begin with a dash
        else:
            words.append(word)
    return words


def is_yes(flag: str, word: str) -> bool:
    yes = word.lower() in ("true", "yes", "on", "1")
    no = word.lower() in ("false", "no", "off", "0")
    require(yes or no, f"--{flag} {word} is not understood: give true or false")
    return yes


def parse_args(argv: list[str]) -> Args:
    """Flags override the defaults, which are the suite's preset or, with --resume, the run's own settings."""
    argv = respell(argv)
    flags = [word for word in argv if word not in ("-h", "--help")]
    first = tyro.cli(Args, args=flags)
    if first.resume is None:
        suite = find_task(first.gym_id)[1]
        first = tyro.cli(Args, args=flags, default=first.defaults(suite))  # a preset may switch on another
        return leave_open(tyro.cli(Args, args=argv, default=first.defaults(suite)), flags, suite)
    checkpoint = load_checkpoint(Path(first.resume))
    check_source(checkpoint, Path(first.resume))
    script = checkpoint["script"]
    require(script == SCRIPT.stem, f"--resume {first.resume} is a run of {script}.py: use that script")
    saved = saved_args(checkpoint)
    args = tyro.cli(Args, args=argv, default=saved)
    check_consent(Path(first.resume), asdict(args), given=asdict(first))
    step = assistant().step_to_return_to(args) or checkpoint["meters"]["global_step"]
    check_resumable(args, saved, step)
    return args


def leave_open(args: Args, flags: list[str], suite: str) -> Args:
    """This script has no defaults that wait for a look at the task."""
    return args


def saved_args(checkpoint: dict[str, Any]) -> Args:
    unknown = ", ".join(sorted(checkpoint["args"].keys() - {field.name for field in fields(Args)}))
    require(not unknown, f"the run has settings that this script lacks ({unknown}): use the script that made it")
    return Args(**checkpoint["args"])


def check_resumable(args: Args, saved: Args, step: float = math.inf) -> None:
    """A run has one set of settings. Only where it runs, what it records and how long it lasts may change."""
    free = {*MOVABLE, "resume", "eval_episodes"}
    if not saved.track:
        free |= {"wandb_project_name", "wandb_entity"}
    if args.total_timesteps >= min(step, saved.total_timesteps):
        free.add("total_timesteps")
    if args.run_dir and Path(args.run_dir).resolve() == Path(str(args.resume)).resolve():
        free.add("run_dir")
    for name, value in asdict(args).items():
        before = getattr(saved, name)
        problem = f"--{name.replace('_', '-')} {value} contradicts the run in {args.resume}, which has {before}"
        require(name in free or value == before, f"{problem}: drop the flag, or start a new run")


def is_finished(args: Args) -> bool:
    with suppress(OSError, ValueError, LookupError):
        folder = Path(str(args.resume))
        summary = json.loads((folder / "summary.json").read_text())
        config = json.loads((folder / "config.json").read_text())
        return summary["status"] == "finished" and config["args"]["total_timesteps"] == args.total_timesteps
    return False


def main(argv: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # on Windows, a pipe would refuse the γ of --help
    try:
        args = parse_args(sys.argv[1:] if argv is None else argv)
        if args.resume and (assistant().return_to_finished(args) or is_finished(args)):
            print(f"{args.resume} is finished. A larger --total-timesteps would extend it.")
        else:
            train(args)
    except UsageError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            sys.exit(f"error: cannot write ({error.strerror}): make room on the disk. The last checkpoint is unharmed.")
        raise


IS_SQUASHED = True


def bounds_for_step(envs: Any) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest actions to give `envs.step`: ±1 if that stretches them itself, and else the task's."""
    space = envs.action_space
    if envs.args.rescale_actions:
        return -np.ones(space.shape), np.ones(space.shape)
    problem = f"--no-rescale-actions would spread the policy over {space}, which has no end"
    require(bool(envs.ranges.radius.max() < 1e29), f"{problem}: drop the flag")
    return space.low, space.high


def check_args(args: Args) -> None:
    check_ranges(args)
    assistant().check_settings(args)
    require(bool(args.dataset_id), "there is no data to learn from: give --dataset-id; scripts/collect.py makes one")
    require(args.alpha > 0, f"--alpha {args.alpha} has no logarithm: give a small positive number")
    require(not args.norm_reward, "--norm-reward follows running episodes, and a dataset has none: drop the flag")
    if args.resume and load_checkpoint(Path(args.resume))["args"]["total_timesteps"] <= args.bc_iters:
        require(
            args.total_timesteps <= args.bc_iters,
            f"the run in {args.resume} only cloned, so it has no critics to go past --bc-iters {args.bc_iters} with: "
            "give at most that many --total-timesteps, or start a new run",
        )


def choose_reach(envs: Envs) -> None:
    """CQL plays nothing to learn from. Its data has chosen already."""


def settle_reach(actions: np.ndarray, args: Args, envs: Envs) -> None:
    """A range that is open, or wide and mostly unused, counts only as far as the data goes."""
    if args.resume:
        envs.set_reach(load_checkpoint(Path(args.resume))["envs"]["reach"])
    elif args.init_from:
        assistant().take_normalisers(envs)
    else:
        ranges = envs.ranges
        used = abs(actions - ranges.least).max(0)
        is_part = ranges.is_open | (ranges.is_wide & (used < ranges.radius / 3))
        envs.set_reach(np.where(is_part, np.where(used, used / 2, 1), np.inf).tolist())


def squashed_actions(episodes: list[dict[str, np.ndarray]], args: Args, envs: Envs) -> list[np.ndarray]:
    """Each episode's actions, moved from the task's units to [-1, 1]."""
    low, high = envs.ranges.low, envs.ranges.high
    logged = [episode["action"].reshape(-1, low.size) for episode in episodes]
    settle_reach(np.concatenate(logged), args, envs)
    middle, radius, bends = envs.units if args.rescale_actions else ((high + low) / 2, envs.ranges.radius, None)
    fixed = low == high
    rng = np.random.default_rng(args.seed)
    squashed = []
    for actions in logged:
        actions = (actions.clip(low, high) - middle) / np.where(fixed, 1, radius)
        if bends:
            shift, slope = bends
            actions = np.where(slope, (np.arcsinh(actions) - shift) / np.where(slope, slope, 1), actions)
        # Any number means the same in an entry that has one value. A constant would be cloned with infinite density.
        actions[:, fixed] = rng.uniform(-1, 1, actions[:, fixed].shape)
        squashed.append(actions.clip(-1, 1))
    if any((abs(actions - actions.clip(low, high)) > radius / 1000)[:, ~fixed].any() for actions in logged):
        print(f"warning: the dataset has actions beyond {envs.action_space}, which are clipped", file=sys.stderr)
    return squashed


Episode = dict[str, np.ndarray]


def open_dataset(dataset_id: str) -> Any:
    """Nothing is downloaded unasked."""
    try:
        import h5py  # noqa: F401
        import minari
    except ImportError:
        raise UsageError("--dataset-id needs Minari: pip install 'minari[hdf5]'") from None
    try:
        return minari.load_dataset(dataset_id)
    except FileNotFoundError:
        near = difflib.get_close_matches(dataset_id, minari.list_local_datasets(), n=1, cutoff=0.8)
        fix = f"`minari download {shlex.quote(dataset_id)}` fetches a published one, and scripts/collect.py makes one"
        hint = f" (did you mean {near[0]}?)" if near else ""
        raise UsageError(f"--dataset-id {dataset_id} is not on this machine{hint}: {fix}") from None
    except Exception as error:  # each kind of damage raises an error of its own
        raise UsageError(f"--dataset-id {dataset_id} cannot be read ({error}): fetch or collect it again") from None


def described_task(dataset: Any) -> dict[str, Any]:
    """The registration that the dataset is to be scored on, or else that it was made on; empty if it names none."""
    metadata = dataset.storage.metadata
    return json.loads(metadata.get("eval_env_spec") or metadata.get("env_spec") or "{}")


def task_settings(args: Args) -> dict[str, Any]:
    """The flags for the dataset's own task."""
    task = described_task(open_dataset(args.dataset_id))
    if not task:
        require(args.gym_id != Args.gym_id, f"--dataset-id {args.dataset_id} names no task: give --gym-id")
        return {}
    if args.gym_id.rpartition(":")[2] != task["id"]:
        return {"gym_id": task["id"].rpartition(":")[2]}  # only the user's own --gym-id may import a module
    spec = find_task(args.gym_id)[0]
    kwargs = {name: x for name, x in task["kwargs"].items() if name != "render_mode" and x != spec.kwargs.get(name)}
    limit = None if task["max_episode_steps"] == spec.max_episode_steps else task["max_episode_steps"]
    return {"gym_id": args.gym_id, "env_kwargs": json.dumps(kwargs), "max_episode_steps": limit}


def in_float32(space: Any) -> Any:
    """Logs are often float64 or whole numbers where their task is not."""
    if not isinstance(space, spaces.Box):
        return space
    return spaces.Box(space.low.clip(-1e30).astype(np.float32), space.high.clip(max=1e30).astype(np.float32))


def check_match(dataset: Any, args: Args, envs: Envs) -> None:
    def layout(space: Any) -> Any:
        if isinstance(space, (spaces.Dict, spaces.Tuple)):
            parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            return {key: layout(part) for key, part in parts}
        return space.shape if isinstance(space, spaces.Box) else space

    ours = find_task(args.gym_id)[0]
    made_for = described_task(dataset).get("id", ours.id)
    for what, theirs, wanted in (
        ("is for", gym.envs.registration.parse_env_id(made_for)[1], ours.name),
        ("observes", layout(dataset.observation_space), layout(envs.observer.space)),
        ("acts in", in_float32(dataset.action_space), in_float32(envs.action_space)),
    ):
        require(
            theirs == wanted,
            f"--dataset-id {args.dataset_id} does not match --gym-id {args.gym_id}, for it {what} {theirs}, not "
            f"{wanted}: give the task and the --env-kwargs that it was made with, or neither",
        )
    if made_for == ours.id and (task := described_task(dataset)):
        given = ours.kwargs | json.loads(args.env_kwargs)
        unset = {"render_mode": None}
        if (made_with := task["kwargs"] | unset) != json.loads(json.dumps(given | unset, default=str)):
            print(f"warning: the dataset's task had other --env-kwargs than scoring: {made_with}", file=sys.stderr)
    if wrappers := [wrapper["name"] for wrapper in described_task(dataset).get("additional_wrappers", [])]:
        print(f"warning: the dataset's task had {', '.join(wrappers)}, and scoring does without", file=sys.stderr)


def check_episode(parts: Episode, flag: str, number: int, allows_inf: bool) -> None:
    lengths = {name: len(x) for name, x in parts.items()}
    require(
        {length - (name == "observation") for name, length in lengths.items()} == {max(1, lengths["reward"])},
        f"{flag} has the lengths {lengths} in episode {number}: it needs T + 1 observations, and T ≥ 1 of the rest",
    )
    for name, x in parts.items():
        is_broken = np.isnan(x) if allows_inf and name == "observation" else ~np.isfinite(x)
        if is_broken.any():
            step = np.argwhere(is_broken)[0, 0]
            raise UsageError(f"{flag} has a non-finite {name} in episode {number}, at step {step}: mend or drop that")


def read_episodes(args: Args, envs: Envs) -> list[Episode]:
    """Each episode's T + 1 observations, as masked vectors, and its T actions, rewards and terminations."""
    dataset = open_dataset(args.dataset_id)
    episodes = []
    check_match(dataset, args, envs)
    try:
        for episode in dataset.iterate_episodes():
            obs = envs.observer.split(episode.observations)["vector"]
            obs[:, args.masked_indices] = 0
            terminal = np.asarray(episode.terminations, bool)
            rewards = np.asarray(episode.rewards, float).ravel()
            parts = {"observation": obs, "action": episode.actions, "reward": rewards, "terminal": terminal}
            check_episode(
                parts, f"--dataset-id {args.dataset_id}", episode.id, envs.observer.allows_inf and args.norm_obs
            )
            episodes.append(parts)
    except (OSError, KeyError) as error:
        raise UsageError(f"--dataset-id {args.dataset_id} is damaged ({error}): fetch or collect it again") from None
    require(bool(episodes), f"--dataset-id {args.dataset_id} is empty: choose another")
    return episodes


def read_transitions(args: Args, envs: Envs) -> tuple[Batch, float]:
    """The dataset as the agent would have met it, and its mean return. Fixes the normaliser."""
    episodes = read_episodes(args, envs)
    data_return = float(np.mean([episode["reward"].sum() for episode in episodes]))
    if args.clip_rewards:
        for episode in episodes:
            episode["reward"] = np.sign(episode["reward"])
    seen = [obs.astype(np.float32) for obs in seen_in(episodes, args, envs)]
    columns = (
        np.concatenate([obs[:-1] for obs in seen]),
        np.concatenate(squashed_actions(episodes, args, envs)),
        learned_rewards(episodes, args),
        args.gamma * ~np.concatenate([episode["terminal"] for episode in episodes]),
        np.concatenate([obs[1:] for obs in seen]),
    )
    return Batch(*(torch.as_tensor(x, dtype=torch.float32).to(envs.device) for x in columns)), data_return


def seen_in(episodes: list[Episode], args: Args, envs: Envs) -> Iterator[np.ndarray]:
    """Each episode's T + 1 inputs of the network, as the Observer makes them in play, by the data's statistics."""
    observer: Any = envs.observer
    if args.init_from:  # the weights go with the other run's statistics
        assistant().take_normalisers(envs)
    elif args.norm_obs:
        observer.stats.update(np.concatenate([episode["observation"] for episode in episodes]))
        observer.last_stats.update(np.concatenate([last_steps(episode, args) for episode in episodes]))
    observer.frozen = True
    for episode in episodes:
        last = standardise(observer.last_stats, last_steps(episode, args), args.norm_obs)
        last = np.pad(last, ((1, 0), (0, 0)))  # nothing has led to the first observation
        obs = np.hstack([standardise(observer.stats, episode["observation"], args.norm_obs), last])
        padded = np.pad(obs, ((args.frame_stack - 1, 0), (0, 0)))
        yield np.hstack([padded[k : k + len(obs)] for k in range(args.frame_stack)])


def last_steps(episode: Episode, args: Args) -> np.ndarray:
    """What --observe-action and --observe-reward show after each of the T steps. Without them it has no columns."""
    steps = len(episode["reward"])
    shown = [np.zeros((steps, 0))]
    if args.observe_action:
        shown.append(episode["action"].reshape(steps, -1))
    if args.observe_reward:
        shown.append(episode["reward"])
    return np.column_stack(shown)


def learned_rewards(episodes: list[Episode], args: Args) -> np.ndarray:
    """All the rewards, without their constant part, and in the unit that a replay's would have: Σ r² / Σ |r|."""
    rewards = np.concatenate([episode["reward"] for episode in episodes])
    rewards = rewards - constant_reward(rewards, episodes, args)
    capped = Ceiling().cap(rewards)
    if not args.rescale_rewards or not capped.any():
        return rewards
    unit = np.square(capped).sum() / abs(capped).sum()
    return np.clip(rewards / unit, -100, 100)


def constant_reward(rewards: np.ndarray, episodes: list[Episode], args: Args) -> float:
    """The mean reward, if it dwarfs their spread and no episode's end depends on the actions; otherwise 0."""
    ends = [len(episode["reward"]) for episode in episodes if episode["terminal"].any()]
    outlasts = [len(episode["reward"]) - episode["terminal"].any() >= min(ends, default=np.inf) for episode in episodes]
    mean, spread = mean_and_spread(rewards)
    matters = spread > 0 if args.rescale_rewards else abs(mean) > 10
    if not args.centre_rewards or any(outlasts) or abs(mean) <= 5 * spread or not matters:
        return 0.0
    print(f"The dataset's rewards are learned without their constant part, {mean:.6g}.", file=sys.stderr)
    return mean


LONGEST_EPISODE = 30_000  # the steps to wait for the end of an episode that has no time limit


def has_time_limit(args: Args) -> bool:
    return bool(args.max_episode_steps or find_task(args.gym_id)[0].max_episode_steps)


def check_episodes_end(args: Args) -> None:
    """Before anything is learned, see that a task without a time limit ends an episode of random play."""
    if has_time_limit(args) or args.resume:
        return
    envs = Envs(replace(args, num_envs=1), torch.device("cpu"))
    with closing(envs.vector) as vector:
        vector.reset(seed=0)
        vector.action_space.seed(0)
        for _ in range(LONGEST_EPISODE):
            _, _, terminated, truncated, _ = vector.step(vector.action_space.sample())
            if terminated[0] or truncated[0]:
                return
    raise UsageError(
        f"--gym-id {args.gym_id} has no time limit, and an episode of random play had not ended after "
        f"{LONGEST_EPISODE:,} steps, so the agent could not be scored: give --max-episode-steps"
    )


def steps_of_a_score(args: Args) -> Iterator[int]:
    """Counts the steps of a scoring. Without a time limit they run out, as a good policy may avoid every end."""
    yield from itertools.count() if has_time_limit(args) else range(LONGEST_EPISODE)
    problem = f"an episode had not ended after {LONGEST_EPISODE:,} steps, so there is no score this time"
    print(f"warning: {problem}: start a run with --max-episode-steps", file=sys.stderr)


def first_episodes(ended: dict[str, list[float]], enders: list[int]) -> dict[str, list[float]]:
    """The totals of each environment's first episode. Were the later ones to count, short ones would count more often.

    `enders` holds the environment of each episode in `ended`. A measure that only some episodes report is kept whole.
    """
    firsts = [enders.index(env) for env in sorted(set(enders))]
    return {tag: [x[i] for i in firsts] if len(x) == len(enders) else x for tag, x in ended.items()}


class Progress:
    """Walks through the run's budget, `stride` steps at a time, and logs the mean of what was recorded on the way."""

    def __init__(self, run: Run, stride: int) -> None:
        self.run = run
        self.stride = stride
        self.step = run.meters.global_step
        self.log_now = False
        self.recorded: dict[str, list[Any]] = {}

    def record(self, stats: dict[str, Any]) -> None:
        for tag, value in stats.items():
            self.recorded.setdefault(tag, []).append(value)

    def __iter__(self) -> Iterator[int]:
        """The steps that have been taken before each stride."""
        run = self.run
        interval = self.run.args.log_interval
        last = run.args.total_timesteps // self.stride * self.stride
        while (before := self.step) < last:
            yield before
            self.step += self.stride
            due = self.log_now or self.step // interval > before // interval or self.step == last
            if due or run.stop_signal or run.save_is_due():
                self.log()

    def log(self) -> None:
        """Like Run.log, this also saves, or stops the run, if that is due."""
        means = {tag: sum(values) / len(values) for tag, values in self.recorded.items()}
        self.recorded = {}
        self.log_now = False
        self.run.log(self.step - self.run.meters.global_step, means)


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


if __name__ == "__main__":
    main()
