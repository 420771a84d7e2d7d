"""CUDA graphs: a function's kernels are recorded once, and then launched together without running its Python again.

A graph holds addresses. So each call copies its inputs into the same tensors, and copies its outputs out of the same
tensors. Whatever else the function reads, such as a weight, must change in place.
"""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from rightnet.fast.trust import paused


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


class Graph:
    """`function`, for inputs like these: tensors in tuples and dicts. Capturing it runs it a few times."""

    def __init__(self, function: Callable[..., Any], inputs: tuple[Any, ...], device: torch.device) -> None:
        # Outside inference mode, or no later capture could write to the tensors that torch makes here.
        with torch.inference_mode(False), paused():
            buffers = tree_map_only(Tensor, lambda x: x.to(device, copy=True), inputs)
            self.replay, self.outputs = capture(lambda: function(*buffers), device)
        self.buffers = tensors_in(buffers)

    def __call__(self, *inputs: Any) -> Any:
        """The inputs must have the order, the shapes and the types that they had at first."""
        torch._foreach_copy_(self.buffers, tensors_in(inputs))
        self.replay()
        return tree_map(Tensor.clone, self.outputs)


class Mark:
    """A point in the device's queue of work, for which the host can wait."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.event = torch.cuda.Event() if device.type == "cuda" else None

    def set(self) -> None:
        if self.event is not None:
            self.event.record(torch.cuda.current_stream(self.device))

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


def capture(function: Callable[[], Any], device: torch.device) -> tuple[Callable[[], None], Any]:
    """What replays the function, and the tensors that each replay writes its results to."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    try:
        # After a failed capture, torch.cuda.graph does not leave its stream. This block does.
        with torch.cuda.device(device), torch.cuda.stream(stream):
            warm_up(function)
            gc.collect()  # freeing an older graph during a capture would spoil it
            with generator_kept_usable(), torch.cuda.graph(graph, stream=stream):
                outputs = function()
    finally:
        torch.cuda.synchronize(device)
    return graph.replay, outputs


def warm_up(function: Callable[[], Any]) -> None:
    """Kernels are compiled, and workspaces and Adam's state are made, on first use. No graph may hold that work."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(capturable=True|Synchronization debug mode)")
        function()
        function()
        torch.cuda.set_sync_debug_mode("error")  # a wait for the device does less harm here than in the capture
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def generator_kept_usable() -> Iterator[None]:
    """A failed capture can leave the device's generator in capture mode, where it refuses to draw."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    spare = generator.clone_state()
    try:
        yield
    except Exception:
        generator.graphsafe_set_state(spare)
        raise
