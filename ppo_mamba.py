"""PPO with Mamba or Mamba-2, selective state-space models, as its memory.

    python ppo_mamba.py --gym-id CartPole-v1 --masked-indices 1,3
    python ppo_mamba.py --gym-id ALE/Breakout-v5 --mamba-version v2

Each channel of a state-space model keeps a small state h that fades, is written to and is read:

    h ← exp(Δ A) ⊙ h + Δ B x,    y = C · h + D x

It is selective because the step Δ, the write B and the read C depend on the input: a small Δ holds the state, and a
large one overwrites it. Mamba has a rate A for every channel and state. Mamba-2 has one for a whole head of channels,
which turns the recurrence into matrix products. Both keep mamba-ssm's parameter names and shapes.

PPO itself is explained in ppo.py. Memory changes two things. A minibatch is a few environments' whole rollouts, in
order. And training replays them from the state that the rollout began with, forgetting wherever an episode began, so
that it starts from the very policy that acted; `losses/logprob_drift` checks this at every update. The state carries
over from one rollout to the next, but no gradient does.

Papers: PPO, arXiv 1707.06347. Mamba, arXiv 2312.00752. Mamba-2, arXiv 2405.21060.
Shapes: B environments, T steps, D features, E channels (D × --expand), N states (--d-state), K taps (--d-conv),
H heads of P channels, Q steps in a chunk. In square brackets B and D are these sizes; elsewhere, the papers' symbols.
"""

from __future__ import annotations

import difflib
import errno
import importlib
import importlib.metadata
import io
import json
import math
import os
import platform
import random
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from ctypes.util import find_library
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from gymnasium import spaces
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from tqdm import tqdm

Tensors = dict[str, Tensor]  # an observation's parts, or a core's state, each with the environments first
Count = int  # a setting that must be at least 1; no other may be negative
Fraction = float  # a setting that must be at most 1
Signed = float  # a setting that may be negative

# ---------------------------------------------------- Arguments ----------------------------------------------------


@dataclass
class CommonArgs:
    """The settings of every rightnet script."""

    gym_id: str = "CartPole-v1"  # the task (also --env-id); your own is my_module:MyEnv-v0
    seed: int = 1  # fixes the whole run, unless it has actors on Ray
    exp_name: str = Path(__file__).stem  # names the run
    cuda: bool = True  # --no-cuda keeps the run on the CPU
    device: str = "auto"  # auto (CUDA, else MPS, else the CPU), cpu, mps, cuda or cuda:N
    threads: Count | None = None  # CPU threads; by default one for vectors and up to eight for images
    compile: bool = False  # run the network through torch.compile, which takes a minute or so to start
    torch_deterministic: bool = True  # keep cuDNN to its repeatable kernels
    run_dir: str | None = None  # a new folder for the run; by default one under runs/
    resume: str | None = None  # the folder of a run to go on with; needs no other flag
    save_model: bool = True  # write checkpoint.pt, which resuming and evaluating need
    track: bool = False  # mirror the metrics to Weights & Biases
    wandb_project_name: str = "rightnet"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    capture_video: bool = False  # record the policy a few times, into videos/ in the run folder

    env_kwargs: str = "{}"  # a JSON object of keyword arguments for the environment
    env_backend: Literal["auto", "python"] = "auto"  # auto takes a faster simulator where fast/ has an exact one
    max_episode_steps: Count | None = None  # replaces the task's time limit
    frame_stack: Count = 1  # how many of the latest observations the agent sees (also --obs-stack)
    masked_indices: tuple[int, ...] = ()  # entries of the observation vector to hide, such as 1,3
    norm_obs: bool = True  # standardise each entry of the observation vector by its running statistics
    norm_images: bool = False  # subtract each pixel's running mean, which leaves what moves, and scale that up
    norm_reward: bool = True  # divide rewards by the running deviation of the discounted return
    clip_rewards: bool = False  # learn from the sign of each reward
    sticky_actions: Fraction | None = None  # Atari: the chance that a frame keeps the last action; by default the id's
    noop_max: int = 30  # Atari: a game begins with a random number of idle frames, fewer than this
    episodic_life: bool = True  # Atari: for learning, a lost life ends the episode
    agent_view_size: Count | None = None  # MiniGrid: the side of the agent's view, odd and at least 3
    minigrid_obs: Literal["symbolic", "pixels"] = "symbolic"  # MiniGrid: one-hot cells, or 84×84 pixels


@dataclass
class PPOArgs(CommonArgs):
    """PPO's settings, which are the same for every architecture. PRESETS adapts them to the task's suite."""

    total_timesteps: Count = 500_000  # environment steps, rounded down to whole rollouts
    num_envs: Count = 16  # environments that are stepped together
    num_steps: Count = 128  # steps of each environment in a rollout
    num_minibatches: Count = 4  # gradient steps in an epoch
    update_epochs: Count = 4  # passes over each rollout
    learning_rate: float = 1e-3  # Adam's rate at the start
    anneal_lr: bool = True  # move the rate linearly to --final-lr
    final_lr: float = 0.0  # the rate at the end
    gamma: Fraction = 0.99  # the discount γ
    gae: bool = True  # use generalised advantage estimation; without it λ = 1
    gae_lambda: Fraction = 0.95  # its λ
    norm_adv: bool = True  # standardise the advantages of each minibatch
    clip_coef: float = 0.2  # the clipping range ε
    clip_vloss: bool = True  # clip the change of the value by ε too
    ent_coef: float = 0.01  # the weight of the entropy bonus at the start (also --init-ent-coef)
    final_ent_coef: float | None = None  # its weight at the end; by default it is constant
    vf_coef: float = 0.5  # the weight of the value loss
    max_grad_norm: float = 0.5  # clip the gradient to this norm; 0 turns clipping off
    target_kl: float | None = None  # stop an update after an epoch that ends beyond this KL divergence
    hidden_dim: Count = 64  # the width of the encoder and the heads
    init_log_std: Signed | None = None  # Box actions: the log of the policy's deviation at the start; by default 0
    save_interval: Count = 50  # updates between checkpoints; there is also one every five minutes

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    def defaults(self, suite: str) -> Args:
        """The settings that this command line starts from."""
        return Args(**PRESETS.get(suite, {}))


PRESETS: dict[str, dict[str, Any]] = {
    "atari": {
        "total_timesteps": 10_000_000,
        "num_minibatches": 8,
        "learning_rate": 2.5e-4,
        "clip_coef": 0.1,
        "hidden_dim": 512,
        "norm_reward": False,
        "clip_rewards": True,
    },
    "mujoco": {"total_timesteps": 1_000_000, "num_steps": 64, "ent_coef": 0.0, "init_log_std": -0.7},
    "minigrid": {
        "total_timesteps": 2_000_000,
        "num_envs": 64,
        "num_steps": 64,
        "learning_rate": 3e-3,
        "ent_coef": 0.02,
    },
    "vizdoom": {"num_steps": 32, "learning_rate": 4e-4, "hidden_dim": 128, "norm_images": True},
}


@dataclass
class Args(PPOArgs):
    """Train PPO with Mamba or Mamba-2. The defaults follow --gym-id: give it before --help to see a task's."""

    mamba_version: Literal["v1", "v2"] = "v1"  # Mamba or Mamba-2
    d_state: Count = 16  # N, the states of each channel
    d_conv: Count = 4  # K, the steps that the convolution sees
    expand: Count = 2  # channels for each feature of --hidden-dim
    mamba_lr: float | None = None  # the core's own starting rate, annealed in proportion; by default --learning-rate
    dt_init: Literal["random", "constant"] = "random"  # v1: how the weights that compute Δ start
    dt_scale: float = 1.0  # v1: and their scale
    scan: Literal["auto", "torch", "numba", "triton", "mamba-ssm"] = "auto"  # the scan's backend; torch is this file's


ALIASES = {"env-id": "gym-id", "obs-stack": "frame-stack", "init-ent-coef": "ent-coef"}

