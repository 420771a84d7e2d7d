"""PPO's own `collect_rollout`, given an agent that acts in a few compiled calls.

A core's `Player` is made for one rollout, from the weights as they then are. It has `first`, the state in a form of
its own; `step(x [B, D], state, starts [B]) -> (y, state)`, on arrays; and `export(state)`, back to the core's form.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rightnet.fast.kernels import rnn_numba
from rightnet.fast.kernels.numba_common import Array, kernel
from rightnet.fast.kernels.products import array, dense, dense_tanh, weights_of
from rightnet.fast.tracing import Calls
from rightnet.fast.trust import Results, Trust, refuse_hooks

from . import mamba_numba, trxl_numba
from .ppo_loss_numba import FORBIDDEN

Tensors = dict[str, Tensor]
EXAMINED_STEPS = 6


class OwnPlayer:
    """Runs any core's own code."""

    def __init__(self, core: Any, state: Tensors, steps: int) -> None:
        self.core = core
        self.first = state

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


def player_of(core: Any, args: Any) -> Any:
    """The class of player that imitates this core, or else OwnPlayer."""
    if hasattr(core, "rnn") and not args.rnn_skip:
        return partial(StackPlayer, rnn_numba.Player) if core.above else rnn_numba.Player
    if hasattr(core, "mixer") and args.scan != "torch":
        return partial(StackPlayer, mamba_numba.Player) if core.above else mamba_numba.Player
    if hasattr(core, "window") and trxl_numba.suits(core):
        return trxl_numba.Player
    return OwnPlayer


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
    """Stands in for the agent during a rollout of this many steps. `kind` is the class of its core's player."""

    def __init__(self, agent: Any, kind: Any, steps: int) -> None:
        self.agent = agent
        self.kind = kind
        self.steps = steps
        has_choices = hasattr(agent.distribution, "padding")
        self.distribution = Choices(agent.distribution) if has_choices else agent.distribution
        self.encoder = weights_of(agent.encoder.parts["vector"])
        self.heads = [(weights_of(head[0]), weights_of(head[2])) for head in (agent.actor, agent.critic)]
        self.insight = weights_of(agent.insight.parts["vector"]) if hasattr(agent, "insight") else None
        self.player: Any = None

    def decide(self, features: Array, obs: Tensors) -> tuple[Tensor, Tensor]:
        known = features  # to the critic
        if self.insight and "privileged" in obs:
            known = features + dense_tanh(array(obs["privileged"]), *self.insight)
        policy, value = [
            dense(dense_tanh(x, *hidden), *last) for x, (hidden, last) in zip((features, known), self.heads)
        ]
        if "mask" in obs:
            policy = np.where(obs["mask"].numpy()[:, -policy.shape[1] :], policy, FORBIDDEN)
        return torch.from_numpy(policy), torch.from_numpy(value[:, 0])

    def __call__(self, obs: Tensors) -> tuple[Tensor, Tensor]:
        return self.decide(dense_tanh(array(obs["vector"]), *self.encoder), obs)

    def step(self, obs: Tensors, state: Any, starts: Tensor) -> tuple[Tensor, Tensor, Any]:
        if not self.player:
            self.player = self.kind(self.agent.core, state, self.steps)
            state = self.player.first
        features = dense_tanh(array(obs["vector"]), *self.encoder)
        features, state = self.player.step(features, state, starts.numpy())
        return *self.decide(features, obs), state


class FusedRollout:
    """Takes and returns what the lesson's `collect_rollout` does."""

    def __init__(self, plain: Callable[..., Any]) -> None:
        self.plain = plain
        self.acting = Trust("fused acting", "fused")
        self.playing = Trust("the fused step of the core")  # without it, the Actor calls the core's own code

    def __call__(self, agent: Any, envs: Any, *arguments: Any) -> Any:
        *memory, args, _ = arguments
        if self.acting.holds and self.acting.is_due([agent]):
            self.examine(agent, envs, memory, args)
        if not self.acting.holds:
            return self.plain(agent, envs, *arguments)
        actor = Actor(agent, self.kind_of_player(agent, args), args.num_steps)
        result = self.plain(actor, envs, *arguments)
        return (result[0], actor.player.export(result[1])) if memory else result

    def kind_of_player(self, agent: Any, args: Any) -> Any:
        return player_of(agent.core, args) if hasattr(agent, "core") and self.playing.holds else OwnPlayer

    @torch.inference_mode()
    def examine(self, agent: Any, envs: Any, memory: list[Tensors], args: Any) -> None:
        """On the observation and the state that the rollout begins with."""
        memory = [{name: x for name, x in state.items() if not name.startswith("cache")} for state in memory]
        with self.acting.examining([agent], Calls()):
            refuse_hooks([agent])
            if (kind := self.kind_of_player(agent, args)) is not OwnPlayer:
                self.playing.examine_aside(
                    [agent.core],
                    lambda: steps_of(OwnPlayer, agent.core, memory[0], args.hidden_dim),
                    lambda: steps_of(kind, agent.core, memory[0], args.hidden_dim),
                )
        if self.acting.holds:
            self.acting.examine_aside(
                [agent],
                lambda: decisions_of(agent, envs, memory),
                lambda: decisions_of(Actor(agent, self.kind_of_player(agent, args), 1), envs, memory),
            )


def steps_of(kind: Any, core: Any, state: Tensors, width: int) -> Results:
    """A few steps from this state, with a new episode among them."""
    rows = len(next(iter(state.values())))
    player = kind(core, state, EXAMINED_STEPS)
    results, now = [], player.first
    for step, x in enumerate(torch.randn(EXAMINED_STEPS, rows, width).tanh().numpy()):
        y, now = player.step(x, now, np.arange(rows) == step - 2)
        results.append(("an output", torch.tensor(y)))
    last = player.export(now)
    return results + [("the state", last[name]) for name in state]


def decisions_of(actor: Any, envs: Any, memory: list[Tensors]) -> Results:
    policy, value, *_ = actor.step(envs.obs, memory[0], envs.starts) if memory else actor(envs.obs)
    legal = policy.clamp(min=-100)  # or the forbidden actions' -1e9 would hide the rest
    return [("the policy", legal), ("the value", value), ("an action", actor.distribution.sample(policy))]
