"""What a sweep must find out about a user's own core: which widths it takes, and whether it has been edited."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from rightnet.stored.protocols import ScriptArgs
from rightnet.stored.sources import core_digest

if TYPE_CHECKING:
    from .jobs import Variant


def with_core_version(variant: Variant) -> Variant:
    """After an edit of its file, a core gets new runs, and the report keeps the two apart. It is imported by now."""
    if not (digest := core_digest(variant.args)) or vars(variant.args)["core_version"]:
        return variant
    return variant.with_settings(core_version=digest[:8])


def runs_at(script: Any, args: ScriptArgs, width: int) -> bool:
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            core = script.Core(replace(args, hidden_dim=width))
            y, _ = core(torch.zeros(2, 2, width), core.initial_state(2), torch.zeros(2, 2, dtype=torch.bool))
    except Exception:  # a user's code raises all kinds
        return False
    return y.shape[-1] == core.output_dim


def width_unit(script: Any, args: ScriptArgs) -> int:
    """The least number whose multiples the core takes as its width, such as its number of heads."""
    units = (unit for unit in range(1, 65) if all(runs_at(script, args, n * unit) for n in (1, 2, 3)))
    return next(units, args.hidden_dim)
