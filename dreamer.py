"""Dreamer: learn a world model, and learn to act from its imagination alone.

    python dreamer.py --gym-id Pendulum-v1
    python dreamer.py --gym-id dm_control/walker-walk-v0

The world model's state has a deterministic part h and a random part z. From h, the prior guesses z
before the observation is seen, and the posterior after. Replayed sequences teach the model to
explain what happened:

    hₜ = GRU(hₜ₋₁, zₜ₋₁, aₜ₋₁),    prior p(zₜ | hₜ),    posterior q(zₜ | hₜ, oₜ),    sₜ = (hₜ, zₜ)
    model loss = -log p(oₜ | sₜ) - log p(rₜ | sₜ) - log p(cₜ | sₜ) + β max(KL(q ‖ p), free nats)

Here rₜ is the reward on reaching sₜ, and cₜ whether the episode goes on from there. From each
replayed state the actor then plays H steps in the prior. The critic v regresses on their λ-returns.
The actor climbs those returns, by gradients that flow back through the critic, the rewards and the
dynamics:

    Vₜ = rₜ₊₁ + γ cₜ₊₁ ((1 - λ) v(sₜ₊₁) + λ Vₜ₊₁),    V_H = v(s_H)

Actions lie in [-1, 1] everywhere but on their way to the environment.

`Args` is `Settings` plus the flags of every script, such as --seed. It and the other names that
the lesson does not define (`Envs`, `Run`, ...) are in the plumbing, below the lesson.

Papers: arXiv 1912.01603, and 1811.04551 for the model.
Shapes: B sequences or environments, T steps, H imagined steps, S entries of a state (h and z),
A entries of an action.
"""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # idle threads soon sleep; torch reads this as it loads

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

Tensors = dict[str, Tensor]  # an observation's parts, or a core's state, with environments first

# ------------------------------------------- Arguments --------------------------------------------


@dataclass
class Settings:
    """Train Dreamer. Give --gym-id and --obs-type before --help to see their defaults."""

    gym_id: str = "Pendulum-v1"  # the task (also --env-id); your own is my_module:MyEnv-v0
    obs_type: Literal["auto", "pixels", "state"] = "auto"  # auto: pixels only for DeepMind Control
    total_timesteps: Count = 1_000_000  # environment steps; all periods count an action's repeats
    num_envs: Count = 1  # environments that are stepped together
    action_repeat: Count = 2  # environment steps for each of the agent's
    learning_starts: int = 5000  # steps of random play before the first update
    train_frequency: Count = 10  # steps for each update
    exploration_noise: float = 0.3  # the deviation of the noise on actions in training
    buffer_size: Count = 250_000  # observations in the replay
    batch_size: Count = 50  # B: sequences in an update
    batch_length: Count = 50  # T: their length
    horizon: Count = 15  # H: imagined steps
    learning_rate: float = 6e-4  # Adam's rate for the world model
    actor_lr: float = 8e-5  # its rate for the actor
    critic_lr: float = 8e-5  # its rate for the critic
    max_grad_norm: float = 100.0  # clip each of the three gradients to this norm; 0 turns that off
    rescale_rewards: bool = True  # learn from rewards in units of their usual size
    reward_scale: float = 1.0  # multiplies the learned rewards; giving it turns --rescale-rewards off
    gamma: Fraction = 0.99  # the discount γ
    return_lambda: Fraction = 0.95  # λ
    ent_coef: float = 0.0  # the weight of a bonus for the actor's entropy; the paper has none
    free_nats: float = 3.0  # a mean KL below this costs nothing
    kl_scale: float = 1.0  # β
    deter_dim: Count = 200  # the size of h, and the width of the layers around it
    stoch_dim: Count = 30  # the size of z
    hidden_dim: Count = 300  # the width of the actor, the critic and the other MLPs
    num_layers: Count = 3  # their hidden layers
    cnn_depth: Count = 32  # the channels of the first convolution; each later one doubles them
    norm_reward: bool = False  # divide rewards by the running deviation of the discounted return
    open_loop_interval: Count = 25_000  # steps between trials of the model; also one at the end
    open_loop_steps: Count = 45  # the agent's steps that a trial predicts
    log_interval: Count = 1000  # steps between rows of metrics
    save_interval: Count = 10_000  # updates between checkpoints; also one every five minutes
    save_replay: bool = True  # keep the replay in the checkpoint, for a resumed run

    def sees_pixels(self, suite: str) -> bool:
        return self.obs_type == "pixels" or (self.obs_type == "auto" and suite == "dm_control")

    def defaults(self, suite: str) -> Args:
        """The settings that this command line starts from."""
        settings = {} if self.sees_pixels(suite) else dict(VECTORS)
        settings["rescale_rewards"] = suite != "dm_control" and self.reward_scale == 1  # its rewards are 0 to 1
        return Args(**settings)


