"""Soft actor-critic (SAC), for continuous actions.

    python sac.py --gym-id Pendulum-v1
    python sac.py --gym-id HalfCheetah-v5

SAC seeks the most reward plus α times the policy's entropy, and learns from a replay of past
transitions. Two critics regress on the same soft target. It takes the lower of their slowly moving
copies Q⁻, so that errors do not add up to optimism. The actor climbs the lower critic through its
own samples, and α rises while the entropy is too low:

    critics   ½ (Qᵢ(s, a) - y)²,    y = r + γ (minᵢ Q⁻ᵢ(s', a') - α log π(a' | s')),    a' ~ π(s')
    actor     α log π(ã | s) - minᵢ Qᵢ(s, ã),    ã = tanh(μ(s) + σ(s) ε)
    α         -log α (log π(ã | s) + target entropy)

Actions lie in [-1, 1] everywhere but on their way to the environment.

`Args` is `Settings` plus the flags of every script, such as --seed. It and the other names that
the lesson does not define (`Envs`, `Run`, ...) are in the plumbing, below the lesson.

Papers: arXiv 1801.01290, and 1812.05905 for this version, which has no value network and learns α.
Shapes: B environments or transitions, O entries of an observation, A entries of an action.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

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
    norm_reward: bool = False  # divide rewards by the running deviation of the discounted return
    log_interval: Count = 1000  # steps between rows of metrics
    save_interval: Count = 25_000  # updates between checkpoints; also one every five minutes


@dataclass
class Settings(SACSettings):
    """Train SAC. The defaults follow --gym-id: give it before --help to see a task's."""

    gym_id: str = "Pendulum-v1"  # the task (also --env-id); your own is my_module:MyEnv-v0
    total_timesteps: Count = 100_000  # environment steps, in whole multiples of --num-envs
    num_envs: Count = 1  # environments stepped together; the periods below count all their steps
    buffer_size: Count = 1_000_000  # transitions in the replay
    learning_starts: int = 1000  # steps of random play before the first update
    train_frequency: Count = 1  # steps for each update
    norm_obs: bool = False  # standardise the observation vector by its running statistics
    save_replay: bool = True  # keep the replay in the checkpoint, for a resumed run

    def defaults(self, suite: str) -> Args:
        """The settings that this command line starts from."""
        if suite == "mujoco":
            return Args(total_timesteps=1_000_000, learning_starts=10_000)
        return Args()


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
        require(
            isinstance(space, spaces.Box) and has_bounds(space),
            f"--gym-id {args.gym_id} acts in {space}, not in a Box with finite bounds: use ppo.py",
        )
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


# --------------------------------------------- Replay ---------------------------------------------


class Batch(NamedTuple):
    """Transitions, for which the target is rewards + discounts × the value of next_obs."""

    obs: Tensor
    actions: Tensor
    rewards: Tensor
    discounts: Tensor  # γ, or 0 if the episode terminated; a time limit is no termination
    next_obs: Tensor

    def as_rows(self) -> Tensor:
        """[B, 2 O + A + 2], from which one call draws a batch."""
        return torch.column_stack(self)


def draw(rows: Tensor, count: int, obs_size: int) -> Batch:
    """Random rows of Batch.as_rows."""
    drawn = rows.index_select(0, torch.randint(len(rows), (count,), device=rows.device))
    action_size = rows.shape[1] - 2 * obs_size - 2
    widths = [obs_size, action_size, 1, 1, obs_size]
    obs, actions, rewards, discounts, next_obs = drawn.split(widths, 1)
    return Batch(obs, actions, rewards[:, 0], discounts[:, 0], next_obs)


