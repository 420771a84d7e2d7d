"""What --device auto means, once the task is known."""

from __future__ import annotations

from typing import Any

import torch

from ..protocols import Refusal
from .notices import say

WIDE = 256  # a GPU takes longer to be called than a CPU does to compute narrower layers


def suits_cpu(args: Any, sees_images: bool) -> bool:
    widths = [value or 0 for name, value in vars(args).items() if name.endswith("_dim") and name != "trxl_ff_dim"]
    asks_for_gpu = getattr(args, "cuda_graphs", False) or getattr(args, "scan", "") in ("triton", "mamba-ssm")
    return not sees_images and not asks_for_gpu and max(widths, default=0) < WIDE


def settle_device(refusal: Refusal, envs: Any) -> None:
    """Keep a small network off the GPU. The cores choose their kernels from the settings, so those are told too."""
    args = envs.args
    if not (args.cuda and args.device in ("auto", "auto:cpu") and torch.cuda.is_available()):
        return
    stays = suits_cpu(args, "image0" in envs.shapes)
    args.device = "auto:cpu" if stays else "auto"
    envs.device = envs.deliver_to = torch.device("cpu" if stays else "cuda")
    if stays:
        say("Note: a small network on vectors stays on the CPU, which suits it better. --device cuda takes the GPU.")