VECTORS: dict[str, Any] = {  # small enough for a CPU
    "total_timesteps": 30_000,
    "learning_starts": 4000,
    "train_frequency": 8,
    "batch_size": 16,
    "batch_length": 10,
    "learning_rate": 2e-3,
    "actor_lr": 8e-4,
    "critic_lr": 3e-3,
    "gamma": 0.96,
    "ent_coef": 0.1,  # without it, these rates saturate the actor's tanh, and its gradient is lost
    "free_nats": 0.0,  # a vector needs under 3 nats, and below that floor the prior learns nothing
    "kl_scale": 0.1,
    "deter_dim": 64,
    "stoch_dim": 16,
    "hidden_dim": 64,
    "num_layers": 2,
    "open_loop_interval": 5000,
    "open_loop_steps": 15,
}
ALIASES = {"env-id": "gym-id", "obs-stack": "frame-stack"}

# ---------------------------------------- The world model -----------------------------------------


def mlp(inputs: int, width: int, layers: int, outputs: int) -> nn.Sequential:
    network = nn.Sequential()
    for size in [inputs] + [width] * (layers - 1):
        network.extend([nn.Linear(size, width), nn.ELU()])
    return network.append(nn.Linear(width, outputs))


class Gaussian(NamedTuple):
    mean: Tensor
    std: Tensor

    def sample(self) -> Tensor:
        return torch.addcmul(self.mean, self.std, torch.randn_like(self.mean))

    def kl(self, other: Gaussian) -> Tensor:
        ratio = self.std / other.std
        distance = (self.mean - other.mean) / other.std
        return ((ratio.square() + distance.square() - 1) / 2 - ratio.log()).sum(-1)


def as_gaussian(x: Tensor) -> Gaussian:
    mean, spread = x.chunk(2, -1)
    return Gaussian(mean, F.softplus(spread) + 0.1)


