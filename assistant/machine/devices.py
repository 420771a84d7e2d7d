"""What --device auto means, once the task is known, and whether torch can drive the GPU."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from rightnet.assistant.batches.batch import Batch
from rightnet.assistant.tasks.notices import say
from rightnet.stored.protocols import Refusal

WIDE = 256  # a GPU takes longer to be called than a CPU does to compute narrower layers
WRONG_BUILD = ("no kernel image is available", "invalid device function", "unsupported toolchain")  # CUDA's words


def suits_cpu(args: Any, sees_images: bool) -> bool:
    widths = [value or 0 for name, value in vars(args).items() if name.endswith("_dim") and name != "trxl_ff_dim"]
    asks_for_gpu = getattr(args, "scan", "") in ("triton", "mamba-ssm")
    return not sees_images and not asks_for_gpu and max(widths, default=0) < WIDE


def settle_device(refusal: Refusal, envs: Any) -> None:
    """Keep a small network off the GPU. The cores choose their kernels from the settings, so those are told too."""
    args = envs.args
    if args.cuda and args.device in ("auto", "auto:cpu") and torch.cuda.is_available():
        choose_device(envs, args)
    check_gpu(refusal, envs.device)


def choose_device(envs: Any, args: Any) -> None:
    is_on_gpu = isinstance(envs.vector, Batch) and envs.vector.simulator.device.type == "cuda"
    stays = suits_cpu(args, "image0" in envs.shapes) and not is_on_gpu
    args.device = "auto:cpu" if stays else "auto"
    envs.device = envs.deliver_to = torch.device("cpu" if stays else "cuda")
    if stays:
        say("Note: a small network on vectors stays on the CPU, which suits it better. --device cuda takes the GPU.")


def check_gpu(refusal: Refusal, device: torch.device) -> None:
    """torch calls a GPU available even if its build has no kernel for it, so try one."""
    if device.type != "cuda" or not (fault := first_fault(device)):
        return
    capability = torch.cuda.get_device_capability(device)
    gpu = "the {} (sm_{}{})".format(torch.cuda.get_device_name(device), *capability)
    build = f"torch {torch.__version__}, which is built for {' '.join(torch.cuda.get_arch_list())}"
    wanted = "CUDA 12.6 (cu126)" if capability < (7, 5) else "the newest CUDA"
    raise refusal(
        f"{gpu} cannot be driven by {build} ({fault}): install torch's build for {wanted}, as "
        "pytorch.org/get-started/locally shows, or give --device cpu"
    )


def first_fault(device: torch.device) -> str | None:
    """Other faults, such as a full memory, are left to speak for themselves."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own would say the same at length
            torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError) as error:
        return next((text for text in WRONG_BUILD if text in str(error)), None)
    return None
