"""Turns a `Step` into the bytes of an ONNX file, and plays such a file."""

from __future__ import annotations

import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
import onnxscript.ir.passes.common
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rightnet.stored.usage import UsageError

from .graph import Step

OPSET = 20
# What each of these makes of a tensor of zeros is all zeros too.
KEEP_ZEROS = {"__getitem__", "any", "bool", "contiguous", "cpu", "flatten", "float", "long", "reshape", "squeeze"}
KEEP_ZEROS |= {"count_nonzero", "max", "sum", "to", "transpose", "unbind", "unsqueeze", "view"}


class OneStep(TorchFunctionMode):
    """Spares the exporter what it cannot do, and a single step without a reset does not need."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(function, "__name__", ""), cast(Any, args[0] if args else None)
        is_never = getattr(first, "is_never", False)
        if is_never and name in ("__bool__", "item"):
            return False
        if name == "cummax" and len(args) == 2 and first.shape[args[1]] == 1:
            return torch.return_types.cummax((first, torch.zeros_like(first, dtype=torch.long)))
        result = function(*args, **kwargs or {})
        if is_never and keeps_zeros(name, args):
            for part in result if isinstance(result, tuple) else [result]:
                part.is_never = True
        return result


def keeps_zeros(name: str, args: Any) -> bool:
    if name != "to" and any(isinstance(x, Tensor) for x in args[1:]):
        return False
    return name in KEEP_ZEROS or (name.strip("_") in ("gt", "ne") and args[1] == 0)


def rows(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Tensor) else len(x)


@contextmanager
def any_batch_size(step: Step) -> Iterator[None]:
    """Python's `len` must give a number, which would fix the graph's batch size at that of the example."""
    names = {kind.__module__ for module in step.agent.modules() for kind in type(module).__mro__}
    with ExitStack() as patches:
        for name in (name for name in names if name.partition(".")[0] not in ("torch", "builtins")):
            patches.enter_context(patch.object(sys.modules[name], "len", rows, create=True))
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """The exporter speaks of its own progress and insides, and prints whole graphs when it fails."""
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        before = logging.root.manager.disable
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(before)


class Exported(torch.nn.Module):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step

    def forward(self, arrays: list[Tensor]) -> tuple[Tensor, ...]:
        with OneStep():
            return self.step(*arrays)


def to_onnx(step: Step, metadata: dict[str, str]) -> bytes:
    examples = [torch.from_numpy(np.zeros((3, *shape), dtype)) for dtype, shape in step.inputs.values()]
    shapes = ([{0: torch.export.Dim("batch", min=1)}] * len(examples),)
    outputs = [*step.task_actions.names, "next_state"]
    try:
        with torch.no_grad(), any_batch_size(step), quietly():
            program = torch.export.export(Exported(step).eval(), (examples,), dynamic_shapes=shapes, strict=False)
            options: dict[str, Any] = {"output_names": outputs, "opset_version": OPSET}
            result: Any = torch.onnx.export(program, dynamic_shapes=shapes, dynamo=True, **options)
    except Exception as error:  # each stage of the exporter fails in a way of its own
        raise UsageError(
            f"the network cannot be written as ONNX ({root_cause(error)}): in a step of your core or script, use only "
            "torch's operations, and torch.where in place of an `if` on a tensor's values"
        ) from None
    name_inputs(result.model.graph, [*step.inputs])
    onnxscript.ir.passes.common.ClearMetadataAndDocStringPass()(result.model)  # they hold this machine's paths
    result.model.metadata_props.update(metadata)
    return bytes(result.model_proto.SerializeToString())


def name_inputs(graph: Any, names: list[str]) -> None:
    """A key such as `cat` may be the name of a value inside the graph, which then gives way."""
    for value in (value for node in graph.all_nodes() for value in node.outputs if value.name in names):
        value.name = f"inner/{value.name}"
    for value, name in zip(graph.inputs, names, strict=True):
        value.name = name


def root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def open_session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's own errors have no common class
        raise UsageError(f"ONNX Runtime cannot run the network ({root_cause(error)}): avoid that operation") from None


def read_metadata(path: Path) -> dict[str, str]:
    """Nothing, if it is no ONNX file."""
    try:
        return {entry.key: entry.value for entry in onnx.load(path, load_external_data=False).metadata_props}
    except Exception:  # each kind of damage raises an error of its own
        return {}
