"""--cuda-graphs: PPO's acting step, and its step on a minibatch, each as one CUDA graph of the lesson's own code.

Each is captured on its first real inputs, when a resumed run has its optimiser back, and is compared with the lesson
there. The random numbers, for actions and minibatches, are drawn outside the graphs, so they are the lesson's.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from . import graphs, lessons

Tensors = dict[str, Tensor]
TOLERANCE = 1e-3  # of a result's norm: a whole rollout's rounding is far smaller, and a stale input's effect far larger


def pick(agent: Any, args: Any) -> tuple[Any, Any] | None:
    """Equals of the lesson's `collect_rollout` and `update`; or None, with a warning that says why."""
    if reason := obstacle(agent, args):
        warn(reason)
        return None
    print("note: --cuda-graphs has never been run on a GPU. It is compared with the plain code first.", file=sys.stderr)
    graphed = GraphedAgent(agent)
    return partial(collect_rollout, graphed), partial(update, graphed)


def obstacle(agent: Any, args: Any) -> str | None:
    if args.compile:
        return "--compile makes graphs of its own, so drop one of the two flags"
    if not graphs.can_capture(device := next(agent.parameters()).device):
        return f"it needs --device cuda, and this run is on {device}"
    return lessons.why_not_captured(agent)


def warn(reason: str) -> None:
    print(f"warning: running without --cuda-graphs: {reason}", file=sys.stderr)


class GraphedAgent:
    """Stands in for the agent, and keeps its graphs. After any failure it runs the lesson's code."""

    def __init__(self, agent: Any) -> None:
        self.agent, self.distribution, self.device = agent, agent.distribution, next(agent.parameters()).device
        self.graphs: dict[Any, graphs.Graph] = {}
        self.given_up = False

    def give_up(self, reason: str) -> None:
        if not self.given_up:
            warn(reason)
        self.given_up, self.graphs = True, {}

    def graph(self, job: str, inputs: tuple[Any, ...], make: Callable[[], graphs.Graph]) -> graphs.Graph | None:
        """One for each layout of the inputs. TrXL's state has no cache at a rollout's first step, so it acts by two."""
        key = (job, *((name, x.dtype) for part in inputs if isinstance(part, dict) for name, x in part.items()))
        if key not in self.graphs and not self.given_up:
            try:
                self.graphs[key] = make()
            except Exception as error:  # drivers raise all kinds
                cause = str(error).partition("\n")[0]
                self.give_up(f"the graph for {job} failed its start-up check ({type(error).__name__}: {cause})")
        return self.graphs.get(key)

    def act(self, plain: Any, *inputs: Any) -> Any:
        return (self.graph("acting", inputs, partial(capture_acting, plain, inputs, self.device)) or plain)(*inputs)

    def __call__(self, obs: Tensors) -> Any:
        return self.act(self.agent, obs)

    def step(self, obs: Tensors, state: Tensors, starts: Tensor) -> Any:
        return self.act(self.agent.step, obs, state, starts)


def collect_rollout(graphed: GraphedAgent, agent: Any, *arguments: Any) -> Any:
    """After `graphed`, it takes and returns what the lesson's does."""
    if lessons.has_hooks(agent):
        graphed.give_up("a graph would not call the network's hooks")
    return lessons.names_of(agent)["collect_rollout"](graphed, *arguments)


def capture_acting(plain: Any, inputs: tuple[Any, ...], device: torch.device) -> graphs.Graph:
    def step(*inputs: Any) -> Any:
        with torch.no_grad(), device:  # a core may make its blank state without naming a device
            return plain(*inputs)

    graph = graphs.Graph(step, tree_map(torch.zeros_like, inputs), device)  # on other inputs than it is checked on
    for ours, theirs in zip(tree_leaves(graph(*inputs)), tree_leaves(plain(*inputs)), strict=True):
        compare("an output", ours, theirs)
    return graph


def update(graphed: GraphedAgent, agent: Any, optimizer: Any, rollout: Any, ent_coef: float, args: Any) -> Tensors:
    """After `graphed`, it takes and returns what the lesson's does. One more tag says whether graphs did the work."""
    lesson = lessons.names_of(agent)
    if not is_fused_adam(optimizer):
        graphed.give_up("the optimiser is not the lesson's fused Adam, or it has hooks")
    scalars = torch.tensor([ent_coef, *(float(group["lr"]) for group in optimizer.param_groups)])
    scalars = scalars.to(graphed.device, non_blocking=True)
    graph = graphed.graph("learning", rollout, partial(capture_learning, agent, optimizer, rollout, scalars, args))
    if not graph:
        return lesson["update"](agent, optimizer, rollout, ent_coef, args) | {"metrics/cuda_graphs": torch.zeros(())}
    rollout, history = on_device(rollout), []
    for _ in range(args.update_epochs):
        history += [graph(batch, scalars) for batch in lesson["minibatches"](rollout, args.num_minibatches)]
        if args.target_kl is not None and history[-1]["approx_kl"] > args.target_kl:
            break
    return lesson["summarise_update"](history, rollout) | {"metrics/cuda_graphs": torch.ones(())}


