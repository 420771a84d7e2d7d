"""Sends a step's tensors to a GPU together, since each transfer costs far more than its few bytes."""

import torch
from torch import Tensor


def in_one_transfer(tensors: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Send tensors from the host as one run of bytes, without waiting for the device."""
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # the widest first keeps all aligned
    sizes = [tensors[name].nbytes for name in names]
    is_cuda = device.type == "cuda"
    packed = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=is_cuda)  # torch reuses it only once it is sent
    torch.cat([tensors[name].flatten().view(torch.uint8) for name in names], out=packed)
    pieces = packed.to(device, non_blocking=is_cuda).split(sizes)
    return {name: x.view(tensors[name].dtype).view(tensors[name].shape) for name, x in zip(names, pieces)}