class Replay:
    """A ring of the latest transitions."""

    def __init__(self, args: Args, envs: Envs) -> None:
        self.args = args
        self.obs_size = envs.shapes.get("vector", (0,))[0]
        self.written = 0  # transitions so far
        width = 2 * self.obs_size + math.prod(envs.action_space.shape) + 2
        copies = 3 if args.save_replay else 1  # a save holds two more
        check_memory(args, 4 * width * copies)
        try:
            self.rows = torch.empty(args.buffer_size, width, device=envs.device)
        except torch.OutOfMemoryError:
            problem = f"--buffer-size {args.buffer_size} does not fit on {envs.device}"
            raise UsageError(f"{problem}: give less") from None

    def add(self, batch: Batch) -> None:
        numbers = torch.arange(self.written, self.written + len(batch.obs), device=self.rows.device)
        self.rows[numbers % len(self.rows)] = batch.as_rows()
        self.written += len(numbers)

    def correct_rewards(self, each: float, at_an_end: float) -> None:
        """Add `each` to every reward, and `at_an_end` as well where the episode terminated."""
        rewards, discounts = self.rows[: self.written, -self.obs_size - 2 : -self.obs_size].T
        rewards += each + at_an_end * (discounts == 0)

    def sample(self) -> Batch:
        return draw(self.rows[: self.written], self.args.batch_size, self.obs_size)

    def state_dict(self) -> dict[str, Any]:
        written = self.written if self.args.save_replay else 0
        return {"rows": self.rows[:written].to("cpu", copy=True), "written": written}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """If no replay was saved, the run fills an empty one for --learning-starts steps."""
        self.written = saved["written"]
        self.rows[: self.written] = saved["rows"]


# -------------------------------------------- Learning --------------------------------------------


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


def learn(agent: Agent, target: Critics, optimizers: dict[str, Any], batch: Batch, args: Args) -> Tensors:
    """One update. Returns its diagnostics."""
    targets = soft_targets(agent, target, batch, agent.log_alpha.detach().exp())
    loss, critic_stats = critic_loss(agent(batch.obs, batch.actions), targets)
    improve(optimizers["critic_optimizer"], loss)
    loss, actor_stats = actor_loss(agent, batch.obs, args.autotune)
    improve(optimizers["actor_optimizer"], loss)
    follow(target, agent.critics, args.tau)
    return critic_stats | actor_stats


@torch.no_grad()
def play(agent: Agent, envs: Envs, args: Args, step: int, meters: Meters) -> Batch:
    """Step every environment once."""
    obs = envs.obs["vector"]
    if step < args.learning_starts:
        actions = obs.new_empty(len(obs), len(agent.low)).uniform_(-1, 1)
    else:
        with meters.acting:
            mean, log_std = agent.actor(obs)
            actions = (mean + log_std.exp() * torch.randn_like(mean)).tanh()
    rewards, done, cut_off, final_obs = envs.step(agent.stretch(actions))
    next_obs = envs.obs["vector"]
    if final_obs is not None:  # where a time limit struck, envs.obs is already the next episode's
        next_obs = torch.where(cut_off[:, None], final_obs["vector"], next_obs)
    terminated = done & ~cut_off
    return Batch(obs, actions, rewards, args.gamma * ~terminated, next_obs)


def train(args: Args) -> dict[str, Any]:
    """Run SAC, and return the run's summary."""
    check_args(args)
    envs = set_up(args)
    agent = Agent(args, envs).to(envs.device)
    target = copy.deepcopy(agent.critics).requires_grad_(False)
    optimizers = make_optimizers(agent, args)
    replay = Replay(args, envs)
    backend = speed_up(agent, args, "torch")
    update = getattr(agent, "shortcut", learn)  # a faster equal, while this lesson is unedited
    with Run(args, envs, agent, backend, target=target, replay=replay, **optimizers) as run:
        progress = Progress(run, args.num_envs)
        for step in progress:
            batch = play(agent, envs, args, step, run.meters)
            if corrections := reward_corrections(envs):  # their constant part is now known better
                replay.correct_rewards(*corrections)
            replay.add(batch)
            if replay.written > args.learning_starts:
                after = step + args.num_envs
                updates_due = after // args.train_frequency - step // args.train_frequency
                for _ in range(updates_due):
                    with run.meters.updating:
                        progress.record(update(agent, target, optimizers, replay.sample(), args))
            progress.record({"charts/learning_rate": args.learning_rate})
    return run.summary


# The algorithm ends here. The rest is plumbing, which rightnet's scripts/sync.py copies from plumbing/.

import hashlib
import importlib
import io
import json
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
from contextlib import ExitStack, suppress
from dataclasses import asdict, fields
from datetime import datetime
from pathlib import Path
from shutil import copytree, ignore_patterns
from types import ModuleType
from typing import Literal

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
STOCK_DIGEST = "707ac77ac6f7a4c4"  # this script's digest as scripts/sync.py left it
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
class SACArgs(SACSettings, CommonArgs):
    __doc__ = SACSettings.__doc__