def is_fused_adam(optimizer: Any) -> bool:
    """Fused Adam counts its steps on the device, so its state is the same with and without graphs."""
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer)
    return (
        type(optimizer) is torch.optim.Adam and all(group["fused"] for group in optimizer.param_groups) and not hooked
    )


def on_device(rollout: Any) -> Any:
    """The lesson keeps `starts` on the CPU, where a graph cannot read it."""
    if "starts" not in rollout._fields:
        return rollout
    return rollout._replace(starts=rollout.starts.to(rollout.values.device, non_blocking=True))


def learn(agent: Any, optimizer: Any, batch: Any, ent_coef: Any, args: Any, around_forward: Any) -> Tensors:
    """The body of the loop in the lesson's `update`."""
    lesson = lessons.names_of(agent)
    with around_forward:
        policy, values, *_ = agent(batch.obs, *((batch.state, batch.starts) if hasattr(agent, "core") else ()))
    logprobs, entropy = agent.distribution.logprob_and_entropy(policy, batch.actions)
    loss, stats = lesson["ppo_loss"](logprobs, entropy, values, batch, ent_coef, args)
    return stats | {"grad_norm": lesson["descend"](optimizer, loss, args.max_grad_norm)}


def capture_learning(agent: Any, optimizer: Any, rollout: Any, scalars: Tensor, args: Any) -> graphs.Graph:
    """A graph of (a minibatch, `scalars`), which are the entropy's weight and each group's learning rate."""

    def step(batch: Any, scalars: Tensor) -> Tensors:
        with capturable(optimizer, scalars[1:]):
            return learn(agent, optimizer, batch, scalars[0], args, fixed_shapes(agent, scalars.device))

    take, rows = lessons.names_of(agent)["take"], torch.arange(len(rollout.actions) // args.num_minibatches)
    first, last = (type(rollout)(*(take(x, part) for x in rollout)) for part in (rows, len(rollout.actions) - 1 - rows))
    with undone(optimizer):  # on other inputs than it is checked on
        graph = graphs.Graph(step, (first, torch.zeros_like(scalars)), scalars.device)
    ours = effects(optimizer, lambda: graph(on_device(last), scalars))
    theirs = effects(optimizer, lambda: learn(agent, optimizer, last, float(scalars[0]), args, nullcontext()))
    for name in theirs:
        compare(name, ours[name], theirs[name])
    return graph


@contextmanager
def capturable(optimizer: Any, rates: Tensor) -> Iterator[None]:
    """Adam reads its rates from the device meanwhile. Afterwards it is as before, and so is what a checkpoint holds."""
    before = [{name: group[name] for name in ("lr", "capturable")} for group in optimizer.param_groups]
    for group, rate in zip(optimizer.param_groups, rates):
        group.update(lr=rate, capturable=True)
    try:
        yield
    finally:
        for group, settings in zip(optimizer.param_groups, before):
            group.update(settings)


@contextmanager
def fixed_shapes(agent: Any, device: torch.device) -> Iterator[None]:
    """An LSTM or a GRU runs by its definition meanwhile, since the shapes in `run_pieces` depend on `starts`."""
    lesson_core = lessons.names_of(agent).get("Core")
    layers = [part for part in agent.modules() if type(part) is lesson_core and hasattr(part, "run_pieces")]
    for layer in layers:
        layer.run_layer = layer.run_steps
    try:
        with device:  # as in acting
            yield
    finally:
        for layer in layers:
            del layer.run_layer


def weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def tensors_of(optimizer: Any) -> list[Tensor]:
    return weights_of(optimizer) + tree_leaves(list(optimizer.state.values()))


@contextmanager
def undone(optimizer: Any) -> Iterator[None]:
    """Put the weights and Adam's state back, in place. State that is new becomes zeros, which is how Adam begins."""
    saved = {tensor: tensor.detach().clone() for tensor in tensors_of(optimizer)}
    try:
        yield
    finally:
        for tensor in tensors_of(optimizer):
            tensor.detach().copy_(saved.get(tensor, torch.zeros_like(tensor)))


def effects(optimizer: Any, step: Callable[[], Tensors]) -> Tensors:
    """What a gradient step reports and changes. It is then undone."""

    def changing() -> list[Tensor]:
        means = [state["exp_avg"] for state in optimizer.state.values() if state]
        return [torch.cat([x.detach().flatten() for x in part]) for part in (weights_of(optimizer), means)]

    with undone(optimizer):
        before, stats, after = changing(), step(), changing()
    changes = {name: new - old for name, old, new in zip(("the step", "the gradient"), before, after)}
    return changes | {"the loss": torch.stack(list(stats.values()))}


def compare(name: str, ours: Tensor, theirs: Tensor) -> None:
    error, size = float((ours.float() - theirs.float()).norm()), float(theirs.float().norm())
    if not error <= TOLERANCE * size + 1e-6:  # NaN fails too
        raise ArithmeticError(f"{name} differs from the plain code's by {error:.1e} in {size:.1e}")
