"""PPO with a Transformer-XL (TrXL), or its gated form (GTrXL), as its memory.

    python ppo_trxl.py --gym-id CartPole-v1 --masked-indices 1,3
    python ppo_trxl.py --gym-id MiniGrid-MemoryS11-v0 --gating

A transformer does not compress the past; it looks things up in it. Each layer keeps its last W
inputs, and a step attends to itself and to those of them that belong to its episode. Step i scores
step j by content and by distance, with learned vectors u and v, and a projected sinusoid R:

    score(i, j) = ((qᵢ + u) · kⱼ + (qᵢ + v) · R(i - j)) / √d

GTrXL normalises each sublayer's input instead of its output, and joins it to the stream by a
GRU-type gate instead of a sum, so that the agent can shut out a memory that does not pay.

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
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # idle threads soon sleep; torch reads this as it loads

import gymnasium as gym
import torch
import torch.nn.functional as F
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
    learning_rate: float = 3e-3  # Adam's rate at the start, and the most that --steer-kl allows
    anneal_lr: bool = True  # move the rate linearly to --final-lr
    final_lr: float = 0.0  # the rate at the end
    steer_kl: float = 0.02  # scale the rate down while updates move the policy by more than this KL; 0 is off
    muon: bool = False  # step the weight matrices by Muon, and only the other weights by Adam
    gamma: Fraction = 0.99  # the discount γ
    gae: bool = True  # use generalised advantage estimation; without it λ = 1
    gae_lambda: Fraction = 0.95  # its λ
    norm_adv: bool = True  # standardise the advantages of each minibatch
    adv_floor: float = 0.2  # but divide them by no less than this; 0 gives the textbook's loss
    amsgrad: bool = True  # Adam keeps its largest divisor, so that small gradients make small steps
    clip_coef: float = 0.2  # the clipping range ε
    clip_vloss: bool = False  # clip the change of the value by ε too
    ent_coef: float = 0.01  # the weight of the entropy bonus at the start (also --init-ent-coef)
    final_ent_coef: float | None = None  # its weight at the end; by default it is constant
    vf_coef: float = 0.5  # the weight of the value loss
    max_grad_norm: float = 0.5  # clip the gradient to this norm; 0 turns clipping off
    target_kl: float | None = None  # stop an update after an epoch that ends beyond this KL
    hidden_dim: Count = 64  # the width of the encoder and the heads
    encoder: str | None = None  # in place of `Encoder`: resnet, or your own as my_module:MyEncoder
    encoder_kwargs: str = "{}"  # a JSON object of further arguments for it
    critic_keys: tuple[str, ...] = ()  # keys of the observation or of info for the critic alone, or `masked`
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
        preset = PRESETS.get(suite, {})
        if suite == "batched":
            preset = preset | for_many_envs(self.num_envs)
        return Args(**preset)


PRESETS: dict[str, dict[str, Any]] = {
    "atari": dict(
        total_timesteps=10**7,
        num_envs=64,
        num_steps=32,
        update_epochs=2,
        learning_rate=8e-4,
        muon=True,
        gae_lambda=0.8,
        vf_coef=2.0,
        hidden_dim=256,
        layer_norm=True,
        bfloat16=True,
        norm_reward=False,
        clip_rewards=True,  # the games' scores differ too widely
    ),
    "mujoco": dict(
        total_timesteps=10**6,
        num_minibatches=8,
        update_epochs=10,
        learning_rate=1e-3,  # for five times as many gradient steps
        ent_coef=0.0,
        init_log_std=-0.75,
    ),
    "box2d": dict(learning_rate=1e-3, gamma=0.997, gae_lambda=0.97, ent_coef=0.003),
    "minigrid": dict(total_timesteps=2_000_000, num_envs=64, num_steps=64, ent_coef=0.02),
    "vizdoom": dict(num_steps=32, learning_rate=4e-4, hidden_dim=128, norm_images=True),
    "batched": dict(num_envs=256),
}


def for_many_envs(count: int) -> dict[str, int]:
    """More environments get a shorter rollout, more minibatches and a longer run, so that enough updates remain."""
    steps = min(max(4096 // count, 32), 128)
    minibatches = math.gcd(count, min(max(count // 64, 4), 32))
    return dict(num_steps=steps, num_minibatches=minibatches, total_timesteps=max(100 * count * steps, 10**6))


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
        self.attend = faster(banded_attention, args)  # the function above, or a kernel that equals it
        if self.encoding in ("relative", "learned"):
            self.u = nn.Parameter(torch.zeros(self.heads, 1, D // self.heads))
            self.v = nn.Parameter(torch.zeros(self.heads, 1, D // self.heads))
        distances = torch.arange(W, -1, -1)
        if self.encoding == "relative":
            self.position = nn.Linear(D, D, bias=False)
            self.register_buffer("sinusoids", sinusoid(distances, D), persistent=False)
        if self.encoding == "learned":
            self.table = nn.Parameter(sinusoid(distances, D) / math.sqrt(3))  # as loud as a projected one
        key, value = self.key_value.weight.detach().split(D)
        nn.init.orthogonal_(self.query.weight)
        nn.init.orthogonal_(key)
        nn.init.orthogonal_(value, math.sqrt(2))  # torch's default leaves the past too faint
        nn.init.orthogonal_(self.out.weight, math.sqrt(2))
        if self.encoding in ("relative", "learned"):
            self.favour_recent_steps()

    @torch.no_grad()
    def favour_recent_steps(self, lead: float = 5.0) -> None:
        """Make the first head score the present `lead` above the average distance, and the latest steps next.

        A head that starts by averaging its window gets almost no gradient towards any one step of it.
        """
        R = self.distances()[0]  # [W + 1, d]
        present = R[-1] - R.mean(0)
        self.v[0, 0] = lead * math.sqrt(len(present)) * present / present.square().sum()

    def distances(self) -> Tensor:
        """R, as [H, W + 1, d], from the oldest step to the present."""
        return self.split_heads(self.table if self.encoding == "learned" else self.position(self.sinusoids))

    def split_heads(self, x: Tensor) -> Tensor:
        """[..., T, D] → [..., H, T, d]"""
        return x.unflatten(-1, (self.heads, -1)).transpose(-3, -2)

    def project(self, memory: Tensor) -> Tensors:
        """All that depends only on the memory [B, W, D] and the weights. Acting caches it."""
        k, v = map(self.split_heads, self.key_value(memory).chunk(2, -1))
        if self.encoding not in ("relative", "learned"):
            return {"k": k, "v": v}
        return {"k": k, "v": v, "R": self.distances()}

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
        y = self.attend(q, k, v, bias).transpose(1, 2).flatten(2)  # [B, T, D]
        return self.out(y), cache | {"k": k[:, :, length:], "v": v[:, :, length:]}


class Gate(nn.Module):
    """GTrXL's GRU-type gate, which updates the stream x by a sublayer's output y."""

    def __init__(self, args: Args, bias: float) -> None:
        super().__init__()
        D = args.hidden_dim
        self.from_y = nn.Linear(D, 3 * D, bias=False)
        self.from_x = nn.Linear(D, 2 * D, bias=False)
        self.from_reset_x = nn.Linear(D, D, bias=False)
        self.bias = nn.Parameter(torch.full((D,), bias))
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
            self.gate1 = Gate(args, bias=0.0)  # z starts near ½; behind the paper's 2, the past is too faint to find
            self.gate2 = Gate(args, bias=2.0)  # z starts near 0.12: x mostly stays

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

    lr_scale = 1.0  # the core's learning rate, relative to the rest of the agent's

    def __init__(self, args: Args) -> None:
        super().__init__()
        check_heads(args)
        self.output_dim = args.hidden_dim
        self.window = args.trxl_memory_length
        self.absolute = args.trxl_positional_encoding == "absolute"
        self.layers = nn.ModuleList(Layer(args) for _ in range(args.trxl_num_layers))

    def initial_state(self, batch: int) -> Tensors:
        blank = next(self.parameters()).new_zeros(batch, self.window, self.output_dim)
        age = blank.new_zeros(batch, dtype=torch.long)
        return {"age": age} | {f"memory{n}": blank for n in range(len(self.layers))}

    def forward(self, x: Tensor, state: Tensors, starts: Tensor) -> tuple[Tensor, Tensors]:
        """Map x [B, T, D] to [B, T, D] and the next state. `starts` [B, T] marks new episodes."""
        length = x.shape[1]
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
                gain = math.sqrt(max(width / shape[0], 1))  # features of size 1, however few the inputs are
                self.parts[name] = orthogonal(nn.Linear(shape[0], width), gain)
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


class Mixed(nn.Module):
    """The policy over a Tuple or Dict of both kinds. They are independent, so their logs add up."""

    def __init__(self, numbers: Gaussian, choices: Categorical) -> None:
        super().__init__()
        self.numbers = numbers
        self.choices = choices
        self.size = numbers.size + choices.size

    def sample(self, policy: Tensor, greedy: bool = False) -> Tensor:
        n = self.numbers.size
        numbers = self.numbers.sample(policy[..., :n], greedy)
        choices = self.choices.sample(policy[..., n:], greedy)
        return torch.cat([numbers, choices.to(numbers)], -1)

    def logprob_and_entropy(self, policy: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        n = self.numbers.size
        numbers = self.numbers.logprob_and_entropy(policy[..., :n], actions[..., :n])
        choices = self.choices.logprob_and_entropy(policy[..., n:], actions[..., n:].long())
        return numbers[0] + choices[0], numbers[1] + choices[1]


def make_distribution(space: gym.Space, log_std: float | None = None) -> Categorical | Gaussian | Mixed:
    size = count_numbers(space)  # in its Boxes
    options = count_options(space)  # of each choice in its discrete parts
    if not size:
        return Categorical(options)
    numbers = Gaussian(size, log_std or 0.0)
    return Mixed(numbers, Categorical(options)) if options else numbers


def make_head(inputs: int, width: int, activation: nn.Module, outputs: int, gain: float) -> nn.Module:
    hidden = orthogonal(nn.Linear(inputs, width))
    return nn.Sequential(hidden, activation, orthogonal(nn.Linear(width, outputs), gain))


class Agent(nn.Module):
    """Encoder → memory core → actor and critic."""

    def __init__(self, args: Args, envs: Envs) -> None:
        super().__init__()
        self.encoder = OwnEncoder(envs.shapes, args) if args.encoder else Encoder(envs.shapes, args)
        self.core = Core(args)
        self.norm = nn.LayerNorm(self.core.output_dim) if args.layer_norm else nn.Identity()
        self.distribution = make_distribution(envs.action_space, args.init_log_std)
        head = (self.core.output_dim, args.hidden_dim, self.encoder.activation)
        self.actor = make_head(*head, outputs=self.distribution.size, gain=0.01)
        self.critic = make_head(*head, outputs=1, gain=1.0)
        if envs.privileged_size:  # --critic-keys
            self.insight = Encoder({"vector": (envs.privileged_size,)}, replace(args, hidden_dim=self.core.output_dim))

    def forward(self, obs: Tensors, state: Tensors, starts: Tensor) -> tuple[Tensor, Tensor, Tensors]:
        """For observations [B, T, ...]: logits or means [B, T, ·], values [B, T], next state."""
        features, state = self.core(self.encoder(obs), state, starts)
        features = self.norm(features)
        policy = mask_illegal(self.actor(features), obs)  # if the task has an action mask
        if "privileged" in obs:  # only now, so that the policy cannot depend on it
            features = features + self.insight({"vector": obs["privileged"]})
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


def learn_minibatch(agent: Agent, optimizer: Any, batch: Rollout, ent_coef: float, args: Args) -> Tensors:
    """Take one gradient step, and return its diagnostics. Each row is replayed from its first state."""
    policy, values, _ = agent(batch.obs, batch.state, batch.starts)
    batch, policy, values = without_resets(batch, policy, values)  # some batched tasks spend a step on each
    logprobs, entropy = agent.distribution.logprob_and_entropy(policy, batch.actions)
    loss, stats = ppo_loss(logprobs, entropy, values, batch, ent_coef, args)
    stats["grad_norm"] = descend(optimizer, loss, args.max_grad_norm)
    return stats


def update(
    agent: Agent, optimizer: Any, rollout: Rollout, ent_coef: float, args: Args, learn: Any = learn_minibatch
) -> Tensors:
    """Learn from one rollout."""
    history = []
    for _ in range(args.update_epochs):
        for batch in minibatches(rollout, args.num_minibatches):
            history.append(learn(agent, optimizer, batch, ent_coef, args))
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
    (rollout,) = without_resets(rollout)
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
    # The KL grows with the square of the rate, so its root would hit the target at once. It is noisy: go half as far.
    change = (target / max(kl, 1e-12)) ** 0.25
    change = min(max(change, 0.7), 1.2)
    saved = optimizer.param_groups[0]  # what is kept here is in every checkpoint
    throttle = change * saved.get("throttle", 1.0)
    saved["throttle"] = min(max(throttle, 0.01), 1.0)


def train(args: Args) -> dict[str, Any]:
    """Run PPO, and return the run's summary. `Run` logs, saves and resumes."""
    check_args(args)
    envs = set_up_for_memory(args)  # long episodes lengthen the default --num-steps
    agent = Agent(args, envs).to(envs.device)
    optimizer = make_optimizer(agent, args)
    state = agent.core.initial_state(args.num_envs)
    speed_up(agent, args)
    collect = faster(collect_rollout, args, agent)  # each is the function above, or an equal of it
    learn = faster(learn_minibatch, args, agent)
    with Run(args, envs, agent, optimizer=optimizer) as run:
        while run.meters.global_step + args.batch_size <= args.total_timesteps:
            rate, ent_coef = anneal(optimizer, run.meters.global_step / args.total_timesteps, args)
            rollout, state = collect(agent, envs, state, args, run.meters)
            with run.meters.updating:
                tags = update(agent, optimizer, rollout, ent_coef, args, learn)
            if args.steer_kl:
                steer(optimizer, float(tags["losses/approx_kl"]), args.steer_kl)
            schedule = {"charts/learning_rate": rate, "charts/ent_coef": ent_coef}
            run.log(args.batch_size, tags | schedule)
    return run.summary