@dataclass
class Args(Settings, SACArgs):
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


def has_bounds(space: gym.Space) -> bool:
    """Whether this is a Box with finite bounds. Many tasks write the largest float where they mean no bound."""
    return isinstance(space, spaces.Box) and bool(np.all(space.low > -1e30) and np.all(space.high < 1e30))


def bounds_for_step(envs: Any) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest actions to give `envs.step`: ±1 if that stretches them itself, and else the task's."""
    space = envs.action_space
    if envs.args.rescale_actions:
        return -np.ones(space.shape), np.ones(space.shape)
    return space.low, space.high


def check_args(args: Args) -> None:
    check_ranges(args)
    diagnose("check_size", args)
    for flag, value in (("total-timesteps", args.total_timesteps), ("buffer-size", args.buffer_size)):
        require(value >= args.num_envs, f"--{flag} {value} is less than --num-envs {args.num_envs}: give more")
    require(args.alpha > 0, f"--alpha {args.alpha} has no logarithm: give a small positive number")
    if args.learning_starts >= args.total_timesteps:
        print(f"warning: nothing is learned before --learning-starts {args.learning_starts}: lower it", file=sys.stderr)


def check_memory(args: Any, frame_bytes: int) -> None:
    diagnose("check_replay_size", args, frame_bytes)


class FeatureStats(RunningStats):
    age = 0  # in observations, of which a step counts at most 10; the run is `early` until 1,000

    def update(self, batch: np.ndarray) -> None:
        """Also note each feature's lowest and highest value, both `early` in the run and `ever`."""
        super().update(batch)
        values: np.ndarray = np.concatenate([batch, self.ever]) if self.age else batch
        self.ever: np.ndarray = np.array([values.min(0), values.max(0)], float)
        if self.age < 1000:
            self.early, self.age = self.ever, min(self.age + min(len(batch), 10), 1000)


def standardise(stats: FeatureStats, x: np.ndarray, wanted: bool) -> np.ndarray:
    """Unless it is wanted, rescale only a feature whose early range is very wide, very narrow or far from 0."""
    if wanted:
        return stats.scale(x - stats.mean)
    early, ever = (stats.early, stats.ever) if stats.age else np.zeros((2, 2, *stats.mean.shape))
    middle, radius = early.sum(0) / 2, (early[1] - early[0]).max(stats.pooled) / 2
    reach = abs(ever - middle).max(0).max(stats.pooled)
    near = (abs(middle) <= radius + 2) & (radius <= (32 if middle.ndim == 1 else 4))  # MuJoCo's speeds reach 30
    plain = near & (radius > 0.05 * (stats.age / 1000) ** 2)  # at first, any range is narrow
    limit = np.where(plain, 100, 4)  # the unit grows only to keep later values within this
    unit = np.maximum(np.where(plain, 1, np.where(radius, radius, np.minimum(reach, 1))), reach / limit)
    return near * middle + ((x - middle) / np.where(unit, unit, 1)).clip(-2 * limit, 2 * limit)


class Progress:
    """Walks through the run's budget, `stride` steps at a time, and logs the mean of what was recorded on the way."""

    def __init__(self, run: Run, stride: int) -> None:
        self.run, self.stride, self.step, self.log_now = run, stride, run.meters.global_step, False
        self.recorded: dict[str, list[Any]] = {}

    def record(self, stats: dict[str, Any]) -> None:
        for tag, value in stats.items():
            self.recorded.setdefault(tag, []).append(value)

    def __iter__(self) -> Iterator[int]:
        """The steps that have been taken before each stride."""
        run, interval = self.run, self.run.args.log_interval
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
        self.recorded, self.log_now = {}, False
        self.run.log(self.step - self.run.meters.global_step, means)


def reward_corrections(envs: Any) -> tuple[float, float] | None:
    """What `centre`'s last step adds to each reward stored before it, and on top to each that terminated an episode."""
    known = envs.centring
    taken = [known["offset"], known["bonus"]]
    before, known["taken"] = known.get("taken", [0.0, 0.0]), taken
    if before == taken or envs.args.norm_reward:  # scaled rewards have no fixed unit
        return None
    return before[0] - taken[0], before[1] - taken[1]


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
