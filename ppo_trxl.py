"""PPO with a Transformer-XL (TrXL), or its gated form (GTrXL), as its memory.

    python ppo_trxl.py --gym-id CartPole-v1 --masked-indices 1,3
    python ppo_trxl.py --gym-id MiniGrid-MemoryS11-v0 --gating

A transformer does not compress the past; it looks things up in it. Each layer keeps its last W
inputs, and a step attends to itself and to those of them that belong to its episode. Step i scores
step j by content and by distance, with learned vectors u and v, and a projected sinusoid R:

    score(i, j) = ((qᵢ + u) · kⱼ + (qᵢ + v) · R(i - j)) / √d

GTrXL normalises each sublayer's input instead of its output, and joins it to the stream by a
GRU-type gate instead of a sum. The gates start nearly shut, so the agent begins as a reactive
policy and brings in memory as it pays.

PPO is explained in ppo.py. Memory changes two things. A minibatch is a few environments' whole
rollouts, in order. And training replays them from the state that the rollout began with, forgetting
wherever an episode began. So before any learning it computes the very policy that acted, which
`losses/logprob_drift` checks. The state carries over to the next rollout, but no gradient does.

`Args` is `Settings` plus the flags of every script, such as --gym-id. It and the other names that
the lesson does not define (`Envs`, `Run`, `take`, ...) are in the plumbing, below `train`.

Papers: PPO, arXiv 1707.06347. Transformer-XL, arXiv 1901.02860. GTrXL, arXiv 1910.06764.
Shapes: B environments, T steps, D features, H heads of d features, W steps of memory, Q of a block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, einsum, nn

Tensors = dict[str, Tensor]  # an observation's parts, or a core's state, with environments first

# ------------------------------------------- Arguments --------------------------------------------


@dataclass
class PPOSettings:
    """PPO's flags, the same for every architecture. PRESETS adapts them to the task's suite."""

    total_timesteps: Count = 500_000  # environment steps, rounded down to whole rollouts
    num_envs: Count = 16  # environments that are stepped together
    num_steps: Count = 128  # steps of each environment in a rollout
    num_minibatches: Count = 4  # gradient steps in an epoch
    update_epochs: Count = 4  # passes over each rollout
    learning_rate: float = 1e-3  # Adam's rate at the start
    anneal_lr: bool = True  # move the rate linearly to --final-lr
    final_lr: float = 0.0  # the rate at the end
    steer_kl: float = 0.0  # scale the rate down while updates move the policy by more than this KL; 0 is off
    muon: bool = False  # step the weight matrices by Muon, and only the other weights by Adam
    gamma: Fraction = 0.99  # the discount γ
    gae: bool = True  # use generalised advantage estimation; without it λ = 1
    gae_lambda: Fraction = 0.95  # its λ
    norm_adv: bool = True  # standardise the advantages of each minibatch
    adv_floor: float = 0.2  # but divide them by no less than this; 0 gives the textbook's loss
    amsgrad: bool = True  # Adam keeps its largest divisor, so that small gradients make small steps
    clip_coef: float = 0.2  # the clipping range ε
    clip_vloss: bool = True  # clip the change of the value by ε too
    ent_coef: float = 0.01  # the weight of the entropy bonus at the start (also --init-ent-coef)
    final_ent_coef: float | None = None  # its weight at the end; by default it is constant
    vf_coef: float = 0.5  # the weight of the value loss
    max_grad_norm: float = 0.5  # clip the gradient to this norm; 0 turns clipping off
    target_kl: float | None = None  # stop an update after an epoch that ends beyond this KL
    hidden_dim: Count = 64  # the width of the encoder and the heads
    layer_norm: bool = False  # normalise the encoder's features, and the heads' inputs
    init_log_std: Signed | None = None  # Box actions: the first log deviation; by default 0
    bfloat16: bool = False  # on a CPU that has it, the convolutions and Muon multiply in bfloat16
    cuda_graphs: bool = True  # on a GPU, replay acting and learning as CUDA graphs
    save_interval: Count = 50  # updates between checkpoints; there is also one every five minutes

    @property
    def batch_size(self) -> int:
        return self.num_envs * self.num_steps

    def defaults(self, suite: str) -> Args:
        """The settings that this command line starts from."""
        return Args(**PRESETS.get(suite, {}))


PRESETS: dict[str, dict[str, Any]] = {
    "atari": dict(
        total_timesteps=10**7,
        num_envs=64,
        num_steps=32,
        update_epochs=2,
        learning_rate=8e-4,
        steer_kl=0.02,
        muon=True,
        gae_lambda=0.8,
        clip_vloss=False,
        vf_coef=2.0,
        hidden_dim=256,
        layer_norm=True,
        bfloat16=True,
        norm_reward=False,
        clip_rewards=True,  # the games' scores differ too widely
    ),
    "mujoco": dict(
        total_timesteps=10**6, num_minibatches=8, update_epochs=10, clip_vloss=False, ent_coef=0.0, init_log_std=-0.75
    ),
    "box2d": dict(learning_rate=3e-3, gamma=0.997, gae_lambda=0.97, clip_vloss=False, ent_coef=0.003),
    "minigrid": dict(total_timesteps=2_000_000, num_envs=64, num_steps=64, learning_rate=3e-3, ent_coef=0.02),
    "vizdoom": dict(num_steps=32, learning_rate=4e-4, hidden_dim=128, norm_images=True),
}


@dataclass
class Settings(PPOSettings):
    """Train PPO with TrXL or GTrXL. Give --gym-id before --help to see that task's defaults."""

    gating: bool = False  # GTrXL instead of TrXL
    trxl_num_layers: Count = 1  # the layers (also --num-layers); their width is --hidden-dim (also --trxl-dim)
    trxl_num_heads: Count = 2  # attention heads, which must divide the width
    trxl_ff_dim: Count | None = None  # the feed-forward networks' width; by default 2 × the layers'
    trxl_memory_length: Count = 64  # W, the earlier steps that each layer can attend to
    # a sinusoid of the distance, one of the episode's step, a vector for each distance, or nothing
    trxl_positional_encoding: Literal["relative", "absolute", "learned", "none"] = "relative"


