"""Moving, stacking and selecting tensors, and dicts of them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .lesson import Tensors
from .seam import faster


def upload(tensors: Tensors, device: torch.device) -> Tensors:
    return {name: x.to(device) for name, x in tensors.items()}


def to_device(tensors: Tensors, device: torch.device) -> Tensors:
    """From the CPU."""
    return tensors if device.type == "cpu" else faster(upload)(tensors, device)


def send_like(x: Tensor, other: Tensor) -> Tensor:
    """x on the device of `other`, without waiting for it."""
    return x.to(other.device, non_blocking=other.is_cuda)


def each_step(*sequences: Tensor) -> list[tuple[Tensor, ...]]:
    """Tensors [B, T, ...] → for each of the T steps, their parts [B, ...]."""
    return list(zip(*(x.unbind(1) for x in sequences)))  # indexing by t would make the backward pass quadratic


def stack_steps(steps: Any) -> Any:
    """T tensors [B, ...], or T dicts of them → [B, T, ...]."""
    if isinstance(steps[0], dict):
        return {name: torch.stack([step[name] for step in steps], 1) for name in steps[0]}
    return torch.stack(steps, 1)


def take(x: Any, rows: Tensor) -> Any:
    """These rows of a tensor, or of each tensor in a dict."""
    if isinstance(x, dict):
        return {name: take(part, rows) for name, part in x.items()}
    return x.index_select(0, rows.to(x.device, non_blocking=x.is_cuda))


def join(parts: Any, device: torch.device) -> Any:
    """Tensors [B, ...], or dicts of them, as one batch on the device."""
    if isinstance(parts[0], dict):
        return {name: join([part[name] for part in parts], device) for name in parts[0]}
    return torch.cat(parts).to(device)


def averages(history: list[Tensors]) -> Tensors:
    return {tag: torch.stack([stats[tag] for stats in history]).mean() for tag in history[0]} if history else {}
