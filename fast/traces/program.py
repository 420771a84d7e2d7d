"""Compiles a trace's steps with LLVM, and runs them."""

import ctypes
import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from llvmlite import binding
from torch import Tensor

from rightnet.fast.kernels.disk_cache import Cache

from . import schedule
from .graph import Buffer, Call, Node, View, buffers_of
from .loops import FEATURES, FusedLoops, ProductLoops
from .vectors import Code

# It takes the table of addresses, the first time step, how many there are, and 1 or -1.
SEGMENT = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class Place(NamedTuple):
    """A buffer begins at `offset` + t × `step` bytes within the tensor of that number."""

    tensor: int
    offset: int = 0
    step: int = 0


class Program:
    """`given` places some buffers in the `count` tensors that each run gets. `lifted` nodes run only in `prepare`."""

    def __init__(self, lifted: list[Node], nodes: list[Node], given: dict[Buffer, Place], count: int) -> None:
        first, steps = schedule.fuse(lifted), schedule.fuse(nodes)
        schedule.choose_stores(first + steps, set(given))
        self.places = dict(given)
        self.count = count
        self.own: list[Tensor] = []  # the tensors whose addresses follow those of the given ones
        for buffer in (view.buffer for step in first + steps for view in step.writes + step.reads):
            if buffer.kept is not None and buffer not in self.places:
                self.places[buffer] = Place(count + len(self.own))
                self.own.append(buffer.kept.new_empty(0).set_(buffer.kept.untyped_storage()))
        lasting = buffers_of([view for step in first for view in step.writes])
        offsets, size = schedule.allocate(first + steps, set(self.places), lasting)
        self.places |= {buffer: Place(count + len(self.own), offset) for buffer, offset in offsets.items()}
        self.own.append(torch.zeros(size, dtype=torch.uint8))
        self.table = (ctypes.c_void_p * (count + len(self.own)))(*[0] * count, *map(Tensor.data_ptr, self.own))
        self.given: Sequence[Tensor] = ()

        module = Module(self.places)
        parts: list[Any] = [module.segment(first)]
        for is_pythons, group in groupby(steps, lambda step: isinstance(step, Call)):
            together = list(group)
            parts += together if is_pythons else [module.segment(together)]
        self.engine = compile_module(module.text())
        self.preparation, *self.parts = map(self.runner, parts)
        self.is_native = not any(isinstance(part, Call) for part in parts)

    def runner(self, part: Call | str) -> Callable[[int, int, int], object]:
        if isinstance(part, str):
            return partial(SEGMENT(self.engine.get_function_address(part)), ctypes.addressof(self.table))
        views = part.reads + part.writes
        fixed = [self.tensor(view, 0) if self.places[view.buffer].tensor >= self.count else None for view in views]
        return lambda t, *_: part.function(*[self.tensor(v, t) if x is None else x for v, x in zip(views, fixed)])

    def tensor(self, view: View, t: int) -> Tensor:
        number, offset, step = self.places[view.buffer]
        home = self.given[number] if number < self.count else self.own[number - self.count]
        first = (int(home.storage_offset()) * home.itemsize + offset + t * step) // view.dtype.itemsize + view.offset
        return torch.empty(0, dtype=view.dtype).set_(home.untyped_storage(), first, view.shape, view.strides)

    def prepare(self) -> None:
        """After the weights have changed."""
        self.preparation(0, 1, 1)

    def run(self, tensors: Sequence[Tensor], times: range = range(1)) -> None:
        """The tensors must have the sizes and the strides that they were traced with. Nothing checks that."""
        self.table[: self.count] = [*map(Tensor.data_ptr, tensors)]
        if self.is_native:
            for part in self.parts:
                part(times.start, len(times), times.step)
            return
        self.given = tensors
        with torch.no_grad():
            for t in times:
                for part in self.parts:
                    part(t, 1, 1)
        self.given = ()


class Module:
    """A program's assembly. Steps that differ only in their addresses share a function."""

    def __init__(self, places: dict[Buffer, Place]) -> None:
        self.places = places
        self.kernels: dict[tuple[int, str], str] = {}  # the name of each, by its count of pointers and its body
        self.segments: list[str] = []
        self.declarations: set[str] = set()

    def segment(self, steps: Iterable[Any]) -> str:
        """Add a function that runs these, and return its name."""
        code = Code()
        with code.loop("%count") as index:
            t = code(f"add i64 %first, {code(f'mul i64 {index}, %direction')}")
            for step in steps:
                is_fusion = isinstance(step, schedule.Fusion)
                views = step.views() if is_fusion else step.writes + step.reads
                loops = FusedLoops(step).code if is_fusion else ProductLoops(step).code
                self.declarations |= loops.declarations
                name = self.kernels.setdefault((len(views), loops.text()), f"kernel{len(self.kernels)}")
                pointers = ", ".join(f"ptr {self.address(code, view, t)}" for view in views)
                code.lines.append(f"call void @{name}({pointers})")
        name = f"segment{len(self.segments)}"
        self.segments.append(f"define void @{name}(ptr %table, i64 %first, i64 %count, i64 %direction) nounwind")
        self.segments[-1] += f" {{\n{code.text()}\n}}"
        return name

    def address(self, code: Code, view: View, t: str) -> str:
        number, offset, step = self.places[view.buffer]
        home = code(f"load ptr, ptr {code.moved('%table', number, 8)}")
        return code.moved(code.moved(home, 1, offset + view.offset * view.dtype.itemsize), t, step)

    def text(self) -> str:
        functions = []
        for (count, body), name in self.kernels.items():
            pointers = ", ".join(f"ptr %p{n}" for n in range(count))
            functions.append(f"define internal void @{name}({pointers}) nounwind {{\n{body}\n}}")
        return "\n".join([*sorted(self.declarations), *functions, *self.segments])


def compile_module(text: str) -> Any:
    """Returns the engine that owns the machine code. That is kept on disk, beside Numba's."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    processor = binding.get_host_cpu_name()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(processor, FEATURES, opt=2, jit=True)
    key = hashlib.sha256(text.encode()).hexdigest(), processor, FEATURES, binding.llvm_version_info
    module = binding.parse_assembly(text)
    files = stored = None
    with suppress(Exception):  # there is no folder to write to, no such file, or a damaged one
        files = Cache(compile_module).files
        stored = files.load(key)
    if not stored:
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()  # variables become registers
        passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))

    def keep(_: Any, code: bytes) -> None:
        with suppress(OSError):
            if files:
                files.save(key, code)

    engine = binding.create_mcjit_compiler(module, machine)
    engine.set_object_cache(keep, lambda _: stored)
    engine.finalize_object()
    return engine
