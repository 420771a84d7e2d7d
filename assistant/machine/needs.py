"""The least memory that training takes. Each figure is a lower bound, so that nothing that fits is refused.

The scripts differ in which settings they have, and a setting that is absent counts as 1. The replay is not counted
here: it checks its own size.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .network_size import NetworkSize
from .probe import Profile

STEP_BYTES = 12  # beside its observation, a step of a rollout has at least an action, a reward and a value


class Needs(NamedTuple):
    """In bytes, by what they are for."""

    host: dict[str, float]
    gpu: dict[str, float]


def needs_of(script: Any, args: Any, task: Profile, network: NetworkSize, on_gpu: bool) -> Needs:
    """The peak comes either in an update or in a save, which holds a second copy of what it writes."""
    learns = getattr(args, "learning_starts", 0) < args.total_timesteps
    moments = 1 if hasattr(args, "rmsprop_eps") else 2
    optimises_all = learns and getattr(args, "bc_iters", 0) < args.total_timesteps
    stored = network.weights * (1 + moments * optimises_all)
    gradients = network.weights * optimises_all
    host = {"the environments": count_envs(args) * (task.footprint + observation_bytes(args, task))}
    device = {
        "the network and its optimiser": stored + gradients + network.buffers,
        "the core's state": args.num_envs * network.state,
        "the rollout": rollout_bytes(script, args, task),
    }
    update = {"a batch": batch_bytes(script, args, task, network) * learns}
    save = {"a checkpoint": stored * args.save_model}
    if on_gpu:
        host |= {"the rollout": device.pop("the rollout")} if hasattr(args, "num_actors") else {}
        return Needs(host | save, device | update)
    return Needs(host | device | max(update, save, key=lambda phase: sum(phase.values())), {})


def count_envs(args: Any) -> int:
    return int(getattr(args, "num_tasks", 1) * (args.num_envs + getattr(args, "trial_envs", 0)))


def observation_bytes(args: Any, task: Profile) -> float:
    return float(sum(math.prod(part.shape) * part.itemsize for part in task.observed(args).values()))


def rollout_steps(script: Any, args: Any) -> int:
    if hasattr(args, "inner_steps"):  # the meta-learners play whole episodes, before and after each inner step
        episodes = args.num_tasks * getattr(args, "imagined_envs", args.num_envs) * (args.inner_steps + 1)
        return int(episodes * script.time_limit(args))
    return int(args.num_envs * getattr(args, "num_steps", 0) * getattr(args, "num_rollouts", 1))


def rollout_bytes(script: Any, args: Any, task: Profile) -> float:
    frames = observation_bytes(args, task) / (args.frame_stack if hasattr(args, "buffer_size") else 1)
    return rollout_steps(script, args) * (frames + STEP_BYTES)


def batch_bytes(script: Any, args: Any, task: Profile, network: NetworkSize) -> float:
    """What one gradient step holds."""
    is_drawn = "batch_size" in vars(args)  # from a replay or a dataset, and so no part of a rollout
    if is_drawn:
        steps = args.batch_size * getattr(args, "batch_length", 1)
    else:
        steps = rollout_steps(script, args) / getattr(args, "num_minibatches", 1 + getattr(args, "inner_steps", 0))
    copied = [part for part in task.observed(args).values() if is_drawn or part.itemsize == 1]  # pixels become floats
    inputs = 4 * sum(math.prod(part.shape) for part in copied)
    features = inputs + network.activations
    if hasattr(args, "num_actions") and args.bc_iters < args.total_timesteps:  # CQL's critics judge each proposal
        features *= args.num_actions
    if hasattr(args, "trxl_memory_length"):  # each step scores the whole window
        features += 4 * args.trxl_memory_length * (args.trxl_num_heads if args.num_steps > 1 else 1)
    if hasattr(args, "horizon"):  # Dreamer imagines on from each step
        features = max(features, 4 * args.horizon * (args.deter_dim + args.stoch_dim))
    return float(steps * features)