# ------------------------------------------------------- Core -------------------------------------------------------


def selective_scan(
    x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, h: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    """Mamba's recurrence, by its definition. x and Δ are [B, T, E], A is [N, E], B and C are [B, T, N], h is [B, N, E].

    Returns y [B, T, E] and the last h. On the CPU, fast/scan_numba.py computes the same in one fused kernel.
    """
    ys = []
    for x_t, delta_t, B_t, C_t, start in zip(*(tensor.unbind(1) for tensor in (x, delta, B, C, starts))):
        h = h * ~start[:, None, None]
        h = torch.exp(delta_t[:, None] * A) * h + B_t[..., None] * (delta_t * x_t)[:, None]
        ys.append((C_t[:, None] @ h).squeeze(1))
    return torch.stack(ys, 1), h


def chunked_scan(
    x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, h: Tensor, starts: Tensor, chunk: int = 32
) -> tuple[Tensor, Tensor]:
    """Mamba-2's recurrence, a chunk at a time. x is [B, T, H, P], Δ is [B, T, H], A is [H], h is [B, H, N, P].

    Unrolled, yₜ = Σₛ (Cₜ · Bₛ) decay(s → t) Δₛ xₛ: attention, with a decay in place of the softmax. Only the state
    crosses from one chunk to the next, so the cost is linear in T. A decay across an episode's start is 0.
    """
    length, written = x.shape[1], delta[..., None] * x
    if length == 1:  # acting: the recurrence itself
        h = (torch.exp(delta * A)[:, 0] * ~starts)[..., None, None] * h + B[..., None] * written[:, 0, :, None]
        return (C[:, None] @ h).transpose(1, 2), h
    written, rates = (into_chunks(tensor, chunk).transpose(2, 3) for tensor in (written, delta * A))  # [B, ·, H, Q, ..]
    B, C, starts = (into_chunks(tensor, chunk)[:, :, None] for tensor in (B, C, starts))  # [B, ·, 1, Q, ..]
    episode = starts.cumsum(-1)
    linked = (episode[..., :, None] == episode[..., None, :]).tril()  # [t, s]: s is no later than t, in t's episode
    decay = (rates[..., None] * linked.tril(-1)).cumsum(-2).exp() * linked  # exp of the rates' sum over s+1 .. t
    from_start = (rates.cumsum(-1).exp() * (episode == 0))[..., None]  # the decay of the state that enters the chunk

    added = B.mT @ (decay[..., -1, :, None] * written)  # what each chunk adds to the state, [B, ·, H, N, P]
    entering = []
    for kept, new in zip(from_start[..., -1:, :].unbind(1), added.unbind(1)):
        entering.append(h)
        h = kept * h + new
    y = (C @ B.mT * decay) @ written + from_start * (C @ torch.stack(entering, 1))
    return y.transpose(2, 3).flatten(1, 2)[:, :length], h


def into_chunks(x: Tensor, size: int) -> Tensor:
    """[B, T, ...] → [B, chunks, size, ...]. The zeros that fill the last chunk neither decay the state nor write."""
    if missing := -x.shape[1] % size:
        x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, missing))
    return x.unflatten(1, (-1, size))