# The algorithm ends here. The rest is plumbing, which rightnet's scripts/sync.py copies from plumbing/.

import errno
import hashlib
import importlib
import io
import json
import platform
import random
import re
import shlex
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import asdict, fields
from datetime import datetime
from functools import cache
from itertools import chain, pairwise
from pathlib import Path
from shutil import copytree, ignore_patterns
from types import ModuleType
from typing import ClassVar
from unittest.mock import patch

import filelock
import numpy as np
import tyro
from gymnasium import spaces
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
STOCK_DIGEST = "5cb9fe6d50f95d1a"  # this script's digest as scripts/sync.py left it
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
class PPOArgs(PPOSettings, CommonArgs):
    __doc__ = PPOSettings.__doc__


@dataclass
class Args(Settings, PPOArgs):
    __doc__ = Settings.__doc__


# ------------------------------------------ Environments ------------------------------------------
IS_SQUASHED = False  # whether this script's policy cannot leave [-1, 1]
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


def in_bfloat16(wanted: bool = True) -> torch.autocast:
    """A `with` block in which the CPU multiplies in bfloat16, if it has instructions for that."""
    is_fast = torch.cpu._is_avx512_bf16_supported()
    return torch.autocast("cpu", torch.bfloat16, enabled=wanted and is_fast, cache_enabled=False)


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


