"""Deep Q-learning, from plain DQN to Rainbow, with a replay that stores each frame once.

    python dqn_atari.py --gym-id ALE/Breakout-v5
    python dqn_atari.py --gym-id CartPole-v1 --rainbow

DQN learns Q(s, a), the return to expect from an action. It regresses on past transitions, drawn
from a replay, with targets from Q⁻, a copy of Q that is refreshed now and then:

    loss = huber(Q(s, a) - y)  or  (Q(s, a) - y)² / 2,    y = r + γ maxₐ Q⁻(s', a)

To follow plain DQN, read Agent, Replay, next_outcomes, td_loss, fit, learn, play and train.
Each improvement is a flag, and --rainbow is all of them. Outside Atari, three are on by default.

    --double        Q picks the next action; Q⁻ only values it   next_outcomes      arXiv 1509.06461
    --dueling       Q = V + A - mean(A)                          Agent.forward      arXiv 1511.06581
    --num-atoms 51  learn the return's whole distribution        categorical_loss   arXiv 1707.06887
    --n-step 3      y = r + γ r' + γ² r'' + γ³ maxₐ Q⁻(s‴, a)    Replay.batch       arXiv 1710.02298
    --prioritized   replay surprising transitions more often     PrioritizedReplay  arXiv 1511.05952
    --noisy         explore by learned noise in the weights      NoisyLinear        arXiv 1706.10295

`Args` is `Settings` plus the flags of every script, such as --seed. It and the other names that
the lesson does not define (`Envs`, `Run`, ...) are in the plumbing, below the lesson.

Papers: DQN, Mnih et al., Nature 518, 2015. Rainbow, arXiv 1710.02298.
Shapes: B environments or transitions, A actions, Z atoms (1 in plain DQN), K frames in a stack.
"""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # idle threads soon sleep; torch reads this as it loads

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

Tensors = dict[str, Tensor]  # an observation's parts, or a core's state, with environments first

# ------------------------------------------- Arguments --------------------------------------------


@dataclass
class Settings:
    """Train DQN or Rainbow. Give --gym-id and --rainbow before --help to see their defaults."""

    gym_id: str = "ALE/Breakout-v5"  # the task (also --env-id); your own is my_module:MyEnv-v0
    total_timesteps: Count = 10_000_000  # environment steps, in whole multiples of --num-envs
    num_envs: Count = 4  # environments stepped together; the periods below count all their steps
    learning_rate: float = 1e-4  # Adam's rate
    anneal_lr: bool = False  # lower the rate linearly to 0
    adam_eps: float = 1e-8  # Adam's ε
    gamma: Fraction = 0.99  # the discount γ
    batch_size: Count = 32  # transitions in an update
    buffer_size: Count = 500_000  # frames in the replay
    learning_starts: int = 80_000  # steps of random play before the first update
    train_frequency: Count = 4  # steps for each update
    target_network_frequency: Count = 1000  # steps between copies to the target network
    start_e: Fraction = 1.0  # ε, the chance of a random action, at the start
    end_e: Fraction = 0.01  # ε at the end of its decay
    exploration_steps: Count = 1_000_000  # the steps that the decay takes
    huber: bool = True  # Huber's loss, for clipped rewards; --no-huber takes half the squared error
    max_grad_norm: float = 10.0  # clip the gradient to this norm; 0 turns clipping off
    hidden_dim: Count = 512  # the width of the fully connected layers
    rescale_rewards: bool = True  # learn from rewards in units of their usual size

    rainbow: bool = False  # make all six improvements, and the paper's settings, the defaults
    double: bool = False  # double Q-learning
    dueling: bool = False  # separate streams for the state's value and the actions' advantages
    num_atoms: Count = 1  # above 1, learn a distribution over this many returns (also --n-atoms)
    v_min: Signed | None = None  # the lowest of those returns; by default -100 usual rewards
    v_max: Signed | None = None  # the highest; by default 100. Either turns --rescale-rewards off
    n_step: Count = 1  # real rewards in a target
    prioritized: bool = False  # prioritised replay
    priority_alpha: Fraction = 0.5  # draw a transition in proportion to its error to this power
    priority_beta: Fraction = 0.4  # the importance weights' exponent at the start; it rises to 1
    noisy: bool = False  # noisy layers; ε then defaults to 0
    noisy_std: float = 0.5  # σ₀, their noise at the start

    cuda_graphs: bool = True  # on a GPU, replay acting and learning as CUDA graphs
    log_interval: Count = 1000  # steps between rows of metrics
    save_interval: Count = 25_000  # updates between checkpoints; also one every five minutes
    save_replay: bool = True  # keep the replay's frames in the run folder, for a resumed run

    @property
    def support(self) -> tuple[float, float]:
        return -100 if self.v_min is None else self.v_min, 100 if self.v_max is None else self.v_max

    def defaults(self, suite: str) -> Args:
        """The settings that this command line starts from."""
        settings: dict[str, Any] = {"norm_reward": False}
        settings |= ATARI if suite == "atari" else VECTORS
        if suite == "atari":
            settings |= {"v_min": -10.0, "v_max": 10.0}
        if (self.v_min, self.v_max) != (None, None):  # they are in the task's own units
            settings["rescale_rewards"] = False
        if self.rainbow:
            settings |= RAINBOW
        if self.rainbow and suite == "atari":
            settings |= RAINBOW_ON_ATARI
        if self.noisy:
            settings |= {"start_e": 0.0, "end_e": 0.0}
        return Args(**settings)