def causal_conv(conv: Any, x: Tensor, past: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """SiLU of each channel of x [B, T, E], convolved over its episode's last K steps. `past` is the K - 1 before x."""
    length, taps = x.shape[1], conv.weight[:, 0].T.contiguous()  # [K, E]
    x = torch.cat([past, x], 1)
    episode = F.pad(starts.cumsum(1), (len(taps) - 1, 0))[..., None]
    y = conv.bias
    for k, tap in enumerate(taps):
        y = torch.addcmul(y, x[:, k : k + length] * (episode[:, k : k + length] == episode[:, -length:]), tap)
    return F.silu(y), x[:, length:] * (episode[:, length:] == episode[:, -1:])


def pick_kernels(args: Args, scan: Any) -> tuple[Any, Any, str]:
    """The convolution, the scan and a name for them: those above, or fast/'s once it has checked them against those."""
    if not (scans := import_companion("fast.scans")):
        require(args.scan in ("auto", "torch"), f"--scan {args.scan} needs rightnet's fast/ folder: use --scan torch")
        return causal_conv, scan, "torch"
    device = pick_device(args)
    try:
        scan, backend = scans.pick(args.scan, args.mamba_version, device, scan)
    except ValueError as error:
        raise UsageError(str(error)) from None
    kernel = import_companion("fast.conv_numba") if device.type == "cpu" and args.scan != "torch" else None
    return kernel.pick(causal_conv) if kernel else causal_conv, scan, backend


def initial_delta_bias(size: int) -> nn.Parameter:
    """Start Δ = softplus(bias) log-uniformly between 0.001 and 0.1, for a spread of long and short memories."""
    delta = torch.empty(size).uniform_(math.log(0.001), math.log(0.1)).exp()
    return nn.Parameter(delta.expm1().log())


class Mamba(nn.Module):
    """Mamba's mixer: widen, convolve, scan, gate, narrow."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        D, E, N, rank = args.hidden_dim, args.hidden_dim * args.expand, args.d_state, math.ceil(args.hidden_dim / 16)
        self.in_proj = nn.Linear(D, 2 * E, bias=False)
        self.conv1d = nn.Conv1d(E, E, args.d_conv, groups=E)
        self.x_proj = nn.Linear(E, rank + 2 * N, bias=False)
        self.dt_proj = nn.Linear(rank, E)
        bound = args.dt_scale / math.sqrt(rank)
        if args.dt_init == "random":
            nn.init.uniform_(self.dt_proj.weight, -bound, bound)
        else:
            nn.init.constant_(self.dt_proj.weight, bound)
        self.dt_proj.bias = initial_delta_bias(E)
        self.A_log = nn.Parameter(torch.arange(1.0, N + 1).log().repeat(E, 1))
        self.D = nn.Parameter(torch.ones(E))
        self.out_proj = nn.Linear(E, D, bias=False)
        self.sizes, self.shapes = [rank, N, N], {"conv": (args.d_conv - 1, E), "ssm": (N, E)}
        self.conv, self.scan, self.backend = pick_kernels(args, selective_scan)

    def forward(self, u: Tensor, state: Tensors, starts: Tensor) -> tuple[Tensor, Tensors]:
        x, gate = self.in_proj(u).chunk(2, -1)  # [B, T, E] each
        x, past = self.conv(self.conv1d, x, state["conv"], starts)
        delta, B, C = self.x_proj(x).split(self.sizes, -1)
        y, h = self.scan(x, F.softplus(self.dt_proj(delta)), -self.A_log.exp().T, B, C, state["ssm"], starts)
        return self.out_proj((y + self.D * x) * F.silu(gate)), {"conv": past, "ssm": h}


class Mamba2(nn.Module):
    """Mamba-2's mixer. One projection gives x, B, C, Δ and the gate, and a norm follows the gate."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        D, E, N = args.hidden_dim, args.hidden_dim * args.expand, args.d_state
        divisors = [size for size in range(1, E + 1) if E % size == 0]
        P = min(divisors, key=lambda size: abs(math.log(size / 64)))  # as near as can be to the paper's 64
        H = E // P
        self.in_proj = nn.Linear(D, 2 * E + 2 * N + H, bias=False)
        self.conv1d = nn.Conv1d(E + 2 * N, E + 2 * N, args.d_conv, groups=E + 2 * N)
        self.dt_bias = initial_delta_bias(H)
        self.A_log = nn.Parameter(torch.empty(H).uniform_(1, 16).log())
        self.D = nn.Parameter(torch.ones(H))
        self.norm = nn.RMSNorm(E, eps=1e-5)
        self.out_proj = nn.Linear(E, D, bias=False)
        self.sizes, self.shapes = (E, N, H), {"conv": (args.d_conv - 1, E + 2 * N), "ssm": (H, N, P)}
        self.conv, self.scan, self.backend = pick_kernels(args, chunked_scan)

    def forward(self, u: Tensor, state: Tensors, starts: Tensor) -> tuple[Tensor, Tensors]:
        E, N, H = self.sizes
        gate, xBC, delta = self.in_proj(u).split([E, E + 2 * N, H], -1)
        xBC, past = self.conv(self.conv1d, xBC, state["conv"], starts)
        x, B, C = xBC.split([E, N, N], -1)
        x = x.unflatten(-1, (H, -1))  # [B, T, H, P]
        y, h = self.scan(x, F.softplus(delta + self.dt_bias), -self.A_log.exp(), B, C, state["ssm"], starts)
        y = (y + self.D[:, None] * x).flatten(2)
        return self.out_proj(self.norm(y * F.silu(gate))), {"conv": past, "ssm": h}


class Core(nn.Module):
    """One residual Mamba block.

    The papers' language models end in a second norm. Here it would hide the size of an observation from the heads.
    """

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(args.hidden_dim, eps=1e-5)
        self.mixer = Mamba(args) if args.mamba_version == "v1" else Mamba2(args)
        self.output_dim, self.backend = args.hidden_dim, self.mixer.backend
        require(
            args.learning_rate > 0 or not args.mamba_lr, f"--mamba-lr {args.mamba_lr} needs --learning-rate above 0"
        )
        self.lr_scale = 1.0 if args.mamba_lr is None else args.mamba_lr / (args.learning_rate or 1)

    def initial_state(self, batch: int) -> Tensors:
        return {name: self.norm.weight.new_zeros(batch, *shape) for name, shape in self.mixer.shapes.items()}

    def forward(self, x: Tensor, state: Tensors, starts: Tensor) -> tuple[Tensor, Tensors]:
        """Map x [B, T, D] to [B, T, D] and the next state; starts [B, T] marks each episode's first step."""
        y, state = self.mixer(self.norm(x), state, starts.to(x.device, non_blocking=x.is_cuda))
        return x + y, state


# ------------------------------------------------------ Agent ------------------------------------------------------


def orthogonal(layer: Any, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class ConvNet(nn.Module):
    """The convolutions of DQN (Mnih et al. 2015), or finer ones for images that are too small for those."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        *sides, channels = shape
        nature, fine = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)], [(16, 3, 1, 1), (32, 3, 2, 1)]
        self.layers = nn.Sequential()
        for filters, kernel, stride, padding in nature if min(sides) >= 36 else fine:
            self.layers.extend([orthogonal(nn.Conv2d(channels, filters, kernel, stride, padding)), nn.ReLU(True)])
            channels, sides = filters, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
        self.size = channels * math.prod(sides)

    def forward(self, images: Tensor) -> Tensor:
        """[..., height, width, channels] → [..., size]. Channels stay last in memory, which convolves faster."""
        x = images.flatten(0, -4).permute(0, 3, 1, 2).float()
        x = self.layers(x.div_(255) if images.dtype == torch.uint8 else x)
        return x.permute(0, 2, 3, 1).reshape(*images.shape[:-3], -1)


class Encoder(nn.Module):
    """Turns an observation's images and vector into D features."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], width: int) -> None:
        super().__init__()
        self.parts = nn.ModuleDict()
        for name, shape in shapes.items():
            if name == "vector":
                self.parts[name] = orthogonal(nn.Linear(shape[0], width))
            else:
                self.parts[name] = nn.Sequential(convs := ConvNet(shape), orthogonal(nn.Linear(convs.size, width)))
        self.activation = nn.ReLU() if "image0" in shapes else nn.Tanh()

    def forward(self, obs: Tensors) -> Tensor:
        first, *others = (part(obs[name]) for name, part in self.parts.items())
        return self.activation(sum(others, first))


class Categorical(nn.Module):
    """The policy over K independent choices: Discrete (K = 1), MultiDiscrete and MultiBinary actions."""

    padding: Tensor

    def __init__(self, options: list[int]) -> None:
        super().__init__()
        self.size = len(options) * max(options)
        absent = torch.arange(max(options)) >= torch.tensor(options)[:, None]  # [K, most options]
        self.register_buffer("padding", -1e9 * absent, persistent=False)

    def sample(self, logits: Tensor, greedy: bool = False) -> Tensor:
        logits = logits.unflatten(-1, self.padding.shape) + self.padding
        if greedy:
            return logits.argmax(-1)
        # With E drawn from Exp(1), the largest p / E falls on each option with chance p.
        return (logits.softmax(-1) / torch.empty_like(logits).exponential_()).argmax(-1)

    def logprob_and_entropy(self, logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = (logits.unflatten(-1, self.padding.shape) + self.padding).log_softmax(-1)
        return logprobs.gather(-1, actions[..., None]).sum((-2, -1)), -(logprobs.exp() * logprobs).sum((-2, -1))


class Gaussian(nn.Module):
    """The policy over Box actions: the network gives the mean, and the deviation is a free parameter."""

    def __init__(self, size: int, log_std: float = 0.0) -> None:
        super().__init__()
        self.size = size
        self.log_std = nn.Parameter(torch.zeros(size) + log_std)

    def sample(self, mean: Tensor, greedy: bool = False) -> Tensor:
        return mean if greedy else mean + self.log_std.exp() * torch.randn_like(mean)

    def logprob_and_entropy(self, mean: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_norm = self.log_std.sum() + self.size * math.log(2 * math.pi) / 2
        logprob = -((actions - mean) / self.log_std.exp()).square().sum(-1) / 2 - log_norm
        return logprob, (log_norm + self.size / 2).expand_as(logprob)


def make_distribution(space: gym.Space, log_std: float | None = None) -> Categorical | Gaussian:
    if isinstance(space, spaces.Box):
        return Gaussian(math.prod(space.shape), log_std or 0.0)
    return Categorical(discrete_range(space)[1].tolist())


def make_head(inputs: int, width: int, activation: nn.Module, outputs: int, gain: float) -> nn.Module:
    return nn.Sequential(orthogonal(nn.Linear(inputs, width)), activation, orthogonal(nn.Linear(width, outputs), gain))


class Agent(nn.Module):
    """Encoder → memory core → actor and critic."""

    def __init__(self, args: Args, envs: Envs) -> None:
        super().__init__()
        self.encoder = Encoder(envs.shapes, args.hidden_dim)
        self.core = Core(args)
        self.distribution = make_distribution(envs.action_space, args.init_log_std)
        head = (self.core.output_dim, args.hidden_dim, self.encoder.activation)
        self.actor = make_head(*head, outputs=self.distribution.size, gain=0.01)
        self.critic = make_head(*head, outputs=1, gain=1.0)

    def forward(self, obs: Tensors, state: Tensors, starts: Tensor) -> tuple[Tensor, Tensor, Tensors]:
        """For observations [B, T, ...]: the policy's logits or means [B, T, ·], the values [B, T], the next state."""
        features, state = self.core(self.encoder(obs), state, starts)
        return self.actor(features), self.critic(features).squeeze(-1), state

    def step(self, obs: Tensors, state: Tensors, starts: Tensor) -> tuple[Tensor, Tensor, Tensors]:
        """The same call for a single step, [B, ...]."""
        policy, value, state = self({name: part[:, None] for name, part in obs.items()}, state, starts[:, None])
        return policy[:, 0], value[:, 0], state

    def act(self, obs: Tensors, state: Tensors, starts: Tensor, greedy: bool = False) -> tuple[Tensor, Tensors]:
        """Actions and the next state, for playing a trained agent."""
        policy, _, state = self.step(obs, state, starts)
        return self.distribution.sample(policy, greedy), state


# ----------------------------------------------------- Learning -----------------------------------------------------


class Rollout(NamedTuple):
    """What the agent saw and did, as [B, T, ...], and the state [B, ...] that it began with."""

    obs: Tensors
    actions: Tensor
    logprobs: Tensor
    values: Tensor
    advantages: Tensor
    starts: Tensor  # on the host, where a core can read it without waiting for the device
    state: Tensors


@torch.inference_mode()
def collect_rollout(agent: Agent, envs: Envs, state: Tensors, args: Args, meters: Meters) -> tuple[Rollout, Tensors]:
    """Play --num-steps steps in every environment. Returns them, and the state to go on from."""
    # What a core has cached, as ppo_trxl.py's does, was computed by the weights from before the last update.
    state = first_state = {name: value for name, value in state.items() if not name.startswith("cache")}
    steps = []
    for _ in range(args.num_steps):
        obs, start = envs.obs, envs.starts
        with meters.acting:
            policy, value, state = agent.step(obs, state, start)
            action = agent.distribution.sample(policy)
        reward, done, cut_off, final_obs = envs.step(action)  # also moves envs.obs on
        if final_obs is not None:  # a time limit is no true end: add the value of what would have followed
            reward = reward + args.gamma * cut_off * agent.step(final_obs, state, torch.zeros_like(start))[1]
        steps.append((obs, start, policy, action, value, reward, done))

    obs, starts, policies, actions, values, rewards, dones = map(stack_steps, zip(*steps))
    logprobs, _ = agent.distribution.logprob_and_entropy(policies, actions)
    _, last_value, _ = agent.step(envs.obs, state, envs.starts)
    advantages = estimate_advantages(rewards, values, dones, last_value, args.gamma, args.gae_lambda if args.gae else 1)
    return Rollout(obs, actions, logprobs, values, advantages, starts.cpu(), first_state), state


def stack_steps(steps: Any) -> Any:
    """T tensors [B, ...], or T dicts of them → [B, T, ...]."""
    if isinstance(steps[0], dict):
        return {name: torch.stack([step[name] for step in steps], 1) for name in steps[0]}
    return torch.stack(steps, 1)


def estimate_advantages(
    rewards: Tensor, values: Tensor, dones: Tensor, last_value: Tensor, gamma: float, lam: float
) -> Tensor:
    """GAE (arXiv 1506.02438) over [B, T]: Aₜ = δₜ + γλ Aₜ₊₁ with δₜ = rₜ + γ Vₜ₊₁ - Vₜ, within each episode."""
    discounts = gamma * ~dones
    advantages = rewards + discounts * torch.cat([values[:, 1:], last_value[:, None]], 1) - values
    A, decay = advantages.unbind(1), (lam * discounts).unbind(1)  # views of each step's column
    for t in reversed(range(len(A) - 1)):
        A[t].addcmul_(decay[t], A[t + 1])
    return advantages


def ppo_loss(
    logprobs: Tensor, entropy: Tensor, values: Tensor, old: Rollout, ent_coef: float, args: Args
) -> tuple[Tensor, Tensors]:
    """The loss of today's policy and values on a minibatch that the old policy played, and its diagnostics."""
    advantages, returns, eps = old.advantages, old.advantages + old.values, args.clip_coef
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    log_ratio = logprobs - old.logprobs
    ratio = log_ratio.exp()
    policy_loss = -torch.min(ratio * advantages, ratio.clamp(1 - eps, 1 + eps) * advantages).mean()

    errors = (values - returns).square()
    if args.clip_vloss:
        errors = torch.max(errors, (values.clamp(old.values - eps, old.values + eps) - returns).square())
    value_loss = errors.mean() / 2

    loss = policy_loss + args.vf_coef * value_loss - ent_coef * entropy.mean()
    with torch.no_grad():
        return loss, {
            "policy_loss": policy_loss.detach(),
            "value_loss": value_loss.detach(),
            "entropy": entropy.mean(),
            "old_approx_kl": -log_ratio.mean(),
            "approx_kl": (ratio - 1 - log_ratio).mean(),
            "clipfrac": ((ratio - 1).abs() > eps).float().mean(),
            "logprob_drift": log_ratio.abs().max(),
        }


def take(x: Any, rows: Tensor) -> Any:
    """These rows of a tensor, or of each tensor in a dict."""
    if isinstance(x, dict):
        return {name: take(part, rows) for name, part in x.items()}
    return x.index_select(0, rows.to(x.device, non_blocking=x.is_cuda))


def minibatches(rollout: Rollout, count: int) -> Iterator[Rollout]:
    """Deal the rollout's rows, shuffled, into `count` equal minibatches."""
    for rows in torch.randperm(len(rollout.actions)).chunk(count):
        yield Rollout(*(take(x, rows) for x in rollout))


def update(agent: Agent, optimizer: torch.optim.Optimizer, rollout: Rollout, ent_coef: float, args: Args) -> Tensors:
    """Learn from one rollout. Its rows are whole sequences, replayed from the state that they began with."""
    history = []
    for _ in range(args.update_epochs):
        for batch in minibatches(rollout, args.num_minibatches):
            policy, values, _ = agent(batch.obs, batch.state, batch.starts)
            logprobs, entropy = agent.distribution.logprob_and_entropy(policy, batch.actions)
            loss, stats = ppo_loss(logprobs, entropy, values, batch, ent_coef, args)
            history.append(stats | {"grad_norm": descend(optimizer, loss, args.max_grad_norm)})
        if args.target_kl is not None and history[-1]["approx_kl"] > args.target_kl:
            break
    return summarise_update(history, rollout)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float) -> Tensor:
    """Take one gradient step. Returns the gradient's norm before clipping."""
    optimizer.zero_grad()
    loss.backward()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    norm = nn.utils.clip_grad_norm_(parameters, max_norm or math.inf)
    optimizer.step()
    return norm


def summarise_update(history: list[Tensors], rollout: Rollout) -> Tensors:
    """Means over the minibatches; but drift is the first one's, when the weights were still those that acted."""
    tags = {f"losses/{name}": torch.stack([stats[name] for stats in history]).mean() for name in history[0]}
    unexplained = rollout.advantages.var(correction=0) / (
        (rollout.advantages + rollout.values).var(correction=0) + 1e-8
    )
    return tags | {
        "losses/logprob_drift": history[0]["logprob_drift"],
        "losses/explained_variance": 1 - unexplained,
        "charts/mean_value": rollout.values.mean(),
    }


def make_optimizer(agent: Agent, args: Args) -> torch.optim.Optimizer:
    outside = [parameter for name, parameter in agent.named_parameters() if not name.startswith("core.")]
    groups = [
        {"params": outside, "scale": 1.0},
        {"params": list(agent.core.parameters()), "scale": agent.core.lr_scale},
    ]
    return torch.optim.Adam(groups, args.learning_rate, eps=1e-5, fused=True)


def anneal(optimizer: torch.optim.Optimizer, progress: float, args: Args) -> tuple[float, float]:
    """Set every group's rate for this fraction of the run. Returns the base rate and the entropy bonus's weight."""
    rate = args.learning_rate + (progress * (args.final_lr - args.learning_rate) if args.anneal_lr else 0)
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("scale", 1.0)
    final_ent_coef = args.ent_coef if args.final_ent_coef is None else args.final_ent_coef
    return rate, args.ent_coef + progress * (final_ent_coef - args.ent_coef)


def train(args: Args) -> dict[str, Any]:
    """Run PPO, and return the run's summary."""
    check_args(args)
    envs = set_up(args)
    agent = Agent(args, envs).to(envs.device)
    optimizer = make_optimizer(agent, args)
    state = agent.core.initial_state(args.num_envs)
    with Run(args, envs, agent, speed_up(agent, args, agent.core.backend), optimizer=optimizer) as run:
        while run.meters.global_step + args.batch_size <= args.total_timesteps:
            rate, ent_coef = anneal(optimizer, run.meters.global_step / args.total_timesteps, args)
            rollout, state = collect_rollout(agent, envs, state, args, run.meters)
            with run.meters.updating:
                tags = update(agent, optimizer, rollout, ent_coef, args)
            run.log(args.batch_size, tags | {"charts/learning_rate": rate, "charts/ent_coef": ent_coef})
    return run.summary


def check_args(args: Args) -> None:
    check_ranges(args)
    require(
        args.num_envs % args.num_minibatches == 0,
        f"--num-minibatches {args.num_minibatches} does not divide --num-envs {args.num_envs}: a minibatch holds whole "
        f"sequences, so choose a divisor such as {math.gcd(args.num_envs, args.num_minibatches)}",
    )
    check_batch(args)


def check_batch(args: Args) -> None:
    require(
        args.total_timesteps >= args.batch_size,
        f"--total-timesteps {args.total_timesteps} is less than one rollout: give at least {args.batch_size} "
        "(--num-envs × --num-steps)",
    )
    require(
        args.batch_size > args.num_minibatches or not args.norm_adv,
        f"--num-minibatches {args.num_minibatches} leaves a single advantage to normalise: use fewer, or --no-norm-adv",
    )


# The algorithm ends here. What follows is plumbing, the same in every rightnet script.

# --------------------------------------------------- Environments ---------------------------------------------------


class Envs:
    """A batch of environments as the agent meets them. `obs` is what it acts on next; `starts` marks new episodes."""

    def __init__(self, args: Args, device: torch.device, render_mode: str | None = None) -> None:
        self.args, self.device = args, device
        self.deliver_to = device  # where observations and rewards are wanted
        self.shows_true_ends = False  # whether `step` gives the last observation of an episode that terminates, too
        self.vector = make_vector_env(args, render_mode)
        self.action_space = self.vector.single_action_space
        require(
            isinstance(self.action_space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)),
            f"--gym-id {args.gym_id} acts in {self.action_space}: wrap it to take Discrete, MultiDiscrete, MultiBinary "
            "or Box actions",
        )
        self.observer = Observer(args, self.vector)
        self.shapes = {name: x.shape[1:] for name, x in self.observer.stacks.items()}
        self.atari = find_task(args.gym_id)[1] == "atari"
        self.return_stats = RunningStats(())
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
        raw, reward, terminated, truncated, info = self.vector.step(to_env_actions(self.action_space, actions))
        check_finite(reward, "reward")
        over = terminated | truncated
        if self.atari and self.args.episodic_life:  # some games linger on 0 lives before they are over
            terminated = terminated | ((info["lives"] < self.info["lives"]) & (info["lives"] > 0))
        done, cut_off = terminated | truncated, truncated & ~terminated
        final_obs = None
        if np.count_nonzero(over if self.shows_true_ends else cut_off):
            final_obs = to_device(self.observer(raw, np.zeros_like(done), keep=False), self.deliver_to)
        self.keep_score(reward, over, done)
        if np.count_nonzero(over):  # reset now, not in the next step, so that no step leads into another episode
            raw, info = self.vector.reset(options={"reset_mask": over})
        self.info = info
        rewards, cuts = self.observe(raw, done, rewards=self.shape_reward(reward, done), cuts=cut_off)
        return rewards, self.starts, cuts, final_obs

    def shape_reward(self, reward: np.ndarray, done: np.ndarray) -> np.ndarray:
        reward = np.sign(reward) if self.args.clip_rewards else reward
        if self.args.norm_reward:
            self.discounted = self.args.gamma * self.discounted + reward
            self.return_stats.update(self.discounted)
            self.discounted[done] = 0
            reward = self.return_stats.scale(reward)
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
        stats = {"obs_stats": self.observer.stats.state_dict(), "return_stats": self.return_stats.state_dict()}
        stats |= {f"{name}_stats": image.state_dict() for name, image in self.observer.image_stats.items()}
        return stats | {"episodes": self.episodes, "recent_returns": list(self.recent_returns)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.observer.stats.load_state_dict(saved["obs_stats"])
        for name, image in self.observer.image_stats.items():
            image.load_state_dict(saved[f"{name}_stats"])
        self.return_stats.load_state_dict(saved["return_stats"])
        self.episodes, self.recent_returns = saved["episodes"], deque(saved["recent_returns"], maxlen=100)


class Observer:
    """Turns raw observations into the agent's: split into parts, masked, normalised, and stacked on the last axis."""

    def __init__(self, args: Args, vector: gym.vector.VectorEnv) -> None:
        self.args, self.space = args, vector.single_observation_space
        parts = split_observations(self.space, vector.observation_space.sample(), args.gym_id)
        size = parts["vector"].shape[1] if "vector" in parts else 0
        fix = f"choose from 0 to {size - 1}" if size else "this task shows only images, so drop the flag"
        for index in args.masked_indices:
            require(0 <= index < size, f"--masked-indices {index} is out of range: {fix}")
        self.stats, self.frozen = RunningStats((size,)), False
        images = [name for name in parts if name != "vector" and args.norm_images]
        self.image_stats = {name: RunningStats(parts[name].shape[1:]) for name in images}
        parts |= {name: parts[name].astype(np.float32) for name in images}
        self.stacks = {name: np.tile(x, args.frame_stack) for name, x in parts.items()}

    def __call__(self, raw: Any, starts: np.ndarray, keep: bool = True) -> Tensors:
        """With `keep` off this is only a look ahead, which leaves the stacks and the statistics as they were."""
        parts = split_observations(self.space, raw, self.args.gym_id)
        if self.args.masked_indices:
            parts["vector"][:, self.args.masked_indices] = 0
        for name, x in parts.items():
            check_finite(x, "observation")
            if stats := self.stats if name == "vector" and self.args.norm_obs else self.image_stats.get(name):
                if keep and not self.frozen:
                    stats.update(x)
                x = stats.scale(x - stats.mean).astype(np.float32)
            if self.args.frame_stack > 1:
                frame, newest = x, x.shape[-1]
                x = np.roll(self.stacks[name], -newest)  # as one flat array, which is far faster than along the axis
                x[starts], x[..., -newest:] = 0, frame
            parts[name] = x
        if keep:
            self.stacks = parts
        return {name: torch.from_numpy(x) for name, x in parts.items()}


class RunningStats:
    """The mean and deviation of each feature, over all batches so far (Chan et al.'s parallel update)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.mean, self.var, self.count = np.zeros(shape), np.ones(shape), 1e-4

    def scale(self, x: np.ndarray) -> np.ndarray:
        """Divide by the deviation, and clip to ±10. An image's pixels share one, as most hardly ever change."""
        var = self.var.mean() if self.var.ndim > 1 else self.var
        return np.minimum(np.maximum(x / np.sqrt(var + 1e-8), -10), 10)

    def update(self, batch: np.ndarray) -> None:
        total, deviations = self.count + len(batch), batch - self.mean
        shift = deviations.sum(0) / total
        self.var = (self.count * self.var + np.square(deviations).sum(0)) / total - np.square(shift)
        self.mean, self.count = self.mean + shift, total

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self.mean.tolist(), "var": self.var.tolist(), "count": self.count}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.mean, self.var, self.count = np.array(saved["mean"]), np.array(saved["var"]), saved["count"]


def split_observations(space: gym.Space, batch: Any, gym_id: str) -> dict[str, np.ndarray]:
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
            parts[f"image{len(parts)}"] = np.array(image, np.uint8 if pixels else np.float32, order="C")
        elif isinstance(leaf, (spaces.Box, spaces.MultiBinary)):
            vector.append(x.reshape(len(x), -1))
        elif isinstance(leaf, (spaces.Discrete, spaces.MultiDiscrete)):
            first, options = discrete_range(leaf)
            vector.append(np.zeros((len(x), options.sum()), np.float32))
            np.put_along_axis(vector[-1], x.reshape(len(x), -1) - first + options.cumsum() - options, 1, axis=1)
        else:
            raise UsageError(f"--gym-id {gym_id} observes {leaf}: wrap it to show a Box or discrete values instead")
    return parts | ({"vector": np.concatenate(vector, 1, dtype=np.float32)} if vector else {})


def leaves(space: Any, batch: Any) -> Iterator[tuple[gym.Space, Any]]:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, batch[key])
    else:
        yield space, batch


def discrete_range(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first value and the number of values of each choice in a Discrete, MultiDiscrete or MultiBinary space."""
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(math.prod(space.shape), int), np.full(math.prod(space.shape), 2)
    options = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(space.start).astype(int), np.ravel(options).astype(int)


def to_env_actions(space: Any, actions: Tensor) -> np.ndarray:
    batch = actions.cpu().numpy().reshape(len(actions), *space.shape)
    if isinstance(space, spaces.Box):
        require(bool(np.isfinite(batch).all()), "the policy gave a non-finite action: lower --learning-rate")
        batch = batch if space.dtype.kind == "f" else batch.round()
        return batch.clip(space.low, space.high).astype(space.dtype)
    return (batch + getattr(space, "start", 0)).astype(space.dtype)


def to_device(tensors: Tensors, device: torch.device) -> Tensors:
    """Send tensors from the host in one transfer, as bytes, without waiting for the device."""
    if device.type == "cpu":
        return tensors
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # the widest first keeps all aligned
    packed = torch.cat([tensors[name].flatten().view(torch.uint8) for name in names])
    pieces = packed.to(device, non_blocking=device.type == "cuda").split([tensors[name].nbytes for name in names])
    return {name: x.view(tensors[name].dtype).view(tensors[name].shape) for name, x in zip(names, pieces)}


def check_finite(batch: np.ndarray, what: str) -> None:
    if batch.dtype.kind == "f" and np.count_nonzero(np.isfinite(batch)) < batch.size:
        where = np.argwhere(~np.isfinite(batch))[0]
        entry = f" at index {where[1:].tolist()}" if batch.ndim > 1 else ""
        raise UsageError(f"environment {where[0]} returned a non-finite {what}: {batch[*where]}{entry}")


def make_vector_env(args: Args, render_mode: str | None = None) -> Any:
    """The raw environments. They never reset by themselves: Envs.step does that."""
    spec, suite = find_task(args.gym_id)
    if suite == "mujoco":
        quieten_mujoco()
    kwargs: Any = None
    with suppress(ValueError):
        kwargs = json.loads(args.env_kwargs)
    require(isinstance(kwargs, dict), f"""--env-kwargs {args.env_kwargs} is no JSON object: write '{{"length": 8}}'""")
    try:
        if suite == "atari":
            return make_atari(args, spec.kwargs, kwargs)
        kwargs |= {"render_mode": render_mode} if render_mode else {}
        makers = [lambda: make_env(args, spec, suite, kwargs)] * args.num_envs
        vector: Any = gym.vector.SyncVectorEnv(makers, copy=False, autoreset_mode=gym.vector.AutoresetMode.DISABLED)
        vector._add_info = lambda *_: {}  # nothing reads the infos, and batching them fails if they vary in shape
        simulators = import_companion("fast.simulators") if args.env_backend == "auto" else None
        return (simulators and simulators.accelerate(vector)) or vector
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        raise missing_package(args.gym_id, error) from None
    except (TypeError, ValueError, gym.error.Error) as error:
        if not json.loads(args.env_kwargs).keys() & re.findall(r"\w+", str(error.__context__ or error)):
            raise  # a fault in the environment, which keeps its traceback
        raise UsageError(f"--env-kwargs {args.env_kwargs} does not suit {args.gym_id}: {error}") from None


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

    return AtariVectorEnv(registered["game"], args.num_envs, **settings | kwargs)


def make_env(args: Args, spec: gym.envs.registration.EnvSpec, suite: str, kwargs: dict[str, Any]) -> gym.Env:
    if maker := {"minigrid": make_minigrid, "vizdoom": make_doom}.get(suite):
        return maker(args, spec, kwargs)
    return gym.make(spec, max_episode_steps=args.max_episode_steps, **kwargs)


def make_doom(args: Args, spec: gym.envs.registration.EnvSpec, kwargs: dict[str, Any]) -> gym.Env:
    """4 tics a step, on a small grey screen of which every other row and column is kept."""
    doom: dict[str, Any] = {"frame_skip": 4, "screen_resolution": "RES_160X120", "screen_format": "GRAY8"}
    doom |= {"doom_config_path": os.devnull} | kwargs
    game: Any = gym.make(spec, args.max_episode_steps, **doom)
    screen = spaces.Box(0, 255, game.observation_space["screen"].low[::2, ::2].shape, np.uint8)
    space = spaces.Dict({**game.observation_space, "screen": screen})
    return gym.wrappers.TransformObservation(game, lambda obs: obs | {"screen": obs["screen"][::2, ::2]}, space)


def make_minigrid(args: Args, spec: gym.envs.registration.EnvSpec, kwargs: dict[str, Any]) -> gym.Env:
    view = args.agent_view_size
    require(view is None or (view >= 3 and view % 2 == 1), f"--agent-view-size {view} must be odd and at least 3")
    settings: dict[str, Any] = {"agent_view_size": view, "max_episode_steps": args.max_episode_steps}
    env: Any = gym.make(spec, **{name: value for name, value in settings.items() if value} | kwargs)
    # MiniGrid's rewards depend on a limit of its own, so move that only where it would end an episode too soon.
    env.unwrapped.max_steps = max(env.unwrapped.max_steps, args.max_episode_steps or 0)
    view = env.unwrapped.agent_view_size
    if args.minigrid_obs == "symbolic":  # each cell in view is an object, a colour and a state
        cells = spaces.MultiDiscrete(np.tile([11, 6, 3], (view, view, 1)))
        return gym.wrappers.TransformObservation(env, lambda obs: obs["image"], cells)
    pixels = np.arange(84) * view * (tile := math.ceil(84 / view)) // 84
    return gym.wrappers.TransformObservation(
        env,
        lambda _: env.unwrapped.get_frame(tile_size=tile, agent_pov=True)[pixels][:, pixels],
        spaces.Box(0, 255, (84, 84, 3), np.uint8),
    )


def find_task(gym_id: str) -> tuple[gym.envs.registration.EnvSpec, str]:
    """An id's registration, and the suite that this shows it to be from."""
    prepare_opengl(gym_id)
    module, _, name = gym_id.rpartition(":")
    require(not re.search(r"^\.|/|\.py$", module), f"--gym-id {gym_id} names a file: write it as my_module:{name}")
    try:
        if module:
            sys.path[:] = [os.getcwd(), *(folder for folder in sys.path if folder != os.getcwd())]
            importlib.import_module(module)
        entry_point: Any = find_registration(name, gym_id).entry_point
        creator = gym.envs.registration.load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        raise missing_package(gym_id, error) from None
    ancestors = [ancestor.__name__ for ancestor in getattr(creator, "__mro__", [object])]
    kwargs = gym.registry[name].kwargs  # ALE's batched games have no other modes, and show only the screen
    plain_game = not (kwargs.get("mode") or kwargs.get("difficulty") or kwargs.get("obs_type") == "ram")
    suites = {
        "atari": ancestors[0] == "AtariEnv" and plain_game,
        "mujoco": "MujocoEnv" in ancestors,
        "minigrid": "MiniGridEnv" in ancestors,
        "vizdoom": "VizdoomEnv" in ancestors,
        "dm_control": gym.registry[name].namespace == "dm_control",
    }
    return gym.registry[name], next((suite for suite, found in suites.items() if found), "other")


def prepare_opengl(gym_id: str) -> None:
    """dm_control chooses its renderer when it is imported, and without a display it chooses one that cannot draw."""
    if gym_id.startswith("dm_control/") and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        libraries = ("EGL", "OSMesa") if torch.cuda.is_available() else ("OSMesa", "EGL")
        os.environ.setdefault("MUJOCO_GL", next(filter(find_library, libraries), "disable").lower())
        os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")  # that thread fails loudly at an early exit
    if os.environ.get("MUJOCO_GL") == "osmesa" and "OpenGL" not in sys.modules:
        with suppress(ImportError):  # torch imports Triton late, which crashes once MuJoCo has loaded OSMesa's LLVM
            importlib.import_module("triton")


def quieten_mujoco() -> None:
    """MuJoCo would repeat a warning for each environment, and also write it to a file in the working directory."""
    mujoco = sys.modules["mujoco"]
    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(cache(lambda text: print(f"warning: MuJoCo: {text}", file=sys.stderr)))


def find_registration(name: str, gym_id: str) -> gym.envs.registration.EnvSpec:
    absent = []
    for package, beginnings in (  # extras, whose tasks are known by their names
        ("popgym", "popgym-"),
        ("dm_control", "dm_control/"),  # without this, shimmy would silently register nothing
        ("shimmy", "dm_control/"),
        ("vizdoom.gymnasium_wrapper", "Vizdoom"),
        ("gymnasium_robotics", ("AdroitHand", "AntMaze", "FrankaKitchen", "PointMaze")),
    ):
        if name not in gym.registry and name.startswith(beginnings):
            importlib.import_module(package)
    if name not in gym.registry and not import_companion("envs"):
        absent.append("rightnet's own tasks need its envs/ folder")
    for package in ("ale_py", "minigrid"):  # importing these registers their tasks
        try:
            if name not in gym.registry:
                importlib.import_module(package)
        except ModuleNotFoundError:
            absent.append(f"for the tasks of {package}: pip install {package}")
    if name not in gym.registry:
        namesakes = [known for known, spec in gym.registry.items() if spec.name.lower() == name.split("-v")[0].lower()]
        namesakes.sort(key=lambda known: (known[-1], -len(known)), reverse=True)  # the newest, then the plainest
        nearest = namesakes or difflib.get_close_matches(name, gym.registry)
        fix = f"did you mean {nearest[0]}?" if nearest else "name a task of your own as my_module:MyEnv-v0"
        raise UsageError(f"--gym-id {gym_id} is not registered: {fix}" + "".join(f" ({hint})" for hint in absent))
    return gym.registry[name]


def missing_package(gym_id: str, error: Exception) -> UsageError:
    cause = error.__cause__ or error
    name = (cause.name or "").split(".")[0] if isinstance(cause, ModuleNotFoundError) else ""
    fix = f"; pip install {name.lower()}" if name else ""
    if gym_id.startswith((f"{name}:", f"{name}.")):
        fix = f"; run from the folder that holds {name}, or install it"
    return UsageError(f"--gym-id {gym_id} cannot be loaded: {error}{fix}")


def import_companion(name: str) -> ModuleType | None:
    """A module from rightnet's envs/, fast/ or scripts/, beside this file or installed; None if there is none."""
    here = Path(__file__).resolve().parent
    if "rightnet" not in sys.modules and (here / "scripts" / "sync.py").exists() and (here / "fast").exists():
        sys.modules["rightnet"] = ModuleType("rightnet")  # under this name, no package of the user's can collide
        sys.modules["rightnet"].__path__ = [str(here)]
    try:
        return importlib.import_module(f"rightnet.{name}")
    except ImportError:
        return None


# -------------------------------------------------- The run folder --------------------------------------------------

FORMAT_VERSION = 1


class Stopwatch:
    """Adds up the time inside its `with` blocks, waiting for the device on both sides."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.seconds, self.calls = device, 0.0, 0

    def now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    def __enter__(self) -> None:
        self.began = self.now()

    def __exit__(self, *_: object) -> None:
        self.seconds, self.calls = self.seconds + self.now() - self.began, self.calls + 1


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
        self.act_seconds += acting.seconds
        self.train_seconds += seconds
        memory = peak_memory(self.device)
        for tag, value in (memory | ({} if drift is None else {"losses/logprob_drift": drift})).items():
            self.peaks[tag] = max(self.peaks.get(tag, 0.0), value)
        clocks = {"metrics/inference_latency": acting, "metrics/training_time_per_update": updating}
        tags = {tag: clock.seconds / clock.calls for tag, clock in clocks.items() if clock.calls} | memory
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
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peaks["metrics/peak_rss_GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    with suppress(OSError, IndexError):  # on Linux that figure can be the launching process's, and this one cannot
        peaks["metrics/peak_rss_GB"] = (
            int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024e-9
        )
    if device.type == "cuda":
        peaks["metrics/GPU_memory_allocated_GB"] = torch.cuda.max_memory_allocated(device) / 1e9
        peaks["metrics/GPU_memory_reserved_GB"] = torch.cuda.max_memory_reserved(device) / 1e9
    return peaks


class Logger:
    """Sends each row of metrics to metrics.jsonl, TensorBoard, W&B and the progress display."""

    def __init__(self, args: Args, folder: Path, run_id: str, step: int, closing: ExitStack) -> None:
        # metrics.jsonl is the record. Cut it back to the checkpoint's step, and write TensorBoard's copy anew.
        path = folder / "metrics.jsonl"
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        rows = []
        with suppress(ValueError):  # a crash can leave a torn line, but only after the checkpoint's
            for line in lines:
                if (row := json.loads(line))["global_step"] <= step:
                    rows.append(row)
        self.file = closing.enter_context(path.open("ab"))
        self.file.truncate(sum(len(line) + 1 for line in lines[: len(rows)]))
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
            where = folder.resolve()  # W&B's service may have started in another working directory
            self.wandb = run = importlib.import_module("wandb").init(**names, dir=where, resume="allow")
            closing.push(lambda kind, *_: run.finish(exit_code=int(kind is not None)))
            self.wandb.config.update(asdict(args), allow_val_change=True)
        self.total, self.printed_at = args.total_timesteps, -math.inf
        self.say(f"{folder}: training on {pick_device(args)} from step {step:,}")
        bar = tqdm(total=self.total, initial=step, unit=" steps", unit_scale=True, disable=None, smoothing=0.1)
        self.bar = closing.enter_context(bar)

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


class Run:
    """Owns the run folder during a `with` block: restores, logs, saves, stops on a signal, and says how it ended."""

    def __init__(self, args: Args, envs: Envs, agent: nn.Module, backend: str, **parts: Any) -> None:
        self.args, self.envs, self.agent, self.meters = args, envs, agent, Meters(envs.device)
        self.parts = {"agent": agent, "envs": envs, "meters": self.meters, **parts}  # each has a state_dict
        self.config = describe_run(args, envs, backend)
        self.recorder = make_recorder(args) if args.capture_video else None
        if args.track:
            project = args.wandb_project_name
            require(not re.search(r"[/\\#?%:]", project), f"--wandb-project-name {project} must hold none of /\\#?%:")
            check_wandb()
        name = f"{args.gym_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.folder = Path(args.resume or args.run_dir or Path("runs", re.sub(r"[^\w.-]", "-", name)))
        self.run_id, self.stop_signal, self.saved_step = os.urandom(8).hex(), 0, -1

    def __enter__(self) -> Run:
        with ExitStack() as closing:
            closing.callback(self.envs.vector.close)
            closing.enter_context(claim_folder(self.folder, self.args))
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    closing.callback(signal.signal, number, signal.signal(number, self.on_signal))
            if self.args.resume:
                self.restore(load_checkpoint(self.folder))
            (self.folder / "summary.json").unlink(missing_ok=True)
            self.save()
            write_atomically(self.folder / "config.json", json.dumps(self.config, indent=2).encode())
            self.logger = Logger(self.args, self.folder, self.run_id, self.meters.global_step, closing)
            closing.push(self.conclude)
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
        tags |= {tag: sum(totals) / len(totals) for tag, totals in self.envs.ended.items() if totals}
        self.envs.ended.clear()
        self.logger.write({"global_step": self.meters.global_step} | tags, self.recent_return())
        if save or self.stop_signal:
            self.save()
        if self.stop_signal:
            raise SystemExit(128 + self.stop_signal)
        if self.recorder:
            self.logged_at += self.recorder.record_if_due(self)  # filming is not training time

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
        checkpoint = {name: self.config[name] for name in ("format_version", "script", "args")}
        checkpoint |= {name: part.state_dict() for name, part in self.parts.items()}
        torch.save(checkpoint | {"run_id": self.run_id, "rng": rng}, buffer := io.BytesIO())
        write_atomically(self.folder / "checkpoint.pt", buffer.getbuffer())
        self.saved_step = self.meters.global_step

    def restore(self, checkpoint: dict[str, Any]) -> None:
        for name, part in self.parts.items():
            part.load_state_dict(checkpoint[name])
        self.run_id, device = checkpoint["run_id"], self.envs.device
        torch.set_rng_state(checkpoint["rng"]["cpu"])
        if device.type != "cpu" and device.type in checkpoint["rng"]:
            torch.get_device_module(device).set_rng_state(checkpoint["rng"][device.type], device)
        with suppress(OSError, ValueError, LookupError, TypeError):  # the clocks add up over every machine so far
            before = json.loads((self.folder / "config.json").read_text())
            machine = {name: before[name] for name in ("hardware", "device", "threads", "backend")}
            self.config["earlier_starts"] = [*before.get("earlier_starts", []), machine]

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error:
            self.closing.__exit__(kind, error, traceback)
            return
        with self.closing:
            self.save()
            if self.recorder:
                self.recorder.record(self)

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
            program = ["rightnet", Path(__file__).stem] if __package__ else [sys.executable, __file__]
            command = shlex.join([*program, "--resume", str(self.folder.resolve())])
            self.logger.say(f"To go on from the checkpoint at step {self.saved_step:,}:\n{command}", sys.stderr)
        with suppress(*[OSError] if error else []):  # on a full disk, let the first error be the one reported
            write_atomically(self.folder / "summary.json", json.dumps(self.summary, indent=2).encode())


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
        temporary.replace(path)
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
    return checkpoint


def describe_run(args: Args, envs: Envs, backend: str) -> dict[str, Any]:
    versions, commit, cpu = {"python": platform.python_version()}, None, platform.processor()
    for package in ("torch", "numpy", "gymnasium", "ale-py", "mujoco", "minigrid", "numba", "rightnet"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    with suppress(OSError):
        git = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(git, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip() or None
    with suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    gpu = torch.cuda.get_device_name(envs.device) if envs.device.type == "cuda" else None
    return {
        "format_version": FORMAT_VERSION,
        "script": Path(__file__).stem,
        "args": asdict(args) | {"run_dir": None, "resume": None},  # a run folder may be moved
        "versions": versions,
        "git_commit": commit,
        "hardware": {"system": platform.platform(), "cpu": cpu, "cores": usable_cores(), "gpu": gpu},
        "device": str(envs.device),
        "threads": torch.get_num_threads(),
        "backend": {"network": backend, "envs": type(envs.vector).__module__.removeprefix("rightnet.")},
    }


def make_recorder(args: Args) -> Any:
    if video := import_companion("scripts.video"):
        return video.Recorder(sys.modules[__name__], args)
    raise UsageError("--capture-video needs rightnet's scripts/ folder: run from a checkout, or install rightnet")


def check_wandb() -> None:
    try:
        import wandb
    except ImportError:
        raise UsageError("--track needs Weights & Biases: pip install wandb") from None
    with suppress(wandb.Error):
        if wandb.setup().settings.mode in ("offline", "disabled") or wandb.login():
            return
    raise UsageError("--track needs a W&B account: run `wandb login`, or set WANDB_MODE=offline")


# --------------------------------------------------- Command line ---------------------------------------------------


class UsageError(Exception):
    """Bad input or a non-finite number. Its message names the cause and the fix, and is shown without a traceback."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(message)


def check_ranges(args: Args) -> None:
    for field in fields(args):
        value, kind = getattr(args, field.name), str(field.type).removesuffix(" | None")
        low, high = {"Count": (1, 2**63), "Fraction": (0, 1), "Signed": (-(2**63), 2**63)}.get(kind, (0, 2**63))
        if isinstance(value, (int, float)) and not low <= value <= high:
            wanted = "from 0 to 1" if high == 1 else "finite" if low < 0 else f"finite and at least {low}"
            raise UsageError(f"--{field.name.replace('_', '-')} {value} is out of range: it must be {wanted}")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pick_device(args: Args) -> torch.device:
    present = ["cuda", *(f"cuda:{n}" for n in range(torch.cuda.device_count()))] if torch.cuda.is_available() else []
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    if args.device == "auto" or not args.cuda:
        return torch.device(present[0] if args.cuda else "cpu")
    require(args.device in present, f"--device {args.device} is not available here: use {' or '.join(present)}")
    return torch.device(args.device)


def set_up(args: Args) -> Envs:
    """Make the environments, and set torch up for the run."""
    envs = Envs(args, pick_device(args))
    # A small network gains nothing from threads, and loses a lot when they have to share cores with other runs.
    torch.set_num_threads(args.threads or (min(8, usable_cores()) if "image0" in envs.shapes else 1))
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.backends.cudnn.allow_tf32 = False  # its rounding would set acting and training apart
    return envs


def speed_up(network: nn.Module, args: Args, backend: str) -> str:
    """Apply what fast/ offers for any network. Returns `backend`, the core's, joined by the names of those."""
    fast = import_companion("fast.networks")
    require(bool(fast) or not args.compile, "--compile needs rightnet's fast/ folder: run from a checkout, or drop it")
    return "+".join([backend, *(fast.speed_up(network, args.compile) if fast else [])])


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
    script = checkpoint["script"]
    require(script == Path(__file__).stem, f"--resume {first.resume} is a run of {script}.py: use that script")
    saved = saved_args(checkpoint)
    args = tyro.cli(Args, args=argv, default=saved)
    check_resumable(args, saved)
    return args


def saved_args(checkpoint: dict[str, Any]) -> Args:
    unknown = ", ".join(sorted(checkpoint["args"].keys() - {field.name for field in fields(Args)}))
    require(not unknown, f"the run has settings that this script lacks ({unknown}): use the script that made it")
    return Args(**checkpoint["args"])


def check_resumable(args: Args, saved: Args) -> None:
    """A run has one set of settings. Only where it runs, what it records and how long it lasts may change."""
    free = {"resume", "cuda", "device", "threads", "compile", "scan", "env_backend", "ray_address"}
    free |= {"save_interval", "save_replay", "capture_video", "track"}
    free |= {"wandb_project_name", "wandb_entity"} if not saved.track else set()
    free |= {"total_timesteps"} if args.total_timesteps > saved.total_timesteps else set()
    free |= {"run_dir"} if args.run_dir and Path(args.run_dir).resolve() == Path(str(args.resume)).resolve() else set()
    for name, value in asdict(args).items():
        require(
            name in free or value == getattr(saved, name),
            f"--{name.replace('_', '-')} {value} contradicts the run in {args.resume}, which has "
            f"{getattr(saved, name)}: drop the flag, or start a new run",
        )


def is_finished(args: Args) -> bool:
    """Whether --resume names a run that has used up this very budget."""
    with suppress(OSError, ValueError, LookupError):
        summary, config = (json.loads(Path(args.resume or "", f"{x}.json").read_text()) for x in ("summary", "config"))
        return summary["status"] == "finished" and config["args"]["total_timesteps"] == args.total_timesteps
    return False


def main(argv: list[str] | None = None) -> None:
    try:
        args = parse_args(sys.argv[1:] if argv is None else argv)
        if args.resume and is_finished(args):
            print(f"{args.resume} is finished. A larger --total-timesteps would extend it.")
        else:
            train(args)
    except UsageError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        sys.exit(f"error: cannot write ({error.strerror}): make room on the disk. The last checkpoint is unharmed.")


if __name__ == "__main__":
    main()