def mask_illegal(scores: Tensor, obs: Tensors) -> Tensor:
    """Logits or Q-values, with -1e9 for each action that the newest mask in `obs` forbids."""
    if "mask" not in obs:
        return scores
    newest = obs["mask"][..., -scores.shape[-1] :]
    return torch.where(newest, scores, -1e9)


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


def leaves(space: Any, batch: Any) -> Iterator[tuple[gym.Space, Any]]:
    """The innermost spaces, each with its part of the batch."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, batch[key])
    elif type(space).__name__ != "MissionSpace":  # MiniGrid's instruction is text, which no network here reads
        yield space, batch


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


def users_class(flag: str, name: str, choices: str) -> Any:
    """What my_module:MyClass names."""
    require(bool(re.fullmatch(r"\w[\w.-]*(?<!\.py):\w+", name)), f"{flag} {name} is unknown: {choices}")
    module, _, kind = name.partition(":")
    search_here_first(module)
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        fix = "run from the folder that holds it, and install what it needs"
        raise UsageError(f"{flag} {name} cannot be loaded ({error}): {fix}") from None
    require(hasattr(found, kind), f"{flag} {name}: {found.__file__} has no {kind}: mend that name, or your file's")
    return getattr(found, kind)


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


TRIAL_STEPS = 512  # at each scale, over all environments
FAR_WORSE = 6  # deviations of the reward. Commands that are ten times too large lose 9 to 40, and fitting ones 1 to 4


def choose_reach(envs: Envs) -> None:
    """For a new run. Entries with ranges of one order of magnitude are tried together, while the others rest."""
    ranges = envs.ranges
    in_doubt = ranges.is_wide | (ranges.is_open & IS_SQUASHED)  # any other policy can move as far as it needs
    if envs.reach is not None or not envs.args.rescale_actions or not in_doubt.any():
        return
    reach = np.where(ranges.is_open, 1, np.inf)
    resting = np.where(in_doubt, 0.01, reach)
    widest = np.where(ranges.is_open, 1e7, ranges.radius)
    for magnitude in np.unique(np.log10(widest[in_doubt]).round()):
        group = in_doubt & (np.log10(widest.clip(1)).round() == magnitude)
        if scale := fitting_scale(envs, group, resting, widest[group].max()):
            reach[group] = max(1, scale)
    envs.ended.clear()
    envs.set_reach(reach.tolist())


def fitting_scale(envs: Envs, group: np.ndarray, resting: np.ndarray, widest: float) -> float | None:
    """Play at 0.01, 0.1, 1 and so on, until the next scale is clearly too large. None if none ever is."""
    scales = [10.0**power for power in range(-2, math.ceil(math.log10(widest / 3)))] + [widest]
    before = play_at_random(envs, np.where(group, scales[0], resting))
    changes: list[float] = []
    for scale, larger in pairwise(scales):
        after = play_at_random(envs, np.where(group, larger, resting))
        if is_far_worse(after, before, int(group.sum())):
            return scale if changes else None  # where every action only costs, no scale stands out
        changes.append(abs(usual(after) - usual(before)).mean())
        if changes[-1] < max(changes) / 5:  # the size has ceased to matter, as when the task clips its commands
            return scales[np.argmax(changes)]
        before = after
    return None


def is_far_worse(after: np.ndarray, before: np.ndarray, entries: int) -> bool:
    """The loss from too large commands grows with their number, and the deviation with its root."""
    if not np.isfinite(after).all():
        return True
    deviation = usual(before).std()
    finds_more = after.max() > before.max() + deviation
    loss = usual(before).mean() - usual(after).mean()
    return bool(loss > FAR_WORSE * math.sqrt(entries) * deviation > 0 and not finds_more)


def usual(rewards: np.ndarray) -> np.ndarray:
    return rewards.clip(*np.quantile(rewards, (0.02, 0.98)))


def play_at_random(envs: Envs, reach: np.ndarray) -> np.ndarray:
    """The rewards. The episodes and the draws are the same at each call, so that only the reach differs."""
    count = envs.args.num_envs
    units = action_units(envs.ranges, reach)
    rng = np.random.default_rng(envs.args.seed)
    envs.vector.reset(seed=rng.integers(2**31, size=count).tolist())
    rewards = [random_step(envs, units, rng)[0] for _ in range(max(10, TRIAL_STEPS // count))]
    return np.concatenate(rewards)


def random_step(envs: Envs, units: Any, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A legal step of the raw environments, which no statistic sees. Returns rewards, terminated and truncated."""
    count, space = envs.args.num_envs, envs.action_space
    numbers = len(envs.ranges.radius)
    actions = rng.uniform(-1, 1, (count, numbers))
    if choices := len(count_options(space)):
        masks = [task.legal() for task in envs.observer.maskers] or [None] * count
        legal = legal_actions(space, masks)[:, numbers:].reshape(count, choices, -1)
        picks = (legal + rng.random(legal.shape)).argmax(-1)
        actions = np.hstack([actions, picks]) if numbers else picks
    taken = to_env_actions(space, torch.from_numpy(actions), units)
    reward, terminated, truncated = map(np.array, envs.vector.step(taken)[1:4])
    if (over := terminated | truncated).any():
        envs.vector.reset(options={"reset_mask": over})
    return reward, terminated, truncated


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


