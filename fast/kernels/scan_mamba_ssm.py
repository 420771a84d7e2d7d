"""Mamba-2's scan on mamba-ssm's GPU kernels, a drop-in for `ppo_mamba.chunked_scan`.

Shapes: B batch, T time, H heads of P channels, N state size.

Importing this sets two environment variables, unless they are set already. TRITON_F32_DEFAULT=ieee keeps the kernels'
matrix products out of TF32, whose rounding would set acting and training apart. MAMBA_DETERMINISTIC=1 replaces their
atomic additions and their tuning by timing, so that a seed fixes the run.
"""

import importlib
import importlib.util
import os
import sys
from typing import Any

import torch
from torch import Tensor

os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
os.environ.setdefault("MAMBA_DETERMINISTIC", "1")  # mamba-ssm reads it on import


def import_kernel() -> Any:
    """Skip the package's __init__, which needs its CUDA extension and much else that these kernels do without."""
    package, module = "mamba_ssm", "mamba_ssm.ops.triton.ssd_combined"
    if package in sys.modules or not (spec := importlib.util.find_spec(package)):
        return importlib.import_module(module).mamba_chunk_scan_combined
    sys.modules[package] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module(module).mamba_chunk_scan_combined
    finally:  # whoever imports the package later gets all of it
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]


mamba_chunk_scan_combined = import_kernel()


def chunked_scan(
    x: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, h: Tensor, starts: Tensor, chunk: int = 64
) -> tuple[Tensor, Tensor]:
    """x [B, T, H, P]; delta [B, T, H]; A [H]; B, C [B, T, N]; h [B, H, N, P]; starts [B, T] -> y as x, last h."""
    if x.shape[1] == 1:  # acting: one step is not worth five kernels over a whole chunk
        decay = torch.exp(delta * A)[:, 0] * ~starts
        h = decay[..., None, None] * h + B[..., None] * (delta[..., None] * x)[:, 0, :, None]
        return (C[:, None] @ h).transpose(1, 2), h
    # The kernels forget wherever this number changes. They count the given state as episode 0's, so a start at the
    # very first step drops it. Their state is [B, H, P, N], and their B and C have an axis for groups of heads.
    episode = starts.cumsum(1, dtype=torch.int32)
    y, h = mamba_chunk_scan_combined(
        x, delta, A, B[:, :, None], C[:, :, None], chunk, initial_states=h.mT, seq_idx=episode, return_final_states=True
    )
    return y, h.mT