ATARI: dict[str, Any] = {"frame_stack": 4, "clip_rewards": True, "rescale_rewards": False}
VECTORS: dict[str, Any] = {  # for every other suite
    "total_timesteps": 300_000,
    "double": True,  # without these three, LunarLander is seldom solved
    "dueling": True,
    "n_step": 4,
    "num_envs": 8,
    "train_frequency": 8,
    "learning_rate": 2e-3,
    "huber": False,  # it, and clipping, play down rare large errors, such as a fall's
    "max_grad_norm": 0.0,
    "anneal_lr": True,
    "batch_size": 128,
    "buffer_size": 200_000,
    "learning_starts": 2000,
    "target_network_frequency": 500,
    "exploration_steps": 20_000,
    "hidden_dim": 128,
}
RAINBOW = {"double": True, "dueling": True, "num_atoms": 51, "n_step": 3, "prioritized": True, "noisy": True}
RAINBOW_ON_ATARI = {  # table 1 of the paper, which counts 4 frames to a step
    "learning_rate": 6.25e-5,
    "adam_eps": 1.5e-4,
    "learning_starts": 20_000,
    "target_network_frequency": 8000,
}
ALIASES = {"env-id": "gym-id", "obs-stack": "frame-stack", "n-atoms": "num-atoms"}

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


class Agent(nn.Module):
    """The Q-network: convolutions for images or a layer for a vector, then two linear layers."""

    atoms: Tensor  # [Z], the returns that a distribution is over

    def __init__(self, args: Args, envs: Envs) -> None:
        super().__init__()
        if not isinstance(envs.action_space, spaces.Discrete):
            problem = f"--gym-id {args.gym_id} acts in {envs.action_space}, not in a Discrete space"
            raise UsageError(f"{problem}: use ppo.py")
        self.num_actions = int(envs.action_space.n)
        self.end_e = args.end_e
        width = args.hidden_dim
        self.parts = nn.ModuleDict()
        features = 0
        for name, x in envs.observer.stacks.items():
            if name in ("vector", "mask"):  # a state's value depends on what is legal in it
                self.parts[name] = nn.Sequential(nn.Linear(x.shape[1], width), nn.ReLU())
                features += width
            else:
                convs = ConvNet(x.shape[1:])
                self.parts[name] = convs
                features += convs.size

        def stream(outputs: int) -> nn.Module:
            linear = partial(NoisyLinear, std=args.noisy_std) if args.noisy else nn.Linear
            return nn.Sequential(linear(features, width), nn.ReLU(), linear(width, outputs))

        self.actions = stream(self.num_actions * args.num_atoms)
        self.value = stream(args.num_atoms) if args.dueling else None
        atoms = torch.linspace(*args.support, args.num_atoms)
        self.register_buffer("atoms", atoms, persistent=False)

    def forward(self, obs: Tensors) -> Tensor:
        """Each action's outcome [B, A, Z]: its Q-value if Z = 1, or else its return's logits."""
        inputs = {name: x.float() if name == "mask" else x for name, x in obs.items()}
        features = torch.cat([part(inputs[name]) for name, part in self.parts.items()], 1)
        outcomes = self.actions(features).unflatten(1, (self.num_actions, -1))
        if self.value is not None:  # dueling: so far the outcomes are advantages
            outcomes = self.value(features)[:, None] + outcomes - outcomes.mean(1, keepdim=True)
        return outcomes

    def q_values(self, outcomes: Tensor) -> Tensor:
        """The return to expect from each outcome, [..., Z] → [...]."""
        return outcomes[..., 0] if len(self.atoms) == 1 else outcomes.softmax(-1) @ self.atoms

    def explore(self, obs: Tensors, epsilon: float) -> Tensor:
        """The best legal action, or with chance ε a random one."""
        best = mask_illegal(self.q_values(self(obs)), obs).argmax(1)
        chance = torch.rand(len(best), device=best.device)
        others = random_actions(len(best), self.num_actions, obs, best.device)
        return torch.where(chance < epsilon, others, best)

    def act(self, obs: Tensors, greedy: bool = False) -> Tensor:
        """Actions for playing. A little ε, as in the papers' tests, breaks endless loops."""
        return self.explore(obs, 0 if greedy else max(self.end_e, 0.001))