def check_batch(args: Args) -> None:
    steps = args.total_timesteps
    size = args.batch_size
    count = args.num_minibatches
    require(steps >= size, f"--total-timesteps {steps} is less than one rollout: give at least {size}")
    lone = f"--num-minibatches {count} leaves a single advantage to normalise: use fewer, or --no-norm-adv"
    require(size > count or not args.norm_adv, lone)


def check_args(args: Args) -> None:
    check_ranges(args)
    assistant().check_settings(args)
    count = args.num_minibatches
    envs = args.num_envs
    fix = f"a minibatch holds whole sequences, so choose a divisor such as {math.gcd(envs, count)}"
    require(envs % count == 0, f"--num-minibatches {count} does not divide --num-envs {envs}: {fix}")
    check_batch(args)


def check_heads(args: Args) -> None:
    require(
        args.hidden_dim % args.trxl_num_heads == 0,
        f"--trxl-num-heads {args.trxl_num_heads} does not divide --trxl-dim {args.hidden_dim}: "
        f"choose a divisor such as {math.gcd(args.hidden_dim, args.trxl_num_heads)}",
    )


def without_resets(batch: Any, *outputs: Tensor) -> tuple[Any, ...]:
    """A Rollout and the agent's outputs for it. If some steps were idle, only the others are left, a row each."""
    if "idle" not in batch.obs:
        return batch, *outputs
    played = ~batch.obs["idle"]
    require(
        int(played.sum()) > 1, "a minibatch holds almost only resets: lower --num-minibatches, or raise --num-steps"
    )
    kept = {name: getattr(batch, name)[played] for name in ("actions", "logprobs", "values", "advantages")}
    obs = {name: part[played] for name, part in batch.obs.items()}
    return batch._replace(obs=obs, **kept), *(x[played] for x in outputs)