class RSSM(nn.Module):
    """The recurrent state-space model."""

    def __init__(self, args: Args, embedding: int, actions: int) -> None:
        super().__init__()
        width = args.deter_dim
        self.sizes = {"h": args.deter_dim, "z": args.stoch_dim, "action": actions}
        self.inputs = nn.Linear(args.stoch_dim + actions, width)
        self.gru = nn.GRUCell(width, width)
        self.prior = mlp(width, width, 1, 2 * args.stoch_dim)
        self.posterior = mlp(width + embedding, width, 1, 2 * args.stoch_dim)

    def initial_state(self, batch: int) -> Tensors:
        weight = self.inputs.weight
        return {name: weight.new_zeros(batch, size) for name, size in self.sizes.items()}

    def advance(self, h: Tensor, z: Tensor, action: Tensor) -> Tensor:
        return self.gru(F.elu(self.inputs(torch.cat([z, action], 1))), h)

    def observe_step(self, state: Tensors, embedding: Tensor, starts: Tensor) -> tuple[Tensor, Gaussian]:
        """hₜ and the posterior. Nothing is left of the episode before."""
        going_on = ~starts[:, None]
        h = self.advance(state["h"] * going_on, state["z"] * going_on, state["action"] * going_on)
        return h, as_gaussian(self.posterior(torch.cat([h, embedding], 1)))

    def forward(self, embeddings: Tensor, actions: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Follow sequences [T, B, ...] from a blank state: states [T, B, S], KL(q ‖ p) [T, B]."""
        state = self.initial_state(starts.shape[1])
        steps = []
        for embedding, action, start in zip(embeddings, actions, starts):
            h, posterior = self.observe_step(state | {"action": action}, embedding, start)
            state = {"h": h, "z": posterior.sample()}
            steps.append((h, state["z"], *posterior))
        h, z, mean, std = map(torch.stack, zip(*steps))
        posteriors = Gaussian(mean, std)
        priors = as_gaussian(self.prior(h))
        return torch.cat([h, z], 2), posteriors.kl(priors)

    def imagine_step(self, state: Tensor, action: Tensor, greedy: bool = False) -> Tensor:
        """[B, S] → [B, S], with z drawn from the prior, or if `greedy`, its mean."""
        h, z = state.split([self.sizes["h"], self.sizes["z"]], 1)
        h = self.advance(h, z, action)
        prior = as_gaussian(self.prior(h))
        z = prior.mean if greedy else prior.sample()
        return torch.cat([h, z], 1)


class ImageEncoder(nn.Module):
    """[..., 64, 64, channels] → [..., 32 × depth]"""

    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        sizes = [channels, depth, 2 * depth, 4 * depth, 8 * depth]
        for before, after in pairwise(sizes):  # sides 31, 14, 6, 2
            self.layers.extend([nn.Conv2d(before, after, 4, 2), nn.ReLU(True)])

    def forward(self, images: Tensor) -> Tensor:
        x = images.flatten(0, -4).permute(0, 3, 1, 2)  # [images, channels, 64, 64]
        return self.layers(x).reshape(*images.shape[:-3], -1)


class ImageDecoder(nn.Module):
    """[..., S] → [..., 64, 64, channels]"""

    def __init__(self, inputs: int, channels: int, depth: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, 32 * depth)
        self.layers = nn.Sequential()
        sizes = pairwise([32 * depth, 4 * depth, 2 * depth, depth, channels])
        for (before, after), kernel in zip(sizes, (5, 5, 6, 6)):  # sides 5, 13, 30, 64
            self.layers.extend([nn.ConvTranspose2d(before, after, kernel, 2), nn.ReLU(True)])
        del self.layers[-1]  # no ReLU on the pixels

    def forward(self, states: Tensor) -> Tensor:
        x = self.layers(self.linear(states.flatten(0, -2))[..., None, None])
        return x.permute(0, 2, 3, 1).unflatten(0, states.shape[:-1])


def as_floats(obs: Tensor) -> Tensor:
    """Pixels go to [-0.5, 0.5]."""
    return obs / 255 - 0.5 if obs.dtype == torch.uint8 else obs


class WorldModel(nn.Module):
    """The RSSM, and what leads from observations to its states and back."""

    # Until it has seen an end, c is 1. An actor whose rewards are costs would seek imagined ends.
    has_seen_an_end: Tensor

    def __init__(self, args: Args, shape: tuple[int, ...], actions: int) -> None:
        super().__init__()
        size = args.deter_dim + args.stoch_dim  # S
        layers = (args.hidden_dim, args.num_layers)
        self.encoder: nn.Module
        self.decoder: nn.Module
        if len(shape) > 1:  # pixels
            self.encoder = ImageEncoder(shape[2], args.cnn_depth)
            self.rssm = RSSM(args, 32 * args.cnn_depth, actions)
            self.decoder = ImageDecoder(size, shape[2], args.cnn_depth)
        else:
            self.encoder = mlp(shape[0], *layers, args.hidden_dim)
            self.rssm = RSSM(args, args.hidden_dim, actions)
            self.decoder = mlp(size, *layers, shape[0])
        self.outcome = mlp(size, *layers, 2)  # the reward r, and the logit of c
        self.register_buffer("has_seen_an_end", torch.tensor(False))

    def forward(self, batch: Steps) -> tuple[Tensor, Tensor]:
        """The posterior states [T, B, S], and their KL from the prior."""
        return self.rssm(self.encoder(as_floats(batch.obs)), batch.actions, batch.starts)


# --------------------------------------------- Agent ----------------------------------------------


class Actor(nn.Module):
    """A Gaussian whose samples are squashed by tanh. It starts wide, with a deviation near 5."""

    def __init__(self, args: Args, actions: int) -> None:
        super().__init__()
        size = args.deter_dim + args.stoch_dim
        self.layers = mlp(size, args.hidden_dim, args.num_layers, 2 * actions)

    def unsquashed(self, states: Tensor) -> Gaussian:
        mean, spread = self.layers(states).chunk(2, -1)
        return Gaussian(5 * (mean / 5).tanh(), F.softplus(spread + 5) + 1e-4)

    def forward(self, states: Tensor, greedy: bool = False) -> Tensor:
        policy = self.unsquashed(states)
        return (policy.mean if greedy else policy.sample()).tanh()

    def entropy(self, states: Tensor) -> Tensor:
        """An estimate from one draw u for each state: the Gaussian's, plus log(1 - tanh² u)."""
        policy = self.unsquashed(states)
        u = policy.sample()
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # finite where tanh rounds to ±1
        return (policy.std.log() + math.log(2 * math.pi * math.e) / 2 + log_slope).sum(-1)


class Agent(nn.Module):
    """The world model, the actor and the critic."""

    low: Tensor
    high: Tensor

    def __init__(self, args: Args, envs: Envs) -> None:
        super().__init__()
        space = envs.action_space
        problem = f"--gym-id {args.gym_id} acts in {space}, not in a Box"
        require(isinstance(space, spaces.Box), f"{problem}: use ppo.py")
        shape = only_shape(args, envs.shapes)
        self.model = WorldModel(args, shape, space.low.size)
        self.actor = Actor(args, space.low.size)
        self.critic = mlp(args.deter_dim + args.stoch_dim, args.hidden_dim, args.num_layers, 1)
        for name, bound in zip(("low", "high"), bounds_for_step(envs)):
            flat = torch.tensor(bound.ravel().tolist(), dtype=torch.float32)
            self.register_buffer(name, flat, persistent=False)

    @property
    def core(self) -> RSSM:
        """The agent's memory."""
        return self.model.rssm

    def forward(self, first: Tensor, horizon: int) -> Tensor:
        """Imagine H steps from each state, [B, S] → [H + 1, B, S]."""
        path = [first]
        for _ in range(horizon):
            action = self.actor(path[-1].detach())  # no gradient flows through what the actor sees
            path.append(self.core.imagine_step(path[-1], action))
        return torch.stack(path)

    def think(self, obs: Tensors, state: Tensors, starts: Tensor, greedy: bool = False) -> Tensors:
        """The next h and z, and the action for them."""
        embedding = self.model.encoder(as_floats(*obs.values()))
        h, posterior = self.core.observe_step(state, embedding, starts)
        z = posterior.mean if greedy else posterior.sample()
        return {"h": h, "z": z, "action": self.actor(torch.cat([h, z], 1), greedy)}

    def stretch(self, actions: Tensor) -> Tensor:
        """From [-1, 1] to what `Envs.step` takes. Unless --no-rescale-actions, that is the same."""
        return torch.lerp(self.low, self.high, (actions + 1) / 2)

    def act(self, obs: Tensors, state: Tensors, starts: Tensor, greedy: bool = False) -> tuple[Tensor, Tensors]:
        """Actions and the next state, for playing a trained agent."""
        state = self.think(obs, state, starts, greedy)
        return self.stretch(state["action"]), state


# --------------------------------------------- Replay ---------------------------------------------


class Steps(NamedTuple):
    """Observations, each with what led to it. An episode of n actions has n + 1."""

    obs: Tensor
    actions: Tensor  # 0 at a start
    rewards: Tensor  # 0 at a start
    continues: Tensor  # 0 if the episode terminated here; a time limit is no termination
    starts: Tensor


class Replay:
    """A ring of raw Steps for each environment, on the host. `starts` parts its episodes."""

    def __init__(self, args: Args, envs: RawEnvs) -> None:
        self.args = args
        self.envs = envs
        self.size = args.buffer_size // args.num_envs
        self.written = torch.zeros(args.num_envs, dtype=torch.int64)
        self.part, obs = next(iter(envs.observer.stacks.items()))
        copies = 3 if args.save_replay else 1  # a save holds two more
        check_memory(args, obs[0].nbytes * copies)
        example = first_steps(torch.from_numpy(obs), math.prod(envs.action_space.shape))
        # Each ring is [slots, environments, ...].
        self.rings = Steps(*(x.new_empty(self.size, *x.shape) for x in example))

    def add(self, steps: Steps, wanted: Tensor) -> None:
        """Append a step to the rings of the `wanted` environments."""
        envs = wanted.cpu().nonzero()[:, 0]
        for ring, x in zip(self.rings, steps):
            ring[self.written[envs] % self.size, envs] = x.cpu()[envs]
        self.written[envs] += 1

    def read(self, envs: Tensor, firsts: Tensor, length: int) -> Steps:
        """Scaled sequences [T, B, ...] that begin with those environments' steps of these numbers."""
        slots = (firsts + torch.arange(length)[:, None]) % self.size
        raw = Steps(*(ring[slots, envs] for ring in self.rings))
        obs = self.envs.scaled_obs({self.part: raw.obs})[self.part]
        rewards = torch.from_numpy(self.envs.scaled_rewards(raw.rewards, raw.continues == 0)) * ~raw.starts
        return Steps(*(x.to(self.envs.device) for x in raw._replace(obs=obs, rewards=rewards)))

    def sample(self) -> Steps:
        """Draw B sequences. None of them crosses from the newest step to the oldest."""
        length = self.args.batch_length
        envs = torch.randint(len(self.written), (self.args.batch_size,))
        written = self.written[envs]
        choices = written.clamp(max=self.size) - length + 1  # how many sequences each ring holds
        ages = torch.randint(2**62, envs.shape) % choices
        return self.read(envs, written - length - ages, length)

    def is_ready(self) -> bool:
        enough = int(self.written.sum()) * self.args.action_repeat > self.args.learning_starts
        return enough and int(self.written.min()) >= self.args.batch_length

    def state_dict(self) -> dict[str, Any]:
        written = self.written * self.args.save_replay
        rings = [ring[: int(written.max())].clone() for ring in self.rings]
        return {"rings": rings, "written": written}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """If no replay was saved, the run fills an empty one for --learning-starts steps."""
        self.written = saved["written"]
        for ring, x in zip(self.rings, saved["rings"]):
            ring[: len(x)] = x


def first_steps(obs: Tensor, actions: int) -> Steps:
    """The Steps that begin episodes: nothing has led to these observations."""
    count = len(obs)
    return Steps(
        obs,
        actions=torch.zeros(count, actions),
        rewards=torch.zeros(count, dtype=torch.float64),
        continues=torch.ones(count),
        starts=torch.ones(count, dtype=torch.bool),
    )


@torch.no_grad()
def play(agent: Agent, envs: RawEnvs, state: Tensors, replay: Replay, at_random: bool, acting: Stopwatch) -> Tensors:
    """Step every environment once, into the replay. Returns the agent's next state."""
    (obs,) = envs.obs.values()
    replay.add(first_steps(obs, len(agent.low)), wanted=envs.starts)
    with acting:
        state = agent.think(envs.scaled_obs(envs.obs), state, envs.starts.to(envs.device))
    noisy = state["action"] + envs.args.exploration_noise * torch.randn_like(state["action"])
    action = noisy.uniform_(-1, 1) if at_random else noisy.clamp(-1, 1)
    rewards, done, cut_off, final_obs = envs.step(agent.stretch(action))
    (next_obs,) = (final_obs or envs.obs).values()  # after an end, envs.obs is the next episode's
    continues = (cut_off | ~done).float()
    steps = Steps(next_obs, action, rewards, continues, starts=torch.zeros_like(done))
    replay.add(steps, wanted=torch.ones_like(done))
    return state | {"action": action}


# -------------------------------------------- Learning --------------------------------------------


def model_loss(model: WorldModel, batch: Steps, args: Args) -> tuple[Tensor, Tensor, Tensors]:
    """The world model's loss, the posterior states and the diagnostics.

    Observations and rewards are Gaussians of deviation 1, so their -log p is half a squared error.
    """
    states, kl = model(batch)
    rewards, logits = model.outcome(states).unbind(2)
    squared_error = F.mse_loss(model.decoder(states), as_floats(batch.obs), reduction="sum")
    losses = {
        "observation": squared_error / (2 * kl.numel()),  # a mean over the T × B steps
        "reward": F.mse_loss(rewards, args.reward_scale * batch.rewards) / 2,
        "continue": F.binary_cross_entropy_with_logits(logits, batch.continues),
    }
    kl_loss = args.kl_scale * kl.mean().clamp(min=args.free_nats)
    loss = sum(losses.values(), kl_loss)
    stats = {f"losses/{name}_loss": x.detach() for name, x in losses.items()}
    return loss, states.detach(), stats | {"losses/kl": kl.detach().mean()}


def lambda_returns(rewards: Tensor, discounts: Tensor, values: Tensor, lam: float) -> Tensor:
    """V₀ ... V_H₋₁, from the rewards, discounts and values of states 1 ... H. All are [H, B]."""
    known_parts = rewards + discounts * (1 - lam) * values
    returns = [values[-1]]
    for known, decay in zip(reversed(known_parts), reversed(discounts * lam)):
        returns.insert(0, known + decay * returns[0])
    return torch.stack(returns[:-1])


def behaviour_losses(agent: Agent, first: Tensor, continues: Tensor, args: Args) -> tuple[Tensor, Tensor, Tensors]:
    """The actor's loss, the critic's and the diagnostics, imagining on from `first` [B, S]."""
    states = agent(first, args.horizon)  # [H + 1, B, S]
    rewards, logits = agent.model.outcome(states[1:]).unbind(2)
    discounts = args.gamma * torch.where(agent.model.has_seen_an_end, logits.sigmoid(), 1)
    next_values = agent.critic(states[1:])[..., 0]
    returns = lambda_returns(rewards, discounts, next_values, args.return_lambda)
    # A state matters less the later it is, and the likelier the episode has ended before it.
    weights = torch.cat([continues[None], discounts[:-1].detach()]).cumprod(0)  # [H, B]
    values = agent.critic(states[:-1].detach())[..., 0]
    actor_loss = -(weights * returns).mean()
    critic_loss = (weights * (values - returns.detach()).square()).mean() / 2
    entropy = agent.actor.entropy(first).mean()
    stats = {
        "losses/actor_loss": actor_loss.detach(),
        "losses/value_loss": critic_loss.detach(),
        "losses/entropy": entropy.detach(),
        "charts/mean_value": values.detach().mean(),
    }
    return actor_loss - args.ent_coef * entropy, critic_loss, stats


def improve(optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float) -> Tensor:
    """Step this optimizer's weights alone. Returns their gradient's norm before clipping."""
    parameters = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    loss.backward(inputs=parameters)
    norm = nn.utils.clip_grad_norm_(parameters, max_norm or math.inf)
    optimizer.step()
    return norm


def learn(agent: Agent, optimizers: dict[str, Any], batch: Steps, args: Args) -> Tensors:
    """One update. Returns its diagnostics."""
    agent.model.has_seen_an_end |= (batch.continues == 0).any()
    loss, states, stats = model_loss(agent.model, batch, args)
    stats["losses/grad_norm"] = improve(optimizers["optimizer"], loss, args.max_grad_norm)
    first = states.flatten(0, 1)  # [T × B, S]: imagine on from every replayed state
    continues = batch.continues.flatten()
    actor_loss, critic_loss, behaviour_stats = behaviour_losses(agent, first, continues, args)
    improve(optimizers["actor_optimizer"], actor_loss, args.max_grad_norm)
    improve(optimizers["critic_optimizer"], critic_loss, args.max_grad_norm)
    return stats | behaviour_stats


def make_optimizers(agent: Agent, args: Args) -> dict[str, torch.optim.Optimizer]:
    return {
        "optimizer": torch.optim.Adam(agent.model.parameters(), args.learning_rate, fused=True),
        "actor_optimizer": torch.optim.Adam(agent.actor.parameters(), args.actor_lr, fused=True),
        "critic_optimizer": torch.optim.Adam(agent.critic.parameters(), args.critic_lr, fused=True),
    }


def train(args: Args) -> dict[str, Any]:
    """Run Dreamer, and return the run's summary."""
    check_args(args)
    envs = set_up(args, RawEnvs)
    envs.shows_true_ends = True
    agent = Agent(args, envs).to(envs.device)
    optimizers = make_optimizers(agent, args)
    replay = Replay(args, envs)
    stride = args.num_envs * args.action_repeat  # the environment steps in one call of `play`
    speed_up(agent, args)
    update = faster(learn, args, agent)  # the function above, or an equal of it
    with Run(args, envs, agent, replay=replay, **optimizers) as run:
        progress = Progress(run, stride)
        state = agent.core.initial_state(args.num_envs)
        for step in progress:
            at_random = step < args.learning_starts
            state = play(agent, envs, state, replay, at_random, run.meters.acting)
            after = step + stride
            if replay.is_ready():
                updates_due = after // args.train_frequency - step // args.train_frequency
                for _ in range(updates_due):
                    with run.meters.updating:
                        progress.record(update(agent, optimizers, replay.sample(), args))
            is_last = after + stride > args.total_timesteps
            if after % args.open_loop_interval < stride or is_last:
                progress.record(try_model(agent, run, after))
                progress.log_now = True
            progress.record({"charts/learning_rate": args.learning_rate})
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
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from copy import deepcopy
from ctypes.util import find_library
from dataclasses import asdict, fields, replace
from datetime import datetime
from functools import cache, partial
from itertools import chain
from pathlib import Path
from shutil import copytree, ignore_patterns
from types import ModuleType
from typing import ClassVar

import filelock
import gymnasium as gym
import numpy as np
import tyro
from gymnasium.envs.registration import EnvSpec, load_env_creator
from PIL import Image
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
STOCK_DIGEST = "675831cc567bed07"  # this script's digest as scripts/sync.py left it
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


def upload(tensors: Tensors, device: torch.device) -> Tensors:
    return {name: x.to(device) for name, x in tensors.items()}


def to_device(tensors: Tensors, device: torch.device) -> Tensors:
    """From the CPU."""
    return tensors if device.type == "cpu" else faster(upload)(tensors, device)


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
    for flag, value, least, what in (
        ("total-timesteps", args.total_timesteps, args.action_repeat, "--action-repeat"),
        ("buffer-size", args.buffer_size, args.batch_length, "--batch-length"),
    ):
        least *= args.num_envs
        require(value >= least, f"--{flag} {value} is less than --num-envs × {what}: give at least {least}")
    require(not args.norm_images, "--norm-images hides the pixels that the model learns to draw: drop the flag")
    if args.learning_starts >= args.total_timesteps:
        print(f"warning: nothing is learned before --learning-starts {args.learning_starts}: lower it", file=sys.stderr)


CONTEXT = 5  # the observations that the model sees before it predicts
TRIALS = 6  # the sequences that it is tried on


@torch.no_grad()
def try_model(agent: Agent, run: Run, step: int) -> Tensors:
    """How well the model predicts new play from its actions alone, beside two guesses that know no dynamics."""
    with assistant().lending(run.envs):
        batch = play_unseen(agent, run.envs, step)
    truth = as_floats(batch.obs)
    imagined = predict(agent, batch, batch.actions[CONTEXT:])
    if batch.obs.dtype == torch.uint8:
        save_video(truth, imagined, run, step)
    counts = batch.starts[CONTEXT:].cumsum(0) == 0  # nothing foretells the next episode
    errors = {name: (x - truth[CONTEXT:])[counts].square().mean() for name, x in guesses_of(truth, imagined).items()}
    return {f"charts/{name}_error": x for name, x in errors.items()} if counts.any() else {}


def predict(agent: Agent, batch: Steps, actions: Tensor) -> Tensor:
    """The first observations as the model saw them, and then those that it expects after these actions."""
    states = [agent.model(Steps(*(x[:CONTEXT] for x in batch)))[0]]
    for action in actions:
        states.append(agent.core.imagine_step(states[-1][-1], action, greedy=True)[None])
    return agent.model.decoder(torch.cat(states))


def guesses_of(truth: Tensor, imagined: Tensor) -> Tensors:
    return {"open_loop": imagined[CONTEXT:], "last_frame": truth[CONTEXT - 1], "mean_frame": truth.mean((0, 1))}


def play_unseen(agent: Agent, trained_on: Envs, step: int) -> Steps:
    """Sequences that follow one another in an environment of their own. Nothing is learned from them."""
    length = CONTEXT + trained_on.args.open_loop_steps
    envs = RawEnvs(replace(trained_on.args, num_envs=1, buffer_size=TRIALS * length + 1), trained_on.device)
    with closing(envs.vector):
        envs.load_state_dict(trained_on.state_dict())
        envs.shows_true_ends = envs.observer.frozen = True
        envs.reset(2**61 + step)  # a step that no run reaches, and so other episodes
        replay = Replay(envs.args, envs)
        state = agent.core.initial_state(1)
        while replay.written[0] < TRIALS * length:
            state = play(agent, envs, state, replay, False, Stopwatch(envs.device))
    return replay.read(torch.zeros(TRIALS, dtype=torch.int64), torch.arange(TRIALS) * length, length)


def save_video(truth: Tensor, imagined: Tensor, run: Run, step: int) -> None:
    """A column for each sequence, and rows for the truth, the imagination and their difference."""
    rows = torch.cat([truth, imagined, (imagined - truth) / 2], 2)  # [T, B, 3 × 64, 64, channels]
    colours = rows.shape[4] // run.args.frame_stack
    frames = (rows[..., -colours:].transpose(1, 2).flatten(2, 3) + 0.5).clamp(0, 1).mul(255).round().byte().cpu()
    pictures = [Image.fromarray(frame.numpy() if colours == 3 else frame[..., -1].numpy()) for frame in frames]
    buffer = io.BytesIO()
    pictures[0].save(buffer, "GIF", save_all=True, append_images=pictures[1:], duration=100, loop=0)
    path = run.folder / "videos" / f"open-loop-{step:09d}.gif"
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, buffer.getbuffer())
    if run.wandb:  # uncommitted, so that W&B's step stays behind the next row's
        video = importlib.import_module("wandb").Video(str(path), format="gif")
        run.wandb.log({"open_loop": video}, commit=False)