def random_actions(batch: int, count: int, obs: Tensors, device: torch.device) -> Tensor:
    """Actions drawn evenly from all `count`, or from those that the task's mask allows."""
    if "mask" in obs:
        return mask_illegal(torch.rand(batch, count, device=device), obs).argmax(1)
    return torch.randint(count, (batch,), device=device)


class NoisyLinear(nn.Module):
    """A layer with weights μ + σ ⊙ (ε_out ε_inᵀ), drawn anew in each call; in eval mode, just μ."""

    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        super().__init__()
        self.mu = nn.Linear(inputs, outputs)  # starts uniform within ±1/√inputs, as in the paper
        self.sigma = nn.Linear(inputs, outputs)
        for parameter in self.sigma.parameters():
            nn.init.constant_(parameter, std / math.sqrt(inputs))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return self.mu(x)
        sizes = [self.mu.in_features, self.mu.out_features]
        noise = torch.randn(sum(sizes), device=x.device)
        noise_in, noise_out = (noise.sign() * noise.abs().sqrt()).split(sizes)
        return self.mu(x) + self.sigma(x * noise_in) * noise_out  # this spares the outer product


# --------------------------------------------- Replay ---------------------------------------------


class Batch(NamedTuple):
    """Transitions, for which the target is rewards + discounts × the value of next_obs."""

    obs: Tensors
    actions: Tensor
    rewards: Tensor  # the discounted sum over n steps, or over fewer if no more are known
    discounts: Tensor  # γ to the number of those steps, or 0 if the episode terminated
    next_obs: Tensors