def find_encoder(name: str) -> Any:
    if name != "resnet":
        return users_class("--encoder", name, "give my_module:MyEncoder, without a folder or .py, or resnet")
    fix = "run from a checkout, or copy encoders/resnet.py here and give --encoder resnet:ResNet"
    require(type(assistant()) is not Alone, f"--encoder resnet needs rightnet's encoders/: {fix}")
    return importlib.import_module("rightnet.encoders.resnet").ResNet


class OwnEncoder(nn.Module):
    """Gives the user's `network` one batch axis, and images as torch's layers take them: floats, channels first."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], args: Any) -> None:
        super().__init__()
        self.axes = {name: len(shape) for name, shape in shapes.items()}
        self.activation = nn.Tanh() if list(shapes) == ["vector"] else nn.ReLU()  # of the heads
        kind = find_encoder(args.encoder)
        shown = {name: (shape[-1], *shape[:-1]) for name, shape in shapes.items()}
        try:
            self.network = kind(shown, args.hidden_dim, **json.loads(args.encoder_kwargs))
        except (TypeError, ValueError, LookupError, AssertionError, ArithmeticError, RuntimeError) as error:
            call = f"--encoder {args.encoder} cannot be built from {shown}, {args.hidden_dim} and {args.encoder_kwargs}"
            fix = "it must take the shapes, the width, and then the entries of the JSON object in --encoder-kwargs"
            fix = fix if isinstance(error, TypeError) else "choose an encoder that suits these parts"
            raise UsageError(f"{call} ({type(error).__name__}: {error}): {fix}") from None

    def forward(self, obs: Tensors) -> Tensor:
        parts = {}
        for name, axes in self.axes.items():
            leading = obs[name].shape[:-axes]
            x = obs[name].flatten(0, -axes - 1).movedim(-1, 1)
            parts[name] = x / 255 if x.dtype == torch.uint8 else x
        return self.network(parts).reshape(*leading, -1)


def only_keys(space: Any, wanted: set[str]) -> spaces.Dict:
    parts = space.items() if isinstance(space, spaces.Dict) else ()
    kept = [(key, part if key in wanted else only_keys(part, wanted)) for key, part in parts]
    return spaces.Dict([(key, part) for key, part in kept if not isinstance(part, spaces.Dict) or len(part)])


class Privileged:
    """Joins the private parts of an observation, entries of its `info` and its masked entries into one vector."""

    def __init__(self, observer: Observer, vector: Any, first: Any) -> None:
        self.observer = observer
        self.vector = vector
        args: Any = observer.args
        self.args = args
        self.space = only_keys(vector.single_observation_space, private_keys(self.args))
        others = sorted(set(args.critic_keys) - set(keys_in(self.space)))
        self.shows_masked = "masked" in others and bool(self.args.masked_indices)
        self.info_keys = [key for key in others if key != "masked" or not self.shows_masked]
        if self.info_keys:
            require(
                hasattr(vector, "envs") or hasattr(vector, "infos_of"), "--critic-keys cannot read this task's info"
            )
            self.tasks = getattr(vector, "envs", None)  # a fast simulator keeps no infos, so it hands over to these
            first = vector.reset(seed=0)[0]
        self.size = self.read(first).shape[1]
        self.stats = RobustStats((self.size,))

    def read(self, raw: Any) -> np.ndarray:
        """[B, size], in the task's units."""
        columns = [as_columns(part, x) for part, x in leaves(self.space, raw)]
        columns += [self.from_infos(key) for key in self.info_keys]
        if self.shows_masked:
            columns.append(self.observer.split(raw)["vector"][:, self.args.masked_indices])
        return np.hstack([x.reshape(len(x), -1) for x in columns], dtype=float)

    def from_infos(self, key: str) -> np.ndarray:
        try:
            return np.array([task.info[key] for task in self.tasks] if self.tasks else self.vector.infos_of(key), float)
        except KeyError:
            places = "a key of the observation, a key of every info (the reset's too), or `masked` for --masked-indices"
            raise UsageError(f"--critic-keys {key} is not in what {self.args.gym_id} returned: give {places}") from None
        except (TypeError, ValueError):
            raise UsageError(f"--critic-keys {key}: info[{key!r}] must be numbers, always of one shape") from None

    def __call__(self, raw: Any, learn: bool) -> np.ndarray:
        x = self.read(raw)
        require(x.shape[1] == self.size, f"--critic-keys gave {self.size} numbers at first, and now {x.shape[1]}")
        return self.observer.show(self.stats, x, learn, self.args.norm_obs)


