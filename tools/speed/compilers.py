"""Time a core's loop over time, with its backward pass, under torch's compilers and as a trace.

    python scripts/speed_compilers.py

The core is tasks.py's nn.GRUCell, on a minibatch of the CartPole benchmark. torch.compile needs a C++ compiler.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan

from rightnet.stored.catalogue import load_script

from .report import table
from .tasks import Cell

ROWS, STEPS, WIDTH = 4, 128, 64
Loop = Callable[[Tensor, Tensor], Tensor]  # x [B, T, D] and starts [B, T] → y [B, T, D]


class Looped(nn.Module):
    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor, starts: Tensor) -> Tensor:
        h = torch.zeros_like(x[:, 0])
        ys = []
        for x_t, start in zip(x.unbind(1), starts.unbind(1)):
            h = self.cell(x_t, h.masked_fill(start[:, None], 0))
            ys.append(h)
        return torch.stack(ys, 1)


def scanned(cell: nn.Module) -> Loop:
    def step(h: Tensor, now: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        x_t, start = now
        h = cell(x_t, h.masked_fill(start[:, None], 0))
        return h, h.clone()

    def run(x: Tensor, starts: Tensor) -> Tensor:
        steps = x.transpose(0, 1).contiguous(), starts.T.contiguous()
        return scan(step, torch.zeros(ROWS, WIDTH), steps)[1].transpose(0, 1)

    return run


class Gates(nn.Module):
    """The cell by its equations, since torch.compile does not enter torch's own."""

    def __init__(self, cell: Any) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        x_r, x_z, x_n = nn.functional.linear(x, self.cell.weight_ih, self.cell.bias_ih).chunk(3, 1)
        h_r, h_z, h_n = nn.functional.linear(h, self.cell.weight_hh, self.cell.bias_hh).chunk(3, 1)
        n = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
        return n + (x_z + h_z).sigmoid() * (h - n)


def ways(core: Cell) -> dict[str, Any]:
    script: Any = load_script("ppo_core")
    run = script.faster(script.run_sequence, script.Args(device="cpu"))
    gates = Gates(core.cell)
    whole: Any = partial(torch.compile, dynamic=False, fullgraph=True)
    return {
        "Plain PyTorch": Looped(core.cell),
        "TorchScript": torch.jit.script(Looped(core.cell)),
        "torch.compile of a step": Looped(whole(gates)),
        "torch.compile of a scan": whole(scanned(gates)),
        "The same, with cpp_wrapper": whole(scanned(gates), options={"cpp_wrapper": True}),
        "A trace": lambda x, starts: run(core, x, core.initial_state(ROWS), starts)[0],
    }


def seconds_of(loop: Loop, x: Tensor, starts: Tensor) -> float:
    began = time.perf_counter()
    loop(x, starts).sum().backward()
    return time.perf_counter() - began


def main(argv: list[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__.partition("\n")[0]).parse_args(argv)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    core = Cell(WIDTH)
    x = torch.randn(ROWS, STEPS, WIDTH, requires_grad=True)
    starts = torch.rand(ROWS, STEPS) < 0.05
    loops = ways(core)
    first = {name: sum(seconds_of(loop, x, starts) for _ in range(16)) for name, loop in loops.items()}
    rounds = [{name: seconds_of(loop, x, starts) for name, loop in loops.items()} for _ in range(30)]
    rows = []
    for name in loops:
        later = median(seconds[name] for seconds in rounds)
        rows.append({"Way": name, "The first 16 calls, s": f"{first[name]:.1f}", "A call, ms": f"{1000 * later:.1f}"})
    print(table(rows))
