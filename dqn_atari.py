"""Deep Q-learning, from plain DQN to Rainbow, with a replay that stores each frame once.

    python dqn_atari.py --gym-id ALE/Breakout-v5
    python dqn_atari.py --gym-id CartPole-v1 --rainbow

DQN learns Q(s, a), the return to expect from an action. It regresses on past transitions, drawn
from a replay, with targets from Q⁻, a copy of Q that is refreshed now and then:

    loss = huber(Q(s, a) - y)  or  (Q(s, a) - y)² / 2,    y = r + γ maxₐ Q⁻(s', a)

To follow plain DQN, read Agent, Replay, next_outcomes, td_loss, fit, learn, play and train.
Each improvement is a flag, and --rainbow is all of them:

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
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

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

    rainbow: bool = False  # make all six improvements, and the paper's settings, the defaults
    double: bool = False  # double Q-learning
    dueling: bool = False  # separate streams for the state's value and the actions' advantages
    num_atoms: Count = 1  # above 1, learn a distribution over this many returns (also --n-atoms)
    v_min: Signed = -10.0  # the lowest of those returns
    v_max: Signed = 10.0  # the highest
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

    def defaults(self, suite: str) -> Args:
        """The settings that this command line starts from."""
        settings: dict[str, Any] = {"norm_obs": False, "norm_reward": False}
        settings |= ATARI if suite == "atari" else VECTORS
        if self.rainbow:
            settings |= RAINBOW
        if self.rainbow and suite == "atari":
            settings |= RAINBOW_ON_ATARI
        if self.noisy:
            settings |= {"start_e": 0.0, "end_e": 0.0}
        return Args(**settings)


ATARI: dict[str, Any] = {"frame_stack": 4, "clip_rewards": True}
VECTORS: dict[str, Any] = {  # for every other suite
    "total_timesteps": 150_000,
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
    "v_min": -100.0,
    "v_max": 100.0,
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
        atoms = torch.linspace(args.v_min, args.v_max, args.num_atoms)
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
    """

    def __init__(self, args: Args, envs: Envs) -> None:
        self.args = args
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
        self.previous = np.full(self.size + 1, self.nowhere, np.int32)
        self.next = np.full(self.size + 1, self.nowhere, np.int32)
        self.actions = np.zeros(self.size + 1, np.int32)
        self.rewards = np.zeros(self.size + 1, np.float32)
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
            rewards += acted * discounts * self.rewards[ahead]
            discounts[acted] *= self.args.gamma * ~self.terminal[ahead[acted]]
            ahead = np.where(acted, self.next[ahead], ahead)
        actions = self.actions[slots].astype(int)
        numbers = {"actions": actions, "rewards": rewards, "discounts": discounts}
        return Batch(obs=self.stack(slots), next_obs=self.stack(ahead), **self.send(numbers))

    def stack(self, slots: np.ndarray) -> Tensors:
        """The observations that the agent had in these slots."""
        chain = [slots]
        for _ in range(self.args.frame_stack - 1):
            chain.insert(0, self.previous[chain[0]])
        names: Any = self.frames.dtype.names
        frames = {name: self.frames[name][np.array(chain)] for name in names}  # [K, B, ...]
        return self.send({name: np.concatenate(x, -1) for name, x in frames.items()})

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

    def __init__(self, args: Args, envs: Envs) -> None:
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
def play(explore: Callable[..., Tensor], envs: Envs, replay: Replay, args: Args, step: int, meters: Meters) -> float:
    """Step every environment once, into the replay. Returns ε."""
    if step < args.learning_starts:
        epsilon = 1.0
        actions = random_actions(args.num_envs, int(envs.action_space.n), envs.obs, envs.deliver_to)
    else:
        epsilon = linear(args.start_e, args.end_e, step / args.exploration_steps)
        with meters.acting:
            actions = explore(to_device(envs.obs, envs.device), epsilon).cpu()
    result = envs.step(actions)
    if shift := reward_corrections(envs):  # the rewards' constant part is now known better
        replay.rewards += shift[0] + shift[1] * replay.terminal
    replay.add(actions, result, envs.obs)
    return epsilon