def find_privileged(observer: Observer, vector: Any, first: Any) -> Any:
    args: Any = observer.args
    has_any = args.critic_keys or observer.space is not vector.single_observation_space
    return Privileged(observer, vector, first) if has_any else None


LEAST_SPAN = 16  # steps; a window is a multiple of this
LONGEST_ROLLOUT = 1024
LONGEST_WINDOW = 512
FEWEST_UPDATES = 30  # that a longer rollout must leave to a run
SIZED_SUITES = ("other", "popgym", "batched")  # the others' episodes are known, and their presets suit them


class Open(int):
    """A default that the task's episodes may still change. A run's records get a copy, which is a plain number."""

    def __deepcopy__(self, memo: Any) -> int:
        return int(self)


def leave_open(args: Args, flags: list[str], suite: str) -> Args:
    given = {word.partition("=")[0][2:].replace("-", "_") for word in flags}
    if suite in SIZED_SUITES and "num_steps" not in given:
        for name in {"num_steps", "num_envs", "trxl_memory_length"} & vars(args).keys() - given:
            setattr(args, name, Open(getattr(args, name)))
    return args


def choose_spans(length: int, lengths_vary: bool, usual: Any, longest: int = LONGEST_ROLLOUT) -> dict[str, int]:
    """A rollout of one and a half episodes, so that many lie whole in one, and a window of one episode.

    Episodes whose length varies may grow as the agent learns, so for them neither is made shorter than usual.
    """
    least_rollout = usual.num_steps if lengths_vary else 4 * LEAST_SPAN
    least_window = getattr(usual, "trxl_memory_length", 64) if lengths_vary else LEAST_SPAN
    rollout = 2 ** math.ceil(math.log2(max(1.5 * length, 1)))
    window = LEAST_SPAN * math.ceil(length / LEAST_SPAN)
    return {
        "num_steps": max(least_rollout, min(rollout, longest)),
        "trxl_memory_length": max(least_window, min(window, LONGEST_WINDOW)),
    }