class Replay:
    """A ring of slots that all environments write into.

    A slot holds one frame, and what the agent did on seeing it. It links to the slots before and
    after it in its episode. Walking back rebuilds a stack of frames, and walking on gives an n-step
    return. A link that leads nowhere points to an extra slot, `nowhere`, whose frame is blank.

    Frames and rewards are stored raw, and scaled as they are drawn. So none has an outdated scale.
    """

    def __init__(self, args: Args, envs: RawEnvs) -> None:
        self.args = args
        self.envs = envs
        self.device = envs.device
        # The oldest slots are never drawn, since the start of their stacks may be overwritten.
        # A stack reaches K - 1 steps back, and each step fills up to 2 B slots.
        self.spare = 2 * args.num_envs * (args.frame_stack - 1)
        self.size = args.buffer_size + self.spare
        self.nowhere = self.size
        fields = []  # of a frame: one for each part of the observation
        for name, stacks in envs.observer.stacks.items():
            _, *sides, channels = stacks.shape
            fields.append((name, stacks.dtype, (*sides, channels // args.frame_stack)))
        frame = np.dtype(fields)
        check_memory(args, frame.itemsize)
        self.frames = np.zeros(self.size + 1, frame)
        self.frames[self.nowhere] = envs.observer.blank_frame()
        self.previous = np.full(self.size + 1, self.nowhere, np.int32)
        self.next = np.full(self.size + 1, self.nowhere, np.int32)
        self.actions = np.zeros(self.size + 1, np.int32)
        self.rewards = np.zeros(self.size + 1)
        self.terminal = np.zeros(self.size + 1, bool)
        self.written = 0  # frames so far
        self.steps = 0  # transitions so far

    def begin(self, obs: Tensors) -> None:
        """Start an episode in each environment."""
        self.latest = self.write(obs, np.full(self.args.num_envs, self.nowhere))

    def add(self, actions: Tensor, step: tuple[Tensor, Tensor, Tensor, Tensors | None], obs: Tensors) -> None:
        """Record the actions, what Envs.step returned for them, and the next observations."""
        *results, final_obs = step
        rewards, done, cut_off = (x.numpy() for x in results)
        slots = self.latest
        self.actions[slots] = actions.numpy()
        self.rewards[slots] = rewards
        self.terminal[slots] = done & ~cut_off
        if final_obs is not None:  # after a time limit, the target needs the episode's last frame
            self.write({name: x[cut_off] for name, x in final_obs.items()}, slots[cut_off])
        self.latest = self.write(obs, np.where(done, self.nowhere, slots))
        self.steps += len(slots)

    def write(self, obs: Tensors, previous: np.ndarray) -> np.ndarray:
        """Store each stack's newest frame, linked to its `previous` slot. Returns the new slots."""
        slots = (self.written + np.arange(len(previous))) % self.size
        self.written += len(slots)
        for name, x in obs.items():
            channels = self.frames[name].shape[-1]
            self.frames[name][slots] = x[..., -channels:].numpy()
        self.terminal[slots] = False
        self.previous[slots] = previous
        self.next[slots] = self.nowhere
        self.next[previous] = slots
        self.next[self.nowhere] = self.nowhere  # the line above may have linked the blank slot
        return slots

    def acted(self, slots: np.ndarray) -> np.ndarray:
        """Whether each slot holds an action. An episode's last or latest frame has none."""
        return (self.next[slots] != self.nowhere) | self.terminal[slots]

    def sample(self, count: int) -> np.ndarray:
        """Draw slots, and draw again for those that hold no whole transition."""
        slots = self.propose(count)
        while True:
            ages = (self.written - 1 - slots) % self.size
            unfit = ~self.acted(slots) | (ages >= self.args.buffer_size)
            if not unfit.any():
                return slots
            slots[unfit] = self.propose(unfit.sum())

    def propose(self, count: int) -> np.ndarray:
        return torch.randint(min(self.written, self.size), (count,)).numpy()

    def batch(self, slots: np.ndarray) -> Batch:
        """Walk up to n steps on from each slot, and sum the discounted rewards on the way."""
        rewards = np.zeros(len(slots), np.float32)
        discounts = np.ones(len(slots), np.float32)
        ahead = slots
        for _ in range(self.args.n_step):
            acted = self.acted(ahead)
            reward = self.envs.scaled_rewards(self.rewards[ahead], self.terminal[ahead])
            rewards += acted * discounts * reward
            discounts[acted] *= self.args.gamma * ~self.terminal[ahead[acted]]
            ahead = np.where(acted, self.next[ahead], ahead)
        actions = self.actions[slots].astype(int)
        numbers = {"actions": actions, "rewards": rewards, "discounts": discounts}
        return Batch(obs=self.stack(slots), next_obs=self.stack(ahead), **self.send(numbers))

    def stack(self, slots: np.ndarray) -> Tensors:
        """The network's inputs for these slots."""
        chain = [slots]
        for _ in range(self.args.frame_stack - 1):
            chain.insert(0, self.previous[chain[0]])
        names: Any = self.frames.dtype.names
        frames = {name: self.frames[name][np.array(chain)] for name in names}  # [K, B, ...]
        return self.envs.scaled_obs({name: np.concatenate(x, -1) for name, x in frames.items()})

    def send(self, arrays: dict[str, np.ndarray]) -> Tensors:
        return to_device({name: torch.from_numpy(x) for name, x in arrays.items()}, self.device)


class SumTree:
    """A binary tree with priorities as leaves. Node i is the sum of its children, 2i and 2i + 1."""

    def __init__(self, size: int) -> None:
        self.depth = (size - 1).bit_length()
        self.nodes = np.zeros(2 * 2**self.depth)  # node 1 is the root
        self.leaves = self.nodes[2**self.depth :]

    def set(self, slots: np.ndarray, priorities: Any) -> None:
        self.leaves[slots] = priorities
        nodes = slots + len(self.leaves)
        for _ in range(self.depth):
            parents = nodes // 2
            siblings = nodes ^ 1  # 2i ↔ 2i + 1
            self.nodes[parents] = self.nodes[nodes] + self.nodes[siblings]
            nodes = parents

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """The slots at which the priorities' running sum passes these fractions of the total."""
        nodes = np.ones(len(fractions), int)
        rest = fractions * self.nodes[1]
        for _ in range(self.depth):
            left = self.nodes[2 * nodes]
            right = self.nodes[2 * nodes + 1]
            go_right = (rest >= left) & (right > 0)  # rounding must not lead to an empty leaf
            nodes = 2 * nodes + go_right
            rest = rest - left * go_right
        return nodes - len(self.leaves)


class PrioritizedReplay(Replay):
    """Draws a transition in proportion to its last error to the power α."""

    def __init__(self, args: Args, envs: RawEnvs) -> None:
        super().__init__(args, envs)
        self.tree = SumTree(self.size)
        self.highest = 1.0  # the highest priority so far, which each new transition gets

    def add(self, actions: Tensor, step: tuple[Tensor, Tensor, Tensor, Tensors | None], obs: Tensors) -> None:
        self.tree.set(self.latest, self.highest)
        super().add(actions, step, obs)

    def write(self, obs: Tensors, previous: np.ndarray) -> np.ndarray:
        slots = super().write(obs, previous)
        self.tree.set((slots + self.spare) % self.size, 0)  # these have just become too old to draw
        return slots

    def propose(self, count: int) -> np.ndarray:
        """One draw from each of `count` equal parts of the total priority."""
        offsets = torch.rand(count, dtype=torch.float64).numpy()
        return self.tree.find((np.arange(count) + offsets) / count)

    def weights(self, slots: np.ndarray, beta: float) -> Tensor:
        """Importance weights (N P)^-β, which undo the drawing's bias. The largest is made 1."""
        priorities = self.tree.leaves[slots]
        weights = (priorities / priorities.min()) ** -beta
        return self.send({"weights": weights.astype(np.float32)})["weights"]

    def reprioritize(self, slots: np.ndarray, errors: Tensor) -> None:
        priorities = (errors.cpu().numpy() + 1e-6) ** self.args.priority_alpha
        if not np.isfinite(priorities).all():
            problem = "the update gave a non-finite loss (losses/td_loss)"
            raise UsageError(f"{problem}: lower --learning-rate")
        self.tree.set(slots, priorities)
        self.highest = max(self.highest, float(priorities.max()))


# -------------------------------------------- Learning --------------------------------------------


@torch.no_grad()
def next_outcomes(agent: Agent, target: Agent, obs: Tensors, double: bool) -> Tensor:
    """Q⁻'s outcome [B, Z] for the best legal action, which Q⁻ picks itself, or with `double`, Q."""
    outcomes = target(obs)
    q_values = agent.q_values(agent(obs) if double else outcomes)  # [B, A]
    return choose(outcomes, mask_illegal(q_values, obs).argmax(1))


def choose(outcomes: Tensor, actions: Tensor) -> Tensor:
    """The outcomes of these actions, [B, A, Z] → [B, Z]."""
    return outcomes.take_along_dim(actions[:, None, None], 1)[:, 0]


def td_loss(q: Tensor, next_q: Tensor, batch: Batch, huber: bool = True) -> tuple[Tensor, Tensor]:
    """Each transition's loss, and the size of its error. Huber's is linear beyond an error of 1."""
    targets = batch.rewards + batch.discounts * next_q
    errors = (q.detach() - targets).abs()
    return F.huber_loss(q, targets, reduction="none") if huber else (q - targets) ** 2 / 2, errors


def categorical_loss(logits: Tensor, next_logits: Tensor, batch: Batch, atoms: Tensor) -> tuple[Tensor, Tensor]:
    """Each transition's cross-entropy with the target distribution, and their KL as its error."""
    returns = batch.rewards[:, None] + batch.discounts[:, None] * atoms  # [B, Z]
    targets = project(next_logits.softmax(1), returns, atoms)
    cross_entropy = -(targets * logits.log_softmax(1)).sum(1)
    kl = cross_entropy.detach() + targets.xlogy(targets).sum(1)
    return cross_entropy, kl.clamp(min=0)


def project(probabilities: Tensor, returns: Tensor, atoms: Tensor) -> Tensor:
    """Share each return's probability [B, Z] between the two atoms beside it, by their nearness."""
    fractions = (returns - atoms[0]) / (atoms[-1] - atoms[0])
    places = fractions.clamp(0, 1) * (len(atoms) - 1)  # 2.5 is halfway between atoms 2 and 3
    indices = torch.arange(len(atoms), device=atoms.device)
    distances = (places[..., None] - indices).abs()  # [B, Z returns, Z atoms]
    shares = (1 - distances).clamp(min=0)
    return (probabilities[..., None] * shares).sum(1)


def fit(
    agent: Agent, target: Agent, optimizer: torch.optim.Optimizer, args: Args, batch: Batch, weights: Tensor | None
) -> tuple[Tensor, Tensors]:
    """One gradient step on a batch. Returns each transition's error, and diagnostics."""
    following = next_outcomes(agent, target, batch.next_obs, args.double)
    outcomes = agent(batch.obs)
    taken = choose(outcomes, batch.actions)
    if args.num_atoms == 1:
        losses, errors = td_loss(taken[:, 0], following[:, 0], batch, args.huber)
    else:
        losses, errors = categorical_loss(taken, following, batch, agent.atoms)
    loss = (losses if weights is None else losses * weights).mean()
    grad_norm = descend(optimizer, loss, args.max_grad_norm)
    q_values = agent.q_values(outcomes.detach())
    return errors, {
        "losses/grad_norm": grad_norm,
        "losses/td_loss": loss.detach(),
        "losses/q_values": choose(q_values[..., None], batch.actions).mean(),
        "charts/mean_value": mask_illegal(q_values, batch.obs).amax(1).mean(),
    }


def learn(fit_batch: Callable[..., tuple[Tensor, Tensors]], replay: Replay, step: int, args: Args) -> Tensors:
    """One update, on a batch from the replay. Returns its diagnostics."""
    slots = replay.sample(args.batch_size)
    if not isinstance(replay, PrioritizedReplay):
        _, stats = fit_batch(replay.batch(slots), None)
        return stats
    beta = linear(args.priority_beta, 1, step / args.total_timesteps)
    errors, stats = fit_batch(replay.batch(slots), replay.weights(slots, beta))
    replay.reprioritize(slots, errors)
    return stats


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float) -> Tensor:
    """Take one gradient step. Returns the gradient's norm before clipping."""
    optimizer.zero_grad()
    loss.backward()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    norm = nn.utils.clip_grad_norm_(parameters, max_norm or math.inf)
    optimizer.step()
    return norm


def linear(start: float, end: float, progress: float) -> float:
    return start + min(progress, 1) * (end - start)


@torch.no_grad()
def play(explore: Callable[..., Tensor], envs: RawEnvs, replay: Replay, args: Args, step: int, meters: Meters) -> float:
    """Step every environment once, into the replay. Returns ε."""
    if step < args.learning_starts:
        epsilon = 1.0
        actions = random_actions(args.num_envs, int(envs.action_space.n), envs.obs, envs.deliver_to)
    else:
        epsilon = linear(args.start_e, args.end_e, step / args.exploration_steps)
        with meters.acting:
            actions = explore(envs.scaled_obs(envs.obs), epsilon).cpu()
    result = envs.step(actions)
    replay.add(actions, result, envs.obs)
    return epsilon


def times_due(period: int, step: int, args: Args) -> int:
    """How often a period ran out in the last --num-envs steps, which may be more than once."""
    return step // period - (step - args.num_envs) // period


def train(args: Args) -> dict[str, Any]:
    """Run DQN, and return the run's summary. `Run` logs, saves and resumes."""
    check_args(args)
    envs = set_up(args, RawEnvs)
    agent = Agent(args, envs).to(envs.device)
    target = copy.deepcopy(agent).requires_grad_(False)
    speed_up(target, args)
    rate = args.learning_rate
    optimizer = torch.optim.Adam(agent.parameters(), rate, eps=args.adam_eps, fused=True)
    replay = PrioritizedReplay(args, envs) if args.prioritized else Replay(args, envs)
    speed_up(agent, args)
    explore = partial(faster(Agent.explore, args, agent), agent)  # each is the function itself, or an equal of it
    fit_batch = partial(faster(fit, args, agent), agent, target, optimizer, args)
    run = Run(args, envs, agent, optimizer=optimizer, target=target)
    run.parts["replay"] = ReplayFiles(replay, run.folder / "replay")
    with run:
        replay.begin(envs.obs)
        history: list[Tensors] = []
        last = args.total_timesteps // args.num_envs * args.num_envs
        for before in range(run.meters.global_step, last, args.num_envs):
            epsilon = play(explore, envs, replay, args, before, run.meters)
            step = before + args.num_envs
            if args.anneal_lr:
                rate = linear(args.learning_rate, 0, before / args.total_timesteps)
            optimizer.param_groups[0]["lr"] = rate
            if replay.steps > args.learning_starts:
                for _ in range(times_due(args.train_frequency, step, args)):
                    with run.meters.updating:
                        history.append(learn(fit_batch, replay, step, args))
            if times_due(args.target_network_frequency, step, args):
                target.load_state_dict(agent.state_dict())
            is_ending = step == last or run.stop_signal
            if times_due(args.log_interval, step, args) or is_ending or run.save_is_due():
                tags = {"charts/epsilon": epsilon, "charts/learning_rate": rate}
                run.log(step - run.meters.global_step, tags | averages(history))
                history.clear()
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
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import asdict, fields
from datetime import datetime
from functools import cache
from itertools import chain, pairwise
from pathlib import Path
from shutil import copytree, ignore_patterns
from types import ModuleType
from typing import ClassVar, Literal
from unittest.mock import patch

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
STOCK_DIGEST = "19f37d067f4cf1d2"  # this script's digest as scripts/sync.py left it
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
class Args(Settings, CommonArgs):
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


def check_memory(args: Any, frame_bytes: int) -> None:
    assistant().check_replay(args, frame_bytes)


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


def averages(history: list[Tensors]) -> Tensors:
    return {tag: torch.stack([stats[tag] for stats in history]).mean() for tag in history[0]} if history else {}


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


def check_args(args: Args) -> None:
    check_ranges(args)
    assistant().check_settings(args)
    for flag, value, least in (("total-timesteps", args.total_timesteps, 1), ("buffer-size", args.buffer_size, 3)):
        least *= args.num_envs
        require(value >= least, f"--{flag} {value} is too small for --num-envs {args.num_envs}: give at least {least}")


class RawObserver(Observer):
    """Keeps the statistics, but leaves the observations in the task's units until `scale` is called."""

    blank = np.nan  # what came before the episode; `scale` makes it 0

    def __init__(self, args: Any, vector: Any) -> None:
        dtypes = [box.dtype for box in boxes_of(vector.single_observation_space)]
        is_precise = getattr(args, "float64_replay", True)
        self.dtype = np.result_type(np.float32, *dtypes) if is_precise else np.float32
        super().__init__(args, vector)

    def show(self, stats: Any, x: np.ndarray, learn: bool, wanted: bool) -> np.ndarray:
        check_observation(x, self.allows_inf and wanted and bool(stats))
        if x.dtype == np.uint8 and not (stats and wanted):
            return x
        x = x.astype(self.dtype if x.ndim == 2 else np.float32)
        if stats and learn:
            stats.update(x)
        return x

    def blank_frame(self) -> tuple[float, ...]:
        return tuple(self.blank if x.dtype.kind == "f" else 0 for x in self.stacks.values())

    def scale(self, name: str, stack: np.ndarray) -> np.ndarray:
        """One part of some observations, [..., K frames side by side], as a plain Observer would show it now."""
        if stack.dtype.kind != "f":  # a picture or a mask
            return stack
        width = stack.shape[-1] // self.args.frame_stack
        frames = [self.scale_frame(name, stack[..., at : at + width]) for at in range(0, stack.shape[-1], width)]
        scaled = np.concatenate(frames, -1, dtype=np.float32)
        scaled[np.isnan(scaled)] = 0
        return scaled

    def scale_frame(self, name: str, x: np.ndarray) -> np.ndarray:
        args = self.args
        if name != "vector":
            stats = self.image_stats.get(name)
            return standardise(stats, x, args.norm_obs or args.norm_images) if stats else x
        size = len(self.stats.mean)
        vector = standardise(self.stats, x[..., :size], args.norm_obs)
        if not self.last.size:
            return vector
        return np.concatenate([vector, standardise(self.last_stats, x[..., size:], args.norm_obs)], -1)


class RewardUnit:
    """The size of the rewards that make up a return: Σ r² / Σ |r|. That is 1 for rewards of 0 and 1, however rare."""

    def __init__(self) -> None:
        self.restart([False, False])

    def restart(self, is_centred: list[bool]) -> None:
        self.is_centred = is_centred  # whether the rewards that were counted lacked an offset, and a bonus
        self.ceiling = Ceiling()
        self.squares = 0.0
        self.sizes = 0.0

    def update(self, reward: np.ndarray, terminated: np.ndarray, centring: dict[str, Any]) -> None:
        is_centred = [bool(centring["offset"]), bool(centring["bonus"])]
        if is_centred != self.is_centred:
            self.restart(is_centred)
        capped = self.ceiling.cap(centred(reward, terminated, centring))
        if self.ceiling.came_late:
            self.squares = self.sizes = 0.0
        self.squares += float(capped @ capped)
        self.sizes += float(abs(capped).sum())

    @property
    def size(self) -> float:
        return self.squares / self.sizes if self.squares else 1.0

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"ceiling": self.ceiling.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.ceiling.load_state_dict(saved["ceiling"])
        vars(self).update(saved | {"ceiling": self.ceiling})


def centred(reward: np.ndarray, terminated: np.ndarray, centring: dict[str, Any]) -> np.ndarray:
    return reward - centring["offset"] - centring["bonus"] * terminated


def constant_matters(mean: float, spread: float, args: Any) -> bool:
    """Unlike the common rule, this gives one answer in all units. Rewards that never vary are left as they are."""
    return spread > 0 if args.rescale_rewards or args.norm_reward else abs(mean) > 2


class RawEnvs(Envs):
    """Gives observations and rewards on the CPU, in the task's units. Scale them before a network gets them."""

    observer_kind = RawObserver
    observer: RawObserver
    args: Any

    def __init__(self, args: Any, device: torch.device) -> None:
        super().__init__(args, device)
        self.deliver_to = torch.device("cpu")
        self.reward_unit = RewardUnit()

    def scaled_obs(self, obs: dict[str, Any]) -> Tensors:
        """Raw observations, as tensors or arrays → the network's inputs, by all that is known of them now."""
        scaled = {name: torch.from_numpy(self.observer.scale(name, np.asarray(x))) for name, x in obs.items()}
        return to_device(scaled, self.device)

    def scaled_rewards(self, rewards: Any, terminated: Any) -> np.ndarray:
        """Raw rewards → those to learn from. A mishap, unlike a prize that recurs, can go beyond 100 units."""
        rewards = centred(np.asarray(rewards), np.asarray(terminated), self.centring)
        if self.args.norm_reward:
            return in_deviations(self.return_stats, rewards)
        if self.args.rescale_rewards:
            rewards = np.minimum(np.maximum(rewards / self.reward_unit.size, -100), 100)
        return rewards.astype(np.float32)

    def scale_reward(self, reward: np.ndarray, terminated: np.ndarray, lengths: Any, done: np.ndarray) -> np.ndarray:
        """Only the scale is learned here."""
        self.note_rewards(reward, terminated, lengths)
        if self.args.norm_reward:
            super().scale_reward(centred(reward, terminated, self.centring), terminated, None, done)
        return reward.astype(float)

    def note_rewards(self, reward: np.ndarray, terminated: np.ndarray, lengths: np.ndarray | None) -> None:
        if lengths is not None:
            sample = self.centring["rewards"]
            if len(sample) >= 1000 and (reward != sample[0]).any() and len(set(sample)) == 1:
                del sample[999:]  # the rewards vary at last, so let `centre` look again
            centre(reward, terminated, lengths, self.centring, self.args)
        self.reward_unit.update(reward, terminated, self.centring)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reward_unit": self.reward_unit.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        if "reward_unit" in saved:
            self.reward_unit.load_state_dict(saved["reward_unit"])


class ReplayFiles:
    """Saves a replay: its small arrays in the checkpoint, and its frames in files that are never changed."""

    def __init__(self, replay: Replay, folder: Path) -> None:
        self.replay = replay
        self.folder = folder
        self.spans: list[tuple[int, int]] = []  # each file's first frame and the one after its last, counted from 0

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {name: getattr(self.replay, name) for name in ("previous", "next", "actions", "rewards", "terminal")}
        return arrays | ({"priorities": self.replay.tree.nodes} if isinstance(self.replay, PrioritizedReplay) else {})

    def path(self, span: tuple[int, int]) -> Path:
        return self.folder / f"{span[0]:012d}-{span[1]:012d}.raw.zlib"

    def state_dict(self) -> dict[str, Any]:
        replay = self.replay
        for path in set(self.folder.glob("*.zlib*")) - set(map(self.path, self.spans)):
            path.unlink()
        if not replay.args.save_replay:
            self.spans = []
            return {}
        oldest = max(0, replay.written - replay.size)
        self.spans = [span for span in self.spans if span[1] > oldest]
        first = self.spans[-1][1] if self.spans else oldest
        most = max(1, 2**24 // replay.frames.itemsize)
        for start in range(first, replay.written, most):  # 16 MB at a time, so that there is no second copy
            self.folder.mkdir(exist_ok=True)
            self.spans.append((start, min(start + most, replay.written)))
            frames = replay.frames[np.arange(*self.spans[-1]) % replay.size]
            write_atomically(self.path(self.spans[-1]), zlib.compress(frames.tobytes(), 1))
        counts = {name: getattr(replay, name) for name in ("written", "steps", "highest") if hasattr(replay, name)}
        arrays = {name: torch.from_numpy(array) for name, array in self.arrays().items()}
        return {"spans": self.spans, "counts": counts, "arrays": arrays}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Without a saved replay the run goes on with an empty one, and fills it for --learning-starts steps."""
        replay = self.replay
        if not saved:
            return
        for span in saved["spans"]:
            try:
                frames = np.frombuffer(zlib.decompress(self.path(span).read_bytes()), replay.frames.dtype)
                replay.frames[np.arange(*span) % replay.size] = frames
            except (OSError, ValueError, zlib.error):
                message = f"{self.path(span)} is missing or damaged: restore it, or add --no-save-replay to do without"
                require(not replay.args.save_replay, message)
                return
        for name, array in self.arrays().items():
            array[:] = saved["arrays"][name].numpy()
        vars(replay).update(saved["counts"])
        self.spans = saved["spans"]


if __name__ == "__main__":
    main()
