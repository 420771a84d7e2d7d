"""Speed-ups that apply to any script's network. None changes its weights or their names."""

import ctypes
import platform
import sys
from typing import Any

import torch
from torch import Tensor, nn

from . import lessons
from .gpu import ppo_graphs
from .kernels import deconv, linear_onednn

WIDEST = 256  # beyond this, the time goes to matrix products, at which PyTorch is as good


def speed_up(network: nn.Module, compiled: bool, args: Any = None) -> list[str]:
    """Change the network in place, and return the names of what was applied. `args` are the script's."""
    keep_freed_memory()
    is_ppo = "collect_rollout" in lessons.names_of(network)
    if is_ppo and getattr(args, "cuda_graphs", False) and (shortcuts := ppo_graphs.pick(network, args)):
        vars(network)["shortcuts"] = shortcuts
        return ["graphs"]
    if compiled:
        compile_forward(network)
        return ["compile"]
    if linear_onednn.pays_here():
        for module in network.modules():
            if type(module) is nn.Tanh:
                module.__class__ = Tanh
    applied = [name for name, module in (("onednn", linear_onednn), ("deconv", deconv)) if module.convert(network)]
    if args and (shortcuts := ppo_shortcuts(network, args)):
        vars(network)["shortcuts"] = shortcuts  # for the script's `train`
        applied.append("fused")
    if args and (learn := sac_shortcut(network, args)):
        vars(network)["shortcut"] = learn
        applied.append("sparse")
    return applied


def is_on_one_cpu(network: nn.Module) -> bool:
    return torch.get_num_threads() == 1 and all(x.is_cpu and x.dtype == torch.float32 for x in network.parameters())


def sac_shortcut(agent: Any, args: Any) -> Any:
    """A faster equal of SAC's `learn`, or None. Not on ARM, where PyTorch may have a matrix unit that we lack."""
    names, is_x86 = lessons.names_of(agent), torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if type(agent) is not names.get("Agent") or not lessons.are_unedited(names, lessons.SOFT_LEARNING):
        return None
    if not is_x86 or not is_on_one_cpu(agent) or args.batch_size < 2:
        return None
    try:
        from .fused import sac_update
    except ImportError:  # of Numba
        return None
    return sac_update.pick(agent, args)


def ppo_shortcuts(agent: Any, args: Any) -> tuple[Any, Any] | None:
    """PPO's `collect_rollout` and `update`, or faster equals of those that are unedited; None if it has neither."""
    names = lessons.names_of(agent)
    if type(agent) is not names.get("Agent") or not lessons.are_unedited(names, lessons.NETWORK):
        return None
    if not is_on_one_cpu(agent) or list(agent.encoder.parts) != ["vector"] or args.hidden_dim > WIDEST:
        return None
    if args.layer_norm or args.muon:
        print("note: the fused CPU code has no --layer-norm or --muon, so this run is slower", file=sys.stderr)
        return None
    try:
        from .fused import mamba_numba, ppo_acting, ppo_update
        from .kernels import gates_numba, norm_numba
    except ImportError:  # of Numba
        return None
    norm_numba.convert(agent)
    gates_numba.convert(agent, names)
    mamba_numba.convert(agent, names)
    collect = lessons.are_unedited(names, lessons.ACTING) and ppo_acting.pick(agent)
    learn = lessons.are_unedited(names, lessons.LEARNING) and ppo_update.pick(agent, args)
    return (collect or names["collect_rollout"], learn or names["update"]) if collect or learn else None


class Tanh(nn.Tanh):
    """MKL's tanh is slow on the same processors as its products, and PyTorch's own sigmoid is not."""

    def forward(self, x: Tensor) -> Tensor:
        return TanhBySigmoid.apply(x) if x.is_cpu and x.numel() >= 2**14 else x.tanh()


class TanhBySigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = (x + x).sigmoid_().mul_(2).sub_(1)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(grad, *ctx.saved_tensors)


def keep_freed_memory() -> None:
    """glibc hands freed memory back to the system, and then faults every page of it in again in the next update."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(mmap_threshold, 2**25)  # the most that it allows
        mallopt(trim_threshold, 2**28)


def compile_forward(network: nn.Module) -> None:
    """Acting and training each get a graph for their own shapes; on CUDA, a CUDA graph."""
    cuda = next(network.parameters()).is_cuda
    for module in network.modules():
        for name in ("kernel", "run_pieces", "scan", "conv"):
            if callable(function := getattr(module, name, None)) and not is_traceable(function):
                setattr(module, name, torch.compiler.disable(function))
    forward = torch.compile(network.forward, dynamic=False, mode="reduce-overhead" if cuda else None)

    def replay_graph(*inputs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return copy(forward(*inputs))  # the next replay overwrites the graph's outputs, and a rollout keeps them

    network.forward = replay_graph if cuda else forward


def is_traceable(function: Any) -> bool:
    """A core's own kernels, and its loops over time, would break the graph or unroll into a huge one."""
    loops = getattr(function, "__name__", "") in ("run_pieces", "selective_scan")
    return not loops and not function.__module__.startswith("rightnet.fast.")


def copy(outputs: Any) -> Any:
    if isinstance(outputs, dict):
        return {name: copy(value) for name, value in outputs.items()}
    return tuple(map(copy, outputs)) if isinstance(outputs, tuple) else outputs.clone()
