"""PPO's acting step, and its step on a minibatch, each as one CUDA graph of the lesson's own code.

Each is captured on its first real inputs, when a resumed run has its optimiser back. Atari games take turns instead, in
ppo_turns.py. For any other task the lesson plays the rollout, and draws the actions outside the graph.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rightnet.fast import lessons

from . import graph_checks, graphs, ppo_turns, rnn_cuda

Tensors = dict[str, Tensor]


def pick(agent: Any, args: Any) -> tuple[Any, Any] | None:
    """Equals of the lesson's `collect_rollout` and `update`. Otherwise None, and on a GPU a warning that says why."""
    if not graphs.can_capture(next(agent.parameters()).device):
        return None
    if reason := graph_checks.COMPILED if args.compile else lessons.why_not_captured(agent):
        graph_checks.warn(reason)
        return None
    graphed = GraphedAgent(agent)
    return graphed.collect_rollout, graphed.update


class GraphedAgent:
    """Stands in for the agent, and keeps its graphs. After any failure it runs the lesson's code."""

    def __init__(self, agent: Any) -> None:
        self.agent = agent
        self.distribution = agent.distribution
        self.lesson = lessons.names_of(agent)
        self.trust = graph_checks.Trust([agent])
        device = next(agent.parameters()).device
        self.step = graph_checks.Acting(agent.step if hasattr(agent, "core") else agent, device, self.trust)
        self.turns = ppo_turns.Turns(agent, self.step)
        self.learn: graph_checks.Learning | None = None

    def __call__(self, obs: Tensors) -> Any:
        return self.step(obs)

    def collect_rollout(self, agent: Any, envs: Any, *arguments: Any) -> Any:
        """Takes and returns what the lesson's does."""
        self.trust.look_for_hooks()
        played = self.turns.collect_rollout(envs, *arguments) if self.trust.holds else None
        return played or self.lesson["collect_rollout"](self, envs, *arguments)

    def update(self, agent: Any, optimizer: Any, rollout: Any, ent_coef: float, args: Any) -> Tensors:
        """Takes and returns what the lesson's does. One more tag says whether graphs did the work."""
        if not self.trust.holds:
            tags = self.lesson["update"](agent, optimizer, rollout, ent_coef, args)
            return tags | {"metrics/cuda_graphs": torch.zeros(())}
        if not self.learn:
            plain = partial(learn, agent, optimizer, args)
            self.learn = graph_checks.Learning(plain, optimizer, self.trust, partial(plain, in_graph=True))
        rollout = on_device(rollout)
        history = []
        for _ in range(args.update_epochs):
            for batch in self.lesson["minibatches"](rollout, args.num_minibatches):
                history.append(self.learn(batch, ent_coef))
            if args.target_kl is not None and history[-1]["approx_kl"] > args.target_kl:
                break
        tags = self.lesson["summarise_update"](history, rollout)
        return tags | {"metrics/cuda_graphs": torch.tensor(float(self.trust.holds))}


def on_device(rollout: Any) -> Any:
    """The lesson keeps `starts` on the CPU, where a graph cannot read it."""
    if "starts" not in rollout._fields:
        return rollout
    return rollout._replace(starts=rollout.starts.to(rollout.values.device, non_blocking=True))


def learn(agent: Any, optimizer: Any, args: Any, batch: Any, ent_coef: Any, in_graph: bool = False) -> Tensors:
    """The body of the loop in the lesson's `update`."""
    lesson = lessons.names_of(agent)
    memory = (batch.state, batch.starts) if hasattr(agent, "core") else ()
    with fixed_shapes(agent, batch.values.device) if in_graph else nullcontext():
        policy, values, *_ = agent(batch.obs, *memory)
    logprobs, entropy = agent.distribution.logprob_and_entropy(policy, batch.actions)
    loss, stats = lesson["ppo_loss"](logprobs, entropy, values, batch, ent_coef, args)
    return stats | {"grad_norm": lesson["descend"](optimizer, loss, args.max_grad_norm)}


@contextmanager
def fixed_shapes(agent: Any, device: torch.device) -> Iterator[None]:
    """An LSTM or a GRU runs by rnn_cuda.py meanwhile, since the shapes in `run_pieces` depend on `starts`."""
    lesson_core = lessons.names_of(agent).get("Core")
    layers = [part for part in agent.modules() if type(part) is lesson_core and hasattr(part, "run_pieces")]
    for layer in layers:
        layer.run_layer = partial(rnn_cuda.run, layer.rnn)
    try:
        with device:  # as in acting
            yield
    finally:
        for layer in layers:
            del layer.run_layer
