"""Size an architecture to a number of parameters."""

from __future__ import annotations

import math
import warnings
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from rightnet.stored.protocols import AttentionArgs, Script, ScriptArgs, ScriptEnvs
from rightnet.stored.settings import portable
from rightnet.stored.sources import source_of, users_module, users_modules
from rightnet.stored.usage import UsageError, require

TOLERANCE = 0.05
USERS_TOLERANCE = 0.2  # a user's core may take only a few widths; the report says if the sizes are unequal
CLOSE = 0.024  # two that are this close to the target are also within 5% of each other
# What else may give, where no width is near enough.
FINE_SIZES = {"rnn_hidden_dim", "trxl_ff_dim", "d_state"}


def is_users(script: Script, args: ScriptArgs) -> bool:
    return bool(users_modules(args)) or source_of(script).edited


def count_parameters(script: Script, args: ScriptArgs, envs: ScriptEnvs) -> int:
    """By building the script's own agent, on the meta device, where that takes neither time nor memory."""
    with torch.device("cpu" if is_users(script, args) else "meta"):  # a user's code may read a weight as it builds it
        return sum(parameter.numel() for parameter in script.Agent(portable(args), envs).parameters())


def runs_at(script: Any, args: ScriptArgs, width: int) -> bool:
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            core = script.Core(replace(args, hidden_dim=width))
            y, _ = core(torch.zeros(2, 2, width), core.initial_state(2), torch.zeros(2, 2, dtype=torch.bool))
    except Exception:  # a user's code raises all kinds
        return False
    return y.shape[-1] == core.output_dim


def width_unit(script: Script, args: ScriptArgs) -> int:
    """The least number whose multiples the core takes as its width, such as its number of heads."""
    if not users_module(args):
        return args.trxl_num_heads if isinstance(args, AttentionArgs) else 1
    units = (unit for unit in range(1, 65) if all(runs_at(script, args, n * unit) for n in (1, 2, 3)))
    return next(units, args.hidden_dim)


def first_reaching(count: Callable[[int], int], target: int, step: int = 1) -> int:
    """The least multiple of `step` whose count reaches the target."""
    enough = step
    while count(enough) < target:
        require(count(2 * enough) > count(enough), "its size does not follow the width: give --no-match-params")
        enough *= 2
    sizes = range(enough, enough // 2, -step)[::-1]
    return sizes[bisect_left(sizes, target, key=count)]


def multiples_around(size: int, unit: int) -> list[int]:
    above = -(-size // unit) * unit
    return [multiple for multiple in (above - unit, above) if multiple]


def match_size(script: Script, args: ScriptArgs, envs: ScriptEnvs, target: int, fixed: set[str]) -> dict[str, int]:
    """The settings that bring the agent within 5% of the target, leaving those in `fixed` alone.

    Round widths multiply faster, so the roundest one that is close is taken.
    """

    @cache
    def count(**sizes: int) -> int:
        return count_parameters(script, replace(args, **sizes), envs)

    def miss(sizes: dict[str, int]) -> float:
        return abs(count(**sizes) / target - 1)

    step = width_unit(script, args)
    width = first_reaching(lambda size: count(hidden_dim=size), target, step)
    if count(hidden_dim=width) == target:
        return {"hidden_dim": width}
    for unit in (16, 8, 4, 2, 1):
        best = min(({"hidden_dim": size} for size in multiples_around(width, math.lcm(unit, step))), key=miss)
        if miss(best) <= CLOSE:
            return best
    if miss(best) > TOLERANCE:
        for name in FINE_SIZES & vars(args).keys() - fixed:
            best = min(best, *(refine(count, name, size, target) for size in multiples_around(width, step)), key=miss)
    if miss(best) > (USERS_TOLERANCE if is_users(script, args) else TOLERANCE):
        raise UsageError(
            f"no size is within 5% of {target:,} parameters (the nearest has {count(**best):,}): choose another "
            "--params, or --no-match-params"
        )
    return best


def refine(count: Callable[..., int], name: str, width: int, target: int) -> dict[str, int]:
    """At this width, the value of the setting `name` that comes nearest."""
    size = first_reaching(lambda size: count(hidden_dim=width, **{name: size}), target)
    choices = [{"hidden_dim": width, name: near} for near in multiples_around(size, 1)]
    return min(choices, key=lambda sizes: abs(count(**sizes) - target))