def fewer_envs(usual: Any, rollout: int) -> int:
    """A long rollout would leave a short run few updates, so it gets fewer environments, down to eight."""
    count = usual.num_envs
    while count * rollout > 2 * usual.batch_size and count >= 16 and count % (2 * usual.num_minibatches) == 0:
        count //= 2
    return count


def longest_rollout(usual: Any, batch: float, may_drop_envs: bool = True) -> int:
    """The longest whose batch is within `batch` steps, or else the usual one."""
    rollout = LONGEST_ROLLOUT
    while rollout > usual.num_steps:
        count = fewer_envs(usual, rollout) if may_drop_envs else usual.num_envs
        if count * rollout <= batch:
            return rollout
        rollout //= 2
    return usual.num_steps


def episode_length(envs: Envs, most_steps: int) -> int:
    """The length that 95% of random episodes keep within, or 0 unless the task itself ends most of them.

    An episode that a time limit cuts off tells nothing of how far a cue lies from its use.
    """
    count = envs.args.num_envs
    units = action_units(envs.ranges, np.ones(len(envs.ranges.radius)))
    rng = np.random.default_rng(0)  # every seed of a task gets the same answer
    envs.vector.reset(seed=list(range(count)))
    lengths = np.zeros(count, int)  # of each environment's first episode, if the task ended it
    is_first = np.ones(count, bool)
    for step in range(1, most_steps + 1):
        _, terminated, truncated = random_step(envs, units, rng)
        lengths[is_first & terminated] = step
        is_first &= ~(terminated | truncated)
        if np.count_nonzero(is_first | (lengths > 0)) <= count / 2 or not is_first.any():
            break
    envs.ended.clear()
    if np.count_nonzero(lengths) <= count / 2:
        return 0
    lengths[is_first] = most_steps
    return math.ceil(np.percentile(lengths[lengths > 0], 95))


