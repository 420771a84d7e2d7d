"""PPO's own `collect_rollout`, given an agent that acts in a few compiled calls.

A core's `Player` is made for one rollout, from the weights as they then are. It has `first`, the state in a form of
its own; `step(x [B, D], state, starts [B]) -> (y, state)`, on arrays; and `export(state)`, back to the core's form.
"""

import importlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rightnet.fast import lessons
from rightnet.fast.kernels import checks, statistics_numba
from rightnet.fast.kernels.numba_common import Array, kernel
from rightnet.fast.kernels.products import array, dense, dense_tanh, weights_of

from . import envs_numba

Tensors = dict[str, Tensor]


class OwnPlayer:
    """Runs any core's own code."""

    def __init__(self, core: Any, state: Tensors, steps: int) -> None:
        self.core, self.first = core, state

    def step(self, x: Array, state: Tensors, starts: Array) -> tuple[Array, Tensors]:
        y, state = self.core(torch.from_numpy(x[:, None]), state, torch.from_numpy(starts[:, None]))
        return array(y)[:, 0], state

    def export(self, state: Tensors) -> Tensors:
        return state


class StackPlayer:
    """Joins the players of a core and of the layers `above` it, whose parts of the state are numbered."""

    def __init__(self, kind: Any, core: Any, state: Tensors, steps: int) -> None:
        names = [name for name in state if not name[-1].isdigit()]
        layers = enumerate([core, *core.above])
        self.players = [kind(x, {name: state[f"{name}{n or ''}"] for name in names}, steps) for n, x in layers]
        self.first = [player.first for player in self.players]

    def step(self, x: Array, states: list[Any], starts: Array) -> tuple[Array, list[Any]]:
        states = list(states)
        for n, player in enumerate(self.players):
            x, states[n] = player.step(x, states[n], starts)
        return x, states

    def export(self, states: list[Any]) -> Tensors:
        parts = enumerate(player.export(state) for player, state in zip(self.players, states))
        return {f"{name}{n or ''}": value for n, own in parts for name, value in own.items()}


def make_player(core: Any, state: Tensors, steps: int) -> Any:
    if not (module := lessons.player_of(core)):
        return OwnPlayer(core, state, steps)
    kind = importlib.import_module(f"rightnet.fast.{'kernels' if module == 'rnn_numba' else 'fused'}.{module}").Player
    return StackPlayer(kind, core, state, steps) if getattr(core, "above", None) else kind(core, state, steps)


@kernel
def race(logits: Array, padding: Array, noise: Array) -> Array:
    """For each choice, the option with the largest p / noise. Logits and noise are [B, choices × options]."""
    choices, options = padding.shape
    winners = np.zeros((len(logits), choices), np.int64)
    for b in range(len(logits)):
        for choice in range(choices):
            best = -np.inf
            for option in range(options):
                at = choice * options + option
                score = logits[b, at] + padding[choice, option] - np.log(noise[b, at])
                if score > best:
                    best, winners[b, choice] = score, option
    return winners


class Choices:
    """Stands in for the lesson's `Categorical`, and draws the same random numbers."""

    def __init__(self, plain: Any) -> None:
        self.logprob_and_entropy, self.padding = plain.logprob_and_entropy, array(plain.padding)

    def sample(self, logits: Tensor) -> Tensor:
        return torch.from_numpy(race(logits.numpy(), self.padding, torch.empty_like(logits).exponential_().numpy()))


class Actor:
    """Stands in for the agent during a rollout of this many steps."""

    def __init__(self, agent: Any, steps: int) -> None:
        self.agent, self.steps, self.distribution = agent, steps, agent.distribution
        names = lessons.names_of(agent)
        if type(self.distribution) is names["Categorical"] and lessons.are_unedited(names, ("Categorical",)):
            self.distribution = Choices(self.distribution)
        self.encoder = weights_of(agent.encoder.parts["vector"])
        self.heads = [(weights_of(head[0]), weights_of(head[2])) for head in (agent.actor, agent.critic)]
        self.player: Any = None

    def decide(self, features: Array) -> tuple[Tensor, Tensor]:
        policy, value = [dense(dense_tanh(features, *hidden), *last) for hidden, last in self.heads]
        return torch.from_numpy(policy), torch.from_numpy(value[:, 0])

    def __call__(self, obs: Tensors) -> tuple[Tensor, Tensor]:
        return self.decide(dense_tanh(array(obs["vector"]), *self.encoder))

    def step(self, obs: Tensors, state: Any, starts: Tensor) -> tuple[Tensor, Tensor, Any]:
        if not self.player:
            self.player = make_player(self.agent.core, state, self.steps)
            state = self.player.first
        features, state = self.player.step(dense_tanh(array(obs["vector"]), *self.encoder), state, starts.numpy())
        return *self.decide(features), state


def collect_rollout(agent: Any, envs: Any, *arguments: Any) -> Any:
    """Takes and returns what the lesson's does."""
    plain, (*_, args, _) = lessons.names_of(agent)["collect_rollout"], arguments
    statistics_numba.convert(envs)
    if "mask" in envs.obs or lessons.has_hooks(agent):
        return plain(agent, envs, *arguments)
    actor = Actor(agent, args.num_steps)
    with envs_numba.fused_books(envs, lessons.names_of(agent)):
        result = plain(actor, envs, *arguments)
    return (result[0], actor.player.export(result[1])) if actor.player else result


def pick(agent: Any) -> Any:
    """`collect_rollout`, if an Actor acts as this agent does; otherwise None."""

    @torch.inference_mode()
    def results(actor: Any) -> list[Tensor]:
        (vectors,) = checks.noise([(12, 3, agent.encoder.parts["vector"].in_features)], seed=0)
        if not hasattr(agent, "core"):
            return list(actor({"vector": vectors.flatten(0, 1)}))
        policies, values, state = list[Tensor](), list[Tensor](), agent.core.initial_state(3)
        for vector, starts in zip(vectors, checks.example_starts(12).T.contiguous()):
            policy, value, state = actor.step({"vector": vector}, state, starts)
            policies, values = [*policies, policy], [*values, value]
        state = state if actor is agent else actor.player.export(state)
        imitated = agent.core.initial_state(1) if lessons.player_of(agent.core) else ()
        return [torch.stack(policies), torch.stack(values), *(state[name] for name in imitated)]

    envs_numba.compile_now()
    return checks.checked("acting", Actor(agent, 12), agent, results) and collect_rollout