def prepare_opengl(gym_id: str) -> None:
    """dm_control chooses its renderer when it is imported, and without a display it chooses one that cannot draw."""
    if gym_id.startswith("dm_control/") and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        libraries = ("EGL", "OSMesa") if torch.cuda.is_available() else ("OSMesa", "EGL")
        os.environ.setdefault("MUJOCO_GL", next(filter(find_library, libraries), "disable").lower())
        os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")  # that thread fails loudly at an early exit
    if os.environ.get("MUJOCO_GL", "").lower() in ("egl", "osmesa") and "OpenGL" not in sys.modules:
        with suppress(ImportError):  # torch imports Triton late, which crashes once Mesa has loaded its own LLVM
            importlib.import_module("triton")


def camera_settings(spec: EnvSpec, side: int) -> dict[str, Any]:
    """For square pictures, from the camera that Dreamer's paper uses."""
    return {"render_kwargs": {"height": side, "width": side, "camera_id": 2 if "quadruped" in spec.name else 0}}


def make_env(args: Any, spec: EnvSpec, suite: str, kwargs: dict[str, Any]) -> gym.Env:
    pixels = args.sees_pixels(suite)
    drawing: dict[str, Any] = {"render_mode": "rgb_array"} if pixels else {}
    if pixels and suite == "dm_control":
        drawing |= camera_settings(spec, 64)
    env = gym.make(spec, args.max_episode_steps, **drawing | kwargs)
    env = gym.wrappers.TransformReward(env, lambda reward: np.asarray(reward).item())  # it may come in an array
    env = gym.wrappers.RepeatAction(env, args.action_repeat)
    if not pixels:
        return env
    env.reset(seed=0)
    draw(env)  # if this fails, it does so before a run folder is made
    frames: Any = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    frames.contrast = 0  # the Observer leaves these as pixels, however faint the first one is
    return gym.wrappers.TransformObservation(env, lambda _: draw(env), frames)


def only_shape(args: Any, shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    """The shape of the observation, which has to be one vector or one 64×64 image."""
    for flag, given in (("observe-action", args.observe_action), ("observe-reward", args.observe_reward)):
        problem = f"--{flag} adds a vector to the image, and the model takes only one or the other"
        require(not given or len(shapes) == 1, f"{problem}: drop the flag. The model knows its last action without it")
    (name, shape), *others = shapes.items()
    problem = f"--gym-id {args.gym_id} shows neither one vector nor one 64×64 image"
    require(not others and (name == "vector" or shape[:2] == (64, 64)), f"{problem}: give --obs-type pixels")
    return shape


def draw(env: gym.Env) -> np.ndarray:
    try:
        frame: Any = env.render()
        return np.asarray(Image.fromarray(frame).resize((64, 64), Image.Resampling.BOX))
    except Exception as error:  # each renderer fails in a way of its own
        raise UsageError(
            f"the task cannot be drawn ({type(error).__name__}: {error}): give --obs-type state. Without a display, "
            "MuJoCo needs MUJOCO_GL=egl, or MUJOCO_GL=osmesa and apt-get install libosmesa6"
        ) from None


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
