"""Refuses sizes that cannot fit in memory, before any of it is taken."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from rightnet.assistant.origin import script_of
from rightnet.stored.protocols import Refusal

from .devices import suits_cpu
from .limits import Limit, gigabytes, gpu_limit, host_limits
from .needs import count_envs, needs_of
from .network_size import NetworkSize, network_size
from .probe import USUAL_VIEW, Profile, large_task, profile_task

# Every other whole number may be a size, a new core's too. --buffer-size is left to the replay.
NOT_SIZES = re.compile(
    r".*_(interval|frequency|starts|epochs|iters)|seed|threads|total_timesteps|exploration_steps|num_minibatches"
    r"|noop_max|n_step|meta_steps|patience|buffer_size|env_workers"
)
PLAINLY_SMALL = 4  # sizes that multiply to no more than this many times the defaults are not looked into


class Demand(NamedTuple):
    """What some settings need of the memory that they strain most."""

    uses: dict[str, float]
    limit: Limit

    @property
    def total(self) -> float:
        return sum(self.uses.values())

    @property
    def share(self) -> float:
        return self.total / max(self.limit.size, 1)


def check_size(refusal: Refusal, args: Any) -> None:
    if not (script := script_of(args)):
        return
    try:
        usual = args.defaults(script.find_task(args.gym_id)[1])
        growth = growth_of_sizes(args, usual)
        if math.prod(growth.values()) <= PLAINLY_SMALL:
            return
        if estimator(script, args, large_task())(args).share <= 1:  # so the user's task need not be built
            return
        demand_of = estimator(script, args, profile_task(script, args, count_envs(args)))
        demand = demand_of(args)
    except refusal:  # a task or a device that is not there is reported where the run asks for it
        return
    if demand.share > 1:
        names = blame(args, {name: getattr(usual, name) for name in growth}, demand_of)
        raise refusal(explain(script, args, usual, names, demand))


def growth_of_sizes(args: Any, usual: Any) -> dict[str, float]:
    """How many times its default each size is, for those that are above it."""
    sizes = [name for name, value in asdict(args).items() if type(value) is int and not NOT_SIZES.fullmatch(name)]
    growth = {
        name: getattr(args, name) / (getattr(usual, name) or usual.hidden_dim) for name in sizes
    }  # None follows it
    if args.agent_view_size:
        growth["agent_view_size"] = (args.agent_view_size / USUAL_VIEW) ** 2
    if not hasattr(args, "inner_steps"):  # only the meta-learners store whole episodes
        growth.pop("max_episode_steps", None)
    return {name: factor for name, factor in growth.items() if factor > 1}


def estimator(script: Any, args: Any, task: Profile) -> Callable[[Any], Demand]:
    """A function that tells the demand of these settings, or of others for the same task."""
    stays = args.device == "auto" and suits_cpu(args, "image0" in task.parts)
    device = script.pick_device(replace(args, device="cpu") if stays else args)
    gpu = gpu_limit(device) if device.type == "cuda" else None  # MPS shares the host's memory

    def demand_of(settings: Any) -> Demand:
        network = network_size(script, settings, task) or NetworkSize()
        needs = needs_of(script, settings, task, network, on_gpu=bool(gpu))
        demands = [Demand(needs.host, min(host_limits()))] + ([Demand(needs.gpu, gpu)] if gpu else [])
        return max(demands, key=lambda demand: demand.share)

    return demand_of


def blame(args: Any, defaults: dict[str, Any], demand_of: Callable[[Any], Demand]) -> list[str]:
    """Put back the default that saves most, and so on until the rest fits or no default saves much."""
    names: list[str] = []
    share = demand_of(args).share
    while share > 1 and (others := [name for name in defaults if name not in names]):
        shares = {name: demand_of(replace(args, **{name: defaults[name]})).share for name in others}
        best = min(shares, key=lambda name: (shares[name], -getattr(args, name)))
        if names and shares[best] > max(1, 0.9 * share):
            break
        names.append(best)
        args, share = replace(args, **{best: defaults[best]}), shares[best]
    return names


def explain(script: Any, args: Any, usual: Any, names: list[str], demand: Demand) -> str:
    flags = " with ".join(f"{spell(script, name)} {getattr(args, name)}" for name in names)
    defaults = [str(getattr(usual, name)) for name in names if getattr(usual, name) is not None]
    fix = "lower it" if len(names) == 1 else "lower them"
    if len(defaults) == len(names):
        fix += f" (by default {' and '.join(defaults)})"
    largest = max(demand.uses, key=demand.uses.__getitem__)
    return (
        f"{flags} needs at least {gigabytes(demand.total)} of memory, {gigabytes(demand.uses[largest])} of it for "
        f"{largest}, and {demand.limit}: {fix}"
    )


def spell(script: Any, name: str) -> str:
    """With its other names, as the user may have typed one of those."""
    flag = name.replace("_", "-")
    others = [f"--{alias}" for alias, meant in script.ALIASES.items() if meant == flag]
    return f"--{flag}" + (f" (or {', '.join(others)})" if others else "")


def watch_memory(refusal: Refusal, run: Any, closing: ExitStack) -> None:
    closing.push(lambda kind, error, traceback: explain_exhaustion(refusal, run.args, error))


def explain_exhaustion(refusal: Refusal, args: Any, error: BaseException | None) -> None:
    """The estimate is a lower bound, so a size that passed it may yet be too large."""
    is_torchs = isinstance(error, RuntimeError) and re.search("can't allocate memory|out of memory", str(error))
    if not (isinstance(error, MemoryError) or is_torchs) or not (script := script_of(args)):
        return
    growth = growth_of_sizes(args, args.defaults(script.find_task(args.gym_id)[1]))
    if growth:  # if no size was raised, the traceback tells more
        flags = [f"{spell(script, name)} {getattr(args, name)}" for name in sorted(growth, key=lambda x: -growth[x])]
        cause = str(error).partition("\n")[0] or "MemoryError"
        raise refusal(f"the run has used up its memory ({cause}): lower {' or '.join(flags)}") from None


def check_replay_size(refusal: Refusal, args: Any, frame_bytes: int) -> None:
    slot_bytes = frame_bytes + 128  # with links and priorities
    limit = min(host_limits(), key=lambda limit: limit.size - rest_bytes(limit))
    room = limit.size - rest_bytes(limit)
    if args.buffer_size * slot_bytes > room:
        raise refusal(
            f"--buffer-size {args.buffer_size} needs {gigabytes(args.buffer_size * slot_bytes + rest_bytes(limit))}, "
            f"and {limit}: give at most {max(0, int(room // slot_bytes))}"
        )


def rest_bytes(limit: Limit) -> float:
    """For all that is not the replay."""
    return 1e9 if limit.is_total else 0