def is_to_be_sized(args: Any) -> bool:
    return isinstance(args.num_steps, Open) and affordable_rollout(args) > args.num_steps


def affordable_rollout(args: Any) -> int:
    return longest_rollout(args, args.total_timesteps / FEWEST_UPDATES, isinstance(args.num_envs, Open))


def fitted_spans(args: Any, length: int) -> dict[str, int]:
    """The open settings that change for episodes of this length."""
    spans = choose_spans(length, True, args, affordable_rollout(args))
    spans["num_envs"] = fewer_envs(args, spans["num_steps"])
    usual = {name: size for name, size in vars(args).items() if isinstance(size, Open)}
    return {name: int(size) for name, size in spans.items() if name in usual and size != usual[name]}


def measure_episodes(envs: Envs) -> int:
    with assistant().keeping_counters(envs.args):
        return episode_length(envs, 2 * affordable_rollout(envs.args))


def set_up_for_memory(args: Args) -> Envs:
    """`set_up`, which also changes `args` to span the task's episodes, unless the command line gave --num-steps."""
    envs = set_up(args)
    length = measure_episodes(envs) if is_to_be_sized(args) else 0
    fitted = fitted_spans(args, length)
    if not fitted:
        return envs
    flags = " ".join(f"--{name.replace('_', '-')} {size}" for name, size in fitted.items())
    vars(args).update(fitted)
    is_short = vars(args)["num_steps"] < length
    caveat = ". Gradients still span less than an episode: --num-steps sets a longer rollout" if is_short else ""
    print(f"note: a random episode lasts up to {length:,} steps, so this run has {flags}{caveat}", file=sys.stderr)
    envs.vector.close()
    assistant().check_settings(args)
    callers_defaults = envs.callers_defaults
    envs = set_up(args)
    envs.callers_defaults = callers_defaults
    return envs


if __name__ == "__main__":
    main()