def times_due(period: int, step: int, args: Args) -> int:
    """How often a period ran out in the last --num-envs steps, which may be more than once."""
    return step // period - (step - args.num_envs) // period


def train(args: Args) -> dict[str, Any]:
    """Run DQN, and return the run's summary. `Run` logs, saves and resumes."""
    check_args(args)
    envs = set_up(args)
    envs.deliver_to = torch.device("cpu")  # the replay lives there
    agent = Agent(args, envs).to(envs.device)
    target = copy.deepcopy(agent).requires_grad_(False)
    speed_up(target, args, "torch")
    rate = args.learning_rate
    optimizer = torch.optim.Adam(agent.parameters(), rate, eps=args.adam_eps, fused=True)
    replay = PrioritizedReplay(args, envs) if args.prioritized else Replay(args, envs)
    backend = speed_up(agent, args, "torch")
    explore = as_cuda_graph(agent.explore, args, [agent])
    fit_batch = as_cuda_graph(partial(fit, agent, target, optimizer, args), args, [agent, target], optimizer)
    run = Run(args, envs, agent, backend, optimizer=optimizer, target=target)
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
import zlib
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
STOCK_DIGEST = "5d99381aa09f7394"  # this script's digest as scripts/sync.py left it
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
class Args(Settings, CommonArgs):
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


def as_cuda_graph(function: Any, args: Any, networks: list[nn.Module], optimizer: Any = None) -> Any:
    """`function`, or on a GPU a graph of it. It may run only these networks, and change only what `optimizer` does."""
    fast = import_companion("fast.gpu.lesson_graphs") if args.cuda_graphs else None
    return fast.pick(function, args, networks, optimizer) if fast else function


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


def averages(history: list[Tensors]) -> Tensors:
    return {tag: torch.stack([stats[tag] for stats in history]).mean() for tag in history[0]} if history else {}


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
    for flag, value, least in (("total-timesteps", args.total_timesteps, 1), ("buffer-size", args.buffer_size, 3)):
        least *= args.num_envs
        require(value >= least, f"--{flag} {value} is too small for --num-envs {args.num_envs}: give at least {least}")
    diagnose("check_q_learning", args)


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


def reward_corrections(envs: Any) -> tuple[float, float] | None:
    """What `centre`'s last step adds to each reward stored before it, and on top to each that terminated an episode."""
    known = envs.centring
    taken = [known["offset"], known["bonus"]]
    before, known["taken"] = known.get("taken", [0.0, 0.0]), taken
    if before == taken or envs.args.norm_reward:  # scaled rewards have no fixed unit
        return None
    return before[0] - taken[0], before[1] - taken[1]


class ReplayFiles:
    """Saves a replay: its small arrays in the checkpoint, and its frames in files that are never changed."""

    def __init__(self, replay: Replay, folder: Path) -> None:
        self.replay, self.folder = replay, folder
        self.spans: list[tuple[int, int]] = []  # each file's first frame and the one after its last, counted from 0

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {name: getattr(self.replay, name) for name in ("previous", "next", "actions", "rewards", "terminal")}
        return arrays | ({"priorities": self.replay.tree.nodes} if isinstance(self.replay, PrioritizedReplay) else {})

    def path(self, span: tuple[int, int]) -> Path:
        return self.folder / f"{span[0]:012d}-{span[1]:012d}.zlib"

    def state_dict(self) -> dict[str, Any]:
        replay = self.replay
        for path in set(self.folder.glob("*.zlib*")) - set(map(self.path, self.spans)):
            path.unlink()
        if not replay.args.save_replay:
            self.spans = []
            return {}
        oldest = max(0, replay.written - replay.size)
        self.spans = [span for span in self.spans if span[1] > oldest]
        first, most = self.spans[-1][1] if self.spans else oldest, max(1, 2**24 // replay.frames.itemsize)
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
