"""Finds the faults that make a user's encoder train another policy than the one that acts, or none."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rightnet.stored.protocols import Refusal, Tensors

from .cores import check_parts

ROWS = 6


def check_encoder(refusal: Refusal, script: Any, args: Any, shapes: dict[str, Any]) -> None:
    """On new instances, so that the run's weights and generators stay as they are."""
    name = f"--encoder {args.encoder}"
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # so that the verdict is the same each time
        first, second = (script.OwnEncoder(shapes, args).network for _ in range(2))
        if not isinstance(first, nn.Module):
            raise refusal(f"{name} must be an nn.Module, whose forward takes a dict of tensors")
        check_parts(refusal, first, name)
        obs = {part: torch.rand(ROWS, shape[-1], *shape[:-1]) for part, shape in shapes.items()}
        try:
            fault = first_fault(first, second, obs, args.hidden_dim)
        except Exception as error:  # a user's code raises all kinds
            *_, at = (x for x in traceback.extract_tb(error.__traceback__) if "torch" not in Path(x.filename).parts)
            given = {part: [*x.shape] for part, x in obs.items()}
            fault = f"cannot be called with a dict of the shapes {given} ({error!r} in {at.filename}, line {at.lineno})"
    if fault:
        raise refusal(f"{name} {fault}")


def is_close(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= 2e-4 * theirs.abs().max())


def first_fault(encoder: nn.Module, twin: nn.Module, obs: Tensors, width: int) -> str | None:
    """`twin` is another instance, built from other random numbers."""
    given = deepcopy(obs)
    with torch.inference_mode():  # as a run's first call is
        y = encoder(given)
    if not isinstance(y, Tensor) or y.shape != (ROWS, width) or y.dtype != torch.float32:
        found = f"{y.dtype} of shape {[*y.shape]}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
        return f"returns {found} for {ROWS} observations: return float32 of shape [{ROWS}, {width}], by the given width"
    if not y.isfinite().all():
        return "gives NaN or infinity: look for an overflow or a division by 0"
    if not all(torch.equal(x, given.get(part, x)) for part, x in obs.items()):
        return "changes its input in place, and the rollout with it: make new tensors, as in x = x - 0.5"
    return fault_in_dependence(encoder, obs, y) or fault_in_weights(encoder, twin, obs, y)


def features_of(encoder: Callable[[Tensors], Tensor], obs: Tensors, rows: slice = slice(None)) -> Tensor:
    return encoder({part: x[rows].clone() for part, x in obs.items()})


@torch.no_grad()
def fault_in_dependence(encoder: nn.Module, obs: Tensors, y: Tensor) -> str | None:
    if not is_close(features_of(encoder, obs), y):
        return "is random or keeps a state, so training would not see the policy that acted: drop dropout and noise"
    if not is_close(features_of(encoder, obs, slice(3)), y[:3]):
        return "mixes the observations of a batch: use LayerNorm or GroupNorm in place of BatchNorm"
    if not is_close(features_of(encoder, obs, slice(1)), y[:1]):
        return "fails with a single observation: tell each squeeze() which axis to drop"
    if not is_close(features_of(deepcopy(encoder).eval(), obs), y):
        return "gives other features in evaluation mode, so the saved agent would differ: let it ignore self.training"
    return None


@torch.enable_grad()
def fault_in_weights(encoder: nn.Module, twin: nn.Module, obs: Tensors, y: Tensor) -> str | None:
    """An encoder may be frozen, as a pretrained one often is."""
    if any(weight.requires_grad for weight in encoder.parameters()) and not features_of(encoder, obs).requires_grad:
        return (
            "lets no gradient reach its weights: drop detach() and no_grad(), or freeze it with requires_grad_(False)"
        )
    twin.load_state_dict(encoder.state_dict())
    if not is_close(features_of(twin, obs), y):
        return "has random values that a checkpoint would not store: make each an nn.Parameter, or a buffer"
    return None