ALIASES = {"env-id": "gym-id", "obs-stack": "frame-stack", "init-ent-coef": "ent-coef"}
ALIASES |= {"trxl-dim": "hidden-dim", "num-layers": "trxl-num-layers"}

# ---------------------------------------------- Core ----------------------------------------------


def sinusoid(positions: Tensor, width: int) -> Tensor:
    """[...] → [..., width]: sines and cosines with wavelengths from 2π to 10,000 × 2π."""
    frequencies = 10_000 ** (-torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions[..., None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], -1)[..., :width]


def banded_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Each query [B, H, T, d] attends to its own key and the W before it, of [B, H, W + T, d].

    `bias` [B, H, T, W + 1], oldest key first, is added to the scores. For one step that is plain
    attention. More steps go in blocks, each with only the keys that it can reach, so that the cost
    is linear in T.
    """
    _, heads, length, _ = q.shape
    if length == 1:  # softmax(q kᵀ / √d + bias) v
        return F.scaled_dot_product_attention(q, k, v, bias)
    window = bias.shape[3] - 1
    block = min(length, window, 64)
    if missing := -length % block:
        q, k, v, bias = (F.pad(x, (0, 0, 0, missing)) for x in (q, k, v, bias))
    q, k, v, bias = (x.flatten(0, 1) for x in (q, k, v, bias))
    q, bias = (x.unflatten(1, (-1, block)) for x in (q, bias))  # [B H, blocks, Q, ·]
    k, v = (x.unfold(1, window + block, block).mT for x in (k, v))  # [B H, blocks, W + Q, d]
    # Query i's keys begin at column i. To shift row i of the bias that far, pad each row with -∞,
    # and read the same numbers again as rows that are one shorter.
    padded = F.pad(bias, (0, block), value=-math.inf)  # [B H, blocks, Q, W + Q + 1]
    band = padded.flatten(2)[..., :-block].unflatten(2, (block, -1))  # [B H, blocks, Q, W + Q]
    y = F.scaled_dot_product_attention(q, k, v, band)
    return y.flatten(1, 2).unflatten(0, (-1, heads))[:, :, :length]


class Attention(nn.Module):
    """Transformer-XL's multi-head attention over a window of memory."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        D, W = args.hidden_dim, args.trxl_memory_length
        self.heads = args.trxl_num_heads
        self.encoding = args.trxl_positional_encoding
        self.query = nn.Linear(D, D, bias=False)
        self.key_value = nn.Linear(D, 2 * D, bias=False)
        self.out = nn.Linear(D, D, bias=False)
        self.kernel, _ = pick_kernel("attention_numba", args, banded_attention)  # fast/'s equal
        if self.encoding in ("relative", "learned"):
            self.u = nn.Parameter(torch.zeros(self.heads, 1, D // self.heads))
            self.v = nn.Parameter(torch.zeros(self.heads, 1, D // self.heads))
        if self.encoding == "relative":
            self.position = nn.Linear(D, D, bias=False)
            distances = torch.arange(W, -1, -1)
            self.register_buffer("sinusoids", sinusoid(distances, D), persistent=False)
        if self.encoding == "learned":
            self.table = nn.Parameter(0.02 * torch.randn(W + 1, D))
        # torch's default leaves the past too faint.
        sharp = 4 if args.gating else 2  # so that a head picks out a few steps
        weights = self.query.weight, *self.key_value.weight.detach().split(D), self.out.weight
        for weight, square in zip(weights, (sharp, sharp, 2, 2)):
            nn.init.orthogonal_(weight, math.sqrt(square))

    def split_heads(self, x: Tensor) -> Tensor:
        """[..., T, D] → [..., H, T, d]"""
        return x.unflatten(-1, (self.heads, -1)).transpose(-3, -2)

    def project(self, memory: Tensor) -> Tensors:
        """All that depends only on the memory [B, W, D] and the weights. Acting caches it."""
        k, v = map(self.split_heads, self.key_value(memory).chunk(2, -1))
        if self.encoding not in ("relative", "learned"):
            return {"k": k, "v": v}
        R = self.table if self.encoding == "learned" else self.position(self.sinusoids)
        return {"k": k, "v": v, "R": self.split_heads(R)}

    def forward(self, x: Tensor, cache: Tensors, mask: Tensor) -> tuple[Tensor, Tensors]:
        length = x.shape[1]
        q = self.split_heads(self.query(x))
        new_k, new_v = map(self.split_heads, self.key_value(x).chunk(2, -1))
        k = torch.cat([cache["k"], new_k], 2)  # [B, H, W + T, d]
        v = torch.cat([cache["v"], new_v], 2)
        bias = mask.expand(-1, self.heads, -1, -1)
        if "R" in cache:  # the score by distance
            bias = bias + einsum("bhtd,hwd->bhtw", (q + self.v) / math.sqrt(q.shape[3]), cache["R"])
            q = q + self.u
        fused = self.kernel and length > 1 and q.is_cpu and q.dtype == torch.float32
        y = (self.kernel if fused else banded_attention)(q, k, v, bias).transpose(1, 2).flatten(2)  # [B, T, D]
        return self.out(y), cache | {"k": k[:, :, length:], "v": v[:, :, length:]}


class Gate(nn.Module):
    """GTrXL's GRU-type gate, which updates the stream x by a sublayer's output y."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.from_y = nn.Linear(width, 3 * width, bias=False)
        self.from_x = nn.Linear(width, 2 * width, bias=False)
        self.from_reset_x = nn.Linear(width, width, bias=False)
        self.bias = nn.Parameter(torch.full((width,), 2.0))  # z starts near 0.12: x mostly stays
        self.tanh = nn.Tanh()

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        r_y, z_y, h_y = self.from_y(y).chunk(3, -1)
        r_x, z_x = self.from_x(x).chunk(2, -1)
        r = torch.sigmoid(r_y + r_x)
        z = torch.sigmoid(z_y + z_x - self.bias)
        h = self.tanh(h_y + self.from_reset_x(r * x))
        return torch.lerp(x, h, z)  # (1 - z) x + z h


class Layer(nn.Module):
    """Attention, then a feed-forward network."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        D = args.hidden_dim
        inner = args.trxl_ff_dim or 2 * D
        self.gating = args.gating
        self.attention = Attention(args)
        self.feed_forward = nn.Sequential(nn.Linear(D, inner), nn.ReLU(), nn.Linear(inner, D))
        self.norm1, self.norm2 = nn.LayerNorm(D), nn.LayerNorm(D)
        if self.gating:
            self.gate1, self.gate2 = Gate(D), Gate(D)

    def forward(self, x: Tensor, memory: Tensor, cache: Tensors, mask: Tensor) -> tuple[Tensor, Tensors]:
        cache = cache or self.attention.project(self.norm1(memory) if self.gating else memory)
        if self.gating:  # GTrXL
            y, cache = self.attention(self.norm1(x), cache, mask)
            x = self.gate1(x, y.relu())
            y = self.feed_forward(self.norm2(x))
            return self.gate2(x, y.relu()), cache
        y, cache = self.attention(x, cache, mask)
        x = self.norm1(x + y)
        return self.norm2(x + self.feed_forward(x)), cache


class Core(nn.Module):
    """A stack of layers. Its state is each layer's last W inputs, and the episode's age in steps.

    It also leaves the keys, the values and R in the state, under names that begin with "cache", so
    that acting need not compute them again. A rollout begins without those: training projects the
    memory afresh, as Transformer-XL does.
    """

    kernel: Any = None  # acts in one fused call, where fast/ has one that agrees with `forward`
    lr_scale = 1.0  # the core's learning rate, relative to the rest of the agent's

    def __init__(self, args: Args) -> None:
        super().__init__()
        check_heads(args)
        self.output_dim = args.hidden_dim
        self.window = args.trxl_memory_length
        self.absolute = args.trxl_positional_encoding == "absolute"
        self.layers = nn.ModuleList(Layer(args) for _ in range(args.trxl_num_layers))
        self.kernel, self.backend = pick_kernel("trxl_numba", args, self)

    def initial_state(self, batch: int) -> Tensors:
        blank = next(self.parameters()).new_zeros(batch, self.window, self.output_dim)
        age = blank.new_zeros(batch, dtype=torch.long)
        return {"age": age} | {f"memory{n}": blank for n in range(len(self.layers))}

    def forward(self, x: Tensor, state: Tensors, starts: Tensor) -> tuple[Tensor, Tensors]:
        """Map x [B, T, D] to [B, T, D] and the next state. `starts` [B, T] marks new episodes."""
        length = x.shape[1]
        acting = length == 1 and "cache0.k" in state and not torch.is_grad_enabled()
        if self.kernel and acting and x.is_cpu and x.dtype == torch.float32:
            return self.kernel(self, x, state, starts)

        # A step may look back as far as its age, which is 0 at the start of an episode.
        steps = torch.arange(length, device=x.device)
        starts = starts.to(x.device, non_blocking=x.is_cuda)
        began = torch.where(starts, steps, -state["age"][:, None]).cummax(1).values
        age = steps - began  # [B, T]
        distances = torch.arange(self.window, -1, -1, device=x.device)
        too_old = distances > age[:, None, :, None]  # [B, 1, T, W + 1]
        mask = torch.where(too_old, -math.inf, 0.0).to(x.dtype)
        if self.absolute:
            x = x + sinusoid(age, self.output_dim)

        next_state = {"age": age[:, -1] + 1}
        for n, layer in enumerate(self.layers):
            memory = state[f"memory{n}"]
            next_state[f"memory{n}"] = torch.cat([memory[:, length:], x[:, -self.window :]], 1)
            prefix = f"cache{n}."
            cache = {key.removeprefix(prefix): state[key] for key in state if prefix in key}
            x, cache = layer(x, memory, cache, mask)
            next_state |= {prefix + name: value for name, value in cache.items()}
        return x, next_state


# --------------------------------------------- Agent ----------------------------------------------


def orthogonal(layer: Any, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class ConvNet(nn.Module):
    """The convolutions of DQN (Mnih et al. 2015), or finer ones for images too small for those."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        *sides, channels = shape
        nature = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]
        fine = [(16, 3, 1, 1), (32, 3, 2, 1)]
        self.layers = nn.Sequential()
        for filters, kernel, stride, padding in nature if min(sides) >= 36 else fine:
            conv = nn.Conv2d(channels, filters, kernel, stride, padding)
            self.layers.extend([orthogonal(conv), nn.ReLU(inplace=True)])
            channels = filters
            sides = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
        self.size = channels * math.prod(sides)

    def forward(self, images: Tensor) -> Tensor:
        """[..., height, width, channels] → [..., size]. Channels stay last in memory, for speed."""
        x = images.flatten(0, -4).permute(0, 3, 1, 2).float()
        x = self.layers(x.div_(255) if images.dtype == torch.uint8 else x)
        return x.permute(0, 2, 3, 1).reshape(*images.shape[:-3], -1)


class RoundedConvNet(ConvNet):
    """Twice as fast, on a CPU that has bfloat16. An image is rounded alike in any batch, so nothing drifts."""

    def forward(self, images: Tensor) -> Tensor:
        with in_bfloat16():
            return super().forward(images).float()


class Encoder(nn.Module):
    """Turns each part of an observation, a vector or an image, into D features, and adds them."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], args: Args) -> None:
        super().__init__()
        width = args.hidden_dim
        self.parts = nn.ModuleDict()
        for name, shape in shapes.items():
            if name == "vector":
                self.parts[name] = orthogonal(nn.Linear(shape[0], width))
            else:
                convs = RoundedConvNet(shape) if args.bfloat16 else ConvNet(shape)
                self.parts[name] = nn.Sequential(convs, orthogonal(nn.Linear(convs.size, width)))
        self.norm = nn.LayerNorm(width) if args.layer_norm else nn.Identity()
        self.activation = nn.ReLU() if "image0" in shapes else nn.Tanh()

    def forward(self, obs: Tensors) -> Tensor:
        first, *others = (part(obs[name]) for name, part in self.parts.items())
        return self.activation(self.norm(sum(others, first)))


class Categorical(nn.Module):
    """The policy over independent choices: one for Discrete actions, several for MultiDiscrete."""

    padding: Tensor  # [choices, most options]; it rules out the options that a choice lacks

    def __init__(self, options: list[int]) -> None:
        super().__init__()
        self.size = len(options) * max(options)
        absent = torch.arange(max(options)) >= torch.tensor(options)[:, None]
        self.register_buffer("padding", -1e9 * absent, persistent=False)

    def sample(self, logits: Tensor, greedy: bool = False) -> Tensor:
        logits = logits.unflatten(-1, self.padding.shape) + self.padding
        if greedy:
            return logits.argmax(-1)
        # With noise from Exp(1), the largest p / noise falls on each option with chance p.
        return (logits.softmax(-1) / torch.empty_like(logits).exponential_()).argmax(-1)

    def logprob_and_entropy(self, logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = (logits.unflatten(-1, self.padding.shape) + self.padding).log_softmax(-1)
        logprob = logprobs.gather(-1, actions[..., None]).sum((-2, -1))
        entropy = -(logprobs.exp() * logprobs).sum((-2, -1))
        return logprob, entropy


class Gaussian(nn.Module):
    """The policy over Box actions. The network gives the mean; the deviation is a parameter."""

    def __init__(self, size: int, log_std: float = 0.0) -> None:
        super().__init__()
        self.size = size
        self.log_std = nn.Parameter(torch.zeros(size) + log_std)

    def sample(self, mean: Tensor, greedy: bool = False) -> Tensor:
        return mean if greedy else mean + self.log_std.exp() * torch.randn_like(mean)

    def logprob_and_entropy(self, mean: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_norm = self.log_std.sum() + self.size * math.log(2 * math.pi) / 2
        logprob = -((actions - mean) / self.log_std.exp()).square().sum(-1) / 2 - log_norm
        entropy = (log_norm + self.size / 2).expand_as(logprob)
        return logprob, entropy


def make_distribution(space: gym.Space, log_std: float | None = None) -> Categorical | Gaussian:
    if isinstance(space, spaces.Box):
        return Gaussian(math.prod(space.shape), log_std or 0.0)
    _, options = discrete_range(space)
    return Categorical(options.tolist())


def make_head(inputs: int, width: int, activation: nn.Module, outputs: int, gain: float) -> nn.Module:
    hidden = orthogonal(nn.Linear(inputs, width))
    return nn.Sequential(hidden, activation, orthogonal(nn.Linear(width, outputs), gain))


class Agent(nn.Module):
    """Encoder → memory core → actor and critic."""

    def __init__(self, args: Args, envs: Envs) -> None:
        super().__init__()
        self.encoder = Encoder(envs.shapes, args)
        self.core = Core(args)
        self.norm = nn.LayerNorm(self.core.output_dim) if args.layer_norm else nn.Identity()
        self.distribution = make_distribution(envs.action_space, args.init_log_std)
        head = (self.core.output_dim, args.hidden_dim, self.encoder.activation)
        self.actor = make_head(*head, outputs=self.distribution.size, gain=0.01)
        self.critic = make_head(*head, outputs=1, gain=1.0)

    def forward(self, obs: Tensors, state: Tensors, starts: Tensor) -> tuple[Tensor, Tensor, Tensors]:
        """For observations [B, T, ...]: logits or means [B, T, ·], values [B, T], next state."""
        features, state = self.core(self.encoder(obs), state, starts)
        features = self.norm(features)
        policy = mask_illegal(self.actor(features), obs)  # if the task has an action mask
        return policy, self.critic(features).squeeze(-1), state

    def step(self, obs: Tensors, state: Tensors, starts: Tensor) -> tuple[Tensor, Tensor, Tensors]:
        """The same call for a single step, [B, ...], as a sequence with T = 1."""
        sequence = {name: part[:, None] for name, part in obs.items()}
        policy, value, state = self(sequence, state, starts[:, None])
        return policy[:, 0], value[:, 0], state

    def act(self, obs: Tensors, state: Tensors, starts: Tensor, greedy: bool = False) -> tuple[Tensor, Tensors]:
        """Actions and the next state, for playing a trained agent."""
        policy, _, state = self.step(obs, state, starts)
        return self.distribution.sample(policy, greedy), state


# -------------------------------------------- Learning --------------------------------------------


class Rollout(NamedTuple):
    """What the agent saw and did, as [B, T, ...], and the state [B, ...] that it began with."""

    obs: Tensors
    actions: Tensor
    logprobs: Tensor
    values: Tensor
    advantages: Tensor
    starts: Tensor  # which steps begin an episode; on the CPU, so that reading it waits for no GPU
    state: Tensors


@torch.inference_mode()
def collect_rollout(agent: Agent, envs: Envs, state: Tensors, args: Args, meters: Meters) -> tuple[Rollout, Tensors]:
    """Play --num-steps steps in every environment. Returns them, and the state to go on from."""
    # Only ppo_trxl.py's core caches work in its state. The last update has made that stale.
    state = {name: value for name, value in state.items() if not name.startswith("cache")}
    first_state = state
    steps = []
    for _ in range(args.num_steps):
        obs, start = envs.obs, envs.starts
        with meters.acting:
            policy, value, state = agent.step(obs, state, start)
            action = agent.distribution.sample(policy)
        reward, done, cut_off, final_obs = envs.step(action)  # done includes cut_off; sets envs.obs
        if final_obs is not None:  # a time limit is no true end: add the value of what was to come
            _, final_value, _ = agent.step(final_obs, state, torch.zeros_like(start))
            reward = reward + args.gamma * cut_off * final_value
        steps.append((obs, start, policy, action, value, reward, done))

    obs, starts, policies, actions, values, rewards, dones = map(stack_steps, zip(*steps))
    logprobs, _ = agent.distribution.logprob_and_entropy(policies, actions)
    _, last_value, _ = agent.step(envs.obs, state, envs.starts)
    lam = args.gae_lambda if args.gae else 1
    advantages = estimate_advantages(rewards, values, dones, last_value, args.gamma, lam)
    return Rollout(obs, actions, logprobs, values, advantages, starts.cpu(), first_state), state


def estimate_advantages(
    rewards: Tensor, values: Tensor, dones: Tensor, last_value: Tensor, gamma: float, lam: float
) -> Tensor:
    """GAE (arXiv 1506.02438) over [B, T]: Aₜ = δₜ + γλ Aₜ₊₁, with δₜ = rₜ + γ Vₜ₊₁ - Vₜ."""
    next_values = torch.cat([values[:, 1:], last_value[:, None]], 1)
    discounts = gamma * ~dones  # nothing passes back across an episode's end
    td_errors = rewards + discounts * next_values - values
    advantages = [torch.zeros_like(last_value)]
    for td_error, weight in reversed(each_step(td_errors, lam * discounts)):
        advantages.insert(0, td_error + weight * advantages[0])
    return stack_steps(advantages[:-1])


def ppo_loss(
    logprobs: Tensor, entropy: Tensor, values: Tensor, old: Rollout, ent_coef: float | Tensor, args: Args
) -> tuple[Tensor, Tensors]:
    """The loss of the present policy and values on a minibatch, and its diagnostics."""
    eps = args.clip_coef
    returns = old.advantages + old.values
    advantages = old.advantages
    if args.norm_adv:
        # Tiny advantages are the critic's noise: all episodes are perfect, or none has paid. The
        # floor keeps that noise small. The entropy bonus shrinks alike, or it would take over.
        spread = advantages.std() + 1e-8
        divisor = spread.clamp(min=args.adv_floor)
        advantages = (advantages - advantages.mean()) / divisor
        ent_coef = ent_coef * (spread / divisor)

    log_ratio = logprobs - old.logprobs
    ratio = log_ratio.exp()
    policy_loss = -torch.min(ratio * advantages, ratio.clamp(1 - eps, 1 + eps) * advantages).mean()

    errors = (values - returns).square()
    if args.clip_vloss:
        clipped_values = values.clamp(old.values - eps, old.values + eps)
        errors = torch.max(errors, (clipped_values - returns).square())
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


def minibatches(rollout: Rollout, count: int) -> Iterator[Rollout]:
    """Deal the rollout's rows, shuffled, into `count` equal minibatches."""
    for rows in torch.randperm(len(rollout.actions)).chunk(count):
        yield Rollout(*(take(x, rows) for x in rollout))


def update(agent: Agent, optimizer: torch.optim.Optimizer, rollout: Rollout, ent_coef: float, args: Args) -> Tensors:
    """Learn from one rollout. Each row is a whole sequence, replayed from its first state."""
    history = []
    for _ in range(args.update_epochs):
        for batch in minibatches(rollout, args.num_minibatches):
            policy, values, _ = agent(batch.obs, batch.state, batch.starts)
            logprobs, entropy = agent.distribution.logprob_and_entropy(policy, batch.actions)
            loss, stats = ppo_loss(logprobs, entropy, values, batch, ent_coef, args)
            stats["grad_norm"] = descend(optimizer, loss, args.max_grad_norm)
            history.append(stats)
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
    """Means over the minibatches. Drift is the first one's, whose weights are those that acted."""
    means = {f"losses/{tag}": torch.stack([x[tag] for x in history]).mean() for tag in history[0]}
    returns = rollout.advantages + rollout.values
    unexplained = rollout.advantages.var(correction=0) / (returns.var(correction=0) + 1e-8)
    return means | {
        "losses/logprob_drift": history[0]["logprob_drift"],
        "losses/explained_variance": 1 - unexplained,
        "charts/mean_value": rollout.values.mean(),
    }


def orthogonalise(matrix: Tensor) -> Tensor:
    """U S Vᵀ → about U Vᵀ. Each round applies a polynomial to S that draws all its values towards 1."""
    if matrix.shape[0] > matrix.shape[1]:  # the products are smaller the other way round
        return orthogonalise(matrix.T).T
    x = matrix / (matrix.norm() + 1e-7)  # now S ≤ 1
    for _ in range(5):
        gram = x @ x.T
        factor = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.addmm(x, factor, x, beta=3.4445)  # S ← 3.4445 S - 4.775 S³ + 2.0315 S⁵
    return x


class Muon(torch.optim.Adam):
    """Steps each weight matrix equally far in all directions of its gradient (Jordan et al. 2024).

    Frames are mostly background, so a few directions hold nearly all of a gradient. Adam's steps
    along those use up the update's KL, and leave little for what is small, such as a ball.
    """

    def __init__(self, *settings: Any, bfloat16: bool, **named: Any) -> None:
        super().__init__(*settings, **named)
        self.bfloat16 = bfloat16

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                is_matrix = weight.ndim > 1 and min(weight.flatten(1).shape) >= 32
                if is_matrix and weight.grad is not None:
                    self.step_matrix(weight, weight.grad, group["lr"])
                    weight.grad = None  # so that Adam passes over it
        return super().step(closure)

    def step_matrix(self, weight: Tensor, gradient: Tensor, rate: float | Tensor) -> None:
        if not self.state[weight]:  # under Adam's names, which loading a checkpoint expects
            self.state[weight] = {"step": weight.new_zeros(()), "exp_avg": torch.zeros_like(weight)}
        momentum = self.state[weight]["exp_avg"].lerp_(gradient, 0.1)
        ahead = gradient.lerp(momentum, 0.9).flatten(1)  # Nesterov's look ahead
        with in_bfloat16(self.bfloat16):
            direction = orthogonalise(ahead).float()
        size = rate * math.sqrt(max(ahead.shape))  # an entry then moves by about `rate`
        weight -= size * direction.reshape(weight.shape)


def make_optimizer(agent: Agent, args: Args) -> torch.optim.Optimizer:
    """The core is a group of its own, whose rate `anneal` multiplies by its `scale`."""
    outside = [x for name, x in agent.named_parameters() if not name.startswith("core.")]
    core = {"params": list(agent.core.parameters()), "scale": agent.core.lr_scale}
    groups = [{"params": outside, "scale": 1.0}, core]
    kind = partial(Muon, bfloat16=args.bfloat16) if args.muon else torch.optim.Adam
    return kind(groups, args.learning_rate, eps=1e-5, amsgrad=args.amsgrad, fused=True)


def anneal(optimizer: torch.optim.Optimizer, progress: float, args: Args) -> tuple[float, float]:
    """Set the rates for this part of the run. Returns the base rate and the entropy's weight."""
    final_rate = args.final_lr if args.anneal_lr else args.learning_rate
    rate = args.learning_rate + progress * (final_rate - args.learning_rate)
    rate *= optimizer.param_groups[0].get("throttle", 1.0)  # which `steer` sets
    for group in optimizer.param_groups:
        group["lr"] = rate * group.get("scale", 1.0)
    final_ent_coef = args.ent_coef if args.final_ent_coef is None else args.final_ent_coef
    return rate, args.ent_coef + progress * (final_ent_coef - args.ent_coef)


def steer(optimizer: torch.optim.Optimizer, kl: float, target: float) -> None:
    """Throttle the rate after an update that moved the policy too far, and ease off after a timid one."""
    saved = optimizer.param_groups[0]  # what is kept here is in every checkpoint
    throttle = saved.get("throttle", 1.0)
    if kl > 1.25 * target:
        saved["throttle"] = max(0.9 * throttle, 0.01)
    elif kl < 0.8 * target:
        saved["throttle"] = min(1.05 * throttle, 1.0)


def train(args: Args) -> dict[str, Any]:
    """Run PPO, and return the run's summary. `Run` logs, saves and resumes."""
    check_args(args)
    envs = set_up(args)
    agent = Agent(args, envs).to(envs.device)
    optimizer = make_optimizer(agent, args)
    state = agent.core.initial_state(args.num_envs)
    backend = speed_up(agent, args, agent.core.backend)
    collect, learn = getattr(agent, "shortcuts", (collect_rollout, update))  # fast/'s equals, until you edit them
    with Run(args, envs, agent, backend, optimizer=optimizer) as run:
        while run.meters.global_step + args.batch_size <= args.total_timesteps:
            rate, ent_coef = anneal(optimizer, run.meters.global_step / args.total_timesteps, args)
            rollout, state = collect(agent, envs, state, args, run.meters)
            with run.meters.updating:
                tags = learn(agent, optimizer, rollout, ent_coef, args)
            if args.steer_kl:
                steer(optimizer, float(tags["losses/approx_kl"]), args.steer_kl)
            schedule = {"charts/learning_rate": rate, "charts/ent_coef": ent_coef}
            run.log(args.batch_size, tags | schedule)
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
from contextlib import ExitStack, suppress
from dataclasses import asdict, fields
from datetime import datetime
from pathlib import Path
from shutil import copytree, ignore_patterns
from types import ModuleType

import filelock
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
STOCK_DIGEST = "1afe522524425280"  # this script's digest as scripts/sync.py left it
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
class PPOArgs(PPOSettings, CommonArgs):
    __doc__ = PPOSettings.__doc__


@dataclass
class Args(Settings, PPOArgs):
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


def in_bfloat16(wanted: bool = True) -> torch.autocast:
    """A `with` block in which the CPU multiplies in bfloat16, if it has instructions for that."""
    is_fast = torch.cpu._is_avx512_bf16_supported()
    return torch.autocast("cpu", torch.bfloat16, enabled=wanted and is_fast, cache_enabled=False)


def legal_actions(space: gym.Space, masks: list[Any]) -> np.ndarray:
    """Each environment's mask, laid out as the policy's logits are: [B, choices × most options]. None allows all."""
    _, options = discrete_range(space)
    legal = np.tile(np.ravel(np.arange(options.max()) < options[:, None]), (len(masks), 1))
    for row, mask in zip(legal, masks):
        row[row.copy()] = mask is None or (np.hstack(mask) if isinstance(mask, (tuple, list)) else np.ravel(mask))
    return legal


def mask_illegal(scores: Tensor, obs: Tensors) -> Tensor:
    """Logits or Q-values, with -1e9 for each action that the newest mask in `obs` forbids."""
    return torch.where(obs["mask"][..., -scores.shape[-1] :], scores, -1e9) if "mask" in obs else scores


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


def leaves(space: Any, batch: Any) -> Iterator[tuple[gym.Space, Any]]:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, batch[key])
    elif type(space).__name__ != "MissionSpace":  # MiniGrid's instruction is text, which no network here reads
        yield space, batch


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


def each_step(*sequences: Tensor) -> list[tuple[Tensor, ...]]:
    """Tensors [B, T, ...] → for each of the T steps, their parts [B, ...]."""
    return list(zip(*(x.unbind(1) for x in sequences)))  # indexing by t would make the backward pass quadratic


def stack_steps(steps: Any) -> Any:
    """T tensors [B, ...], or T dicts of them → [B, T, ...]."""
    if isinstance(steps[0], dict):
        return {name: torch.stack([step[name] for step in steps], 1) for name in steps[0]}
    return torch.stack(steps, 1)


def take(x: Any, rows: Tensor) -> Any:
    """These rows of a tensor, or of each tensor in a dict."""
    if isinstance(x, dict):
        return {name: take(part, rows) for name, part in x.items()}
    return x.index_select(0, rows.to(x.device, non_blocking=x.is_cuda))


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


def check_batch(args: Args) -> None:
    steps, size, count = args.total_timesteps, args.batch_size, args.num_minibatches
    require(steps >= size, f"--total-timesteps {steps} is less than one rollout: give at least {size}")
    lone = f"--num-minibatches {count} leaves a single advantage to normalise: use fewer, or --no-norm-adv"
    require(size > count or not args.norm_adv, lone)


def check_args(args: Args) -> None:
    check_ranges(args)
    diagnose("check_size", args)
    count, envs = args.num_minibatches, args.num_envs
    fix = f"a minibatch holds whole sequences, so choose a divisor such as {math.gcd(envs, count)}"
    require(envs % count == 0, f"--num-minibatches {count} does not divide --num-envs {envs}: {fix}")
    check_batch(args)


def check_heads(args: Args) -> None:
    require(
        args.hidden_dim % args.trxl_num_heads == 0,
        f"--trxl-num-heads {args.trxl_num_heads} does not divide --trxl-dim {args.hidden_dim}: "
        f"choose a divisor such as {math.gcd(args.hidden_dim, args.trxl_num_heads)}",
    )


def pick_kernel(module: str, args: Any, *plain: Any) -> tuple[Any, str]:
    """The CPU kernel in this module of fast/, if it agrees with the core's own code, or None; and a name for that."""
    fast = (
        import_companion(f"fast.{'fused' if module == 'trxl_numba' else 'kernels'}.{module}")
        if pick_device(args).type == "cpu"
        else None
    )
    kernel = fast and fast.pick(*plain)
    return kernel, "numba" if kernel else "torch"


if __name__ == "__main__":
    main()
