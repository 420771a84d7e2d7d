"""Runs a function on real tensors, and notes each of torch's operations as nodes, those of a backward pass too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from rightnet.fast.trust import Declined, Needless, paused

from .arithmetic import COMPARISONS, ON_ANY, OPERATIONS
from .graph import Buffer, Call, Map, Node, Product, View, make_map
from .loops import LANES, neutral
from .rewrites import WithoutReading, rewrite_of
from .trees import filler, tensors_in
from .vectors import KINDS
from .windows import Window, resized

MOST_NODES = 40_000
MOST_BYTES = 2**25  # in a buffer. Beside larger ones Python costs nothing, and a trace would hold much memory
REDUCTIONS = {"sum": "add", "amax": "maximum", "amin": "minimum"}
VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")  # which their schemas do not admit
FACTORIES = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")  # they read only a shape


class Deviation(Declined):
    """Python read a tensor's value while it was traced, and now the value is another. Nothing has been changed yet."""

    def __init__(self) -> None:
        super().__init__("its Python depends on a tensor's values, as with `.item()` or an `if`")


class Recorder(TorchDispatchMode):
    """`known` are the tensors that the function may read beside its inputs, such as weights."""

    active: ClassVar["Recorder | None"] = None

    def __init__(self, known: list[Tensor]) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.buffers: dict[StorageWeakRef, Buffer] = {}  # a weak key frees the memory, but is never another's key
        self.known = known
        self.ports: set[Buffer] = set()  # of the inputs and the outputs
        self.windows: dict[Buffer, Window] = {}  # the inputs that may be appended to
        self.rewriting: list[Any] = []
        self.is_aside = False
        for x in known:
            self.register(x).kept = x.detach()

    @contextmanager
    def recording(self) -> Iterator[None]:
        Recorder.active = self
        try:
            with paused(), WithoutReading(), self:
                yield
        finally:
            Recorder.active = None

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Nothing in this block is noted."""
        before, self.is_aside = self.is_aside, True
        try:
            yield
        finally:
            self.is_aside = before

    def register(self, x: Tensor) -> Buffer:
        storage = x.untyped_storage()
        if storage.nbytes() > MOST_BYTES and Recorder.active:
            raise Needless
        return self.buffers.setdefault(StorageWeakRef(storage), Buffer(storage.nbytes()))

    def buffer_of(self, x: Tensor) -> Buffer | None:
        return self.buffers.get(StorageWeakRef(x.untyped_storage()))

    def input_like(self, x: Tensor, spare: int = 0) -> Tensor:
        """A copy with the same strides, whose buffer begins where it does, and has spare elements after it."""
        extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride())) if x.numel() else 0
        copy = x.detach().as_strided([extent + spare], [1]).clone()
        self.ports.add(self.register(copy))
        return copy.as_strided(x.shape, x.stride()).detach()

    def output_of(self, x: Tensor, may_be_itself: bool = False) -> Tensor:
        """While recording: x with a whole buffer of its own."""
        buffer = self.view(x).buffer
        is_free = buffer.kept is None and buffer not in self.ports and not self.is_gradient(buffer)
        if not (may_be_itself and is_free and x.is_contiguous() and x.nbytes == buffer.size):
            x = x.detach().clone(memory_format=torch.contiguous_format)
        self.ports.add(self.register(x))
        return x.detach()

    def is_gradient(self, buffer: Buffer) -> bool:
        return any(x.is_leaf and x.grad is not None and self.buffer_of(x.grad) is buffer for x in self.known)

    def refuse_writes_to(self, inputs: list[Tensor]) -> None:
        writes = [view for node in self.nodes for view in node.writes if view.buffer in self.ports]
        if any(view.buffer is x.buffer and view.overlaps(x) for x in map(self.view, inputs) for view in writes):
            raise Declined("it changes an input in place")

    def view(self, x: Tensor) -> View:
        is_plain = x.is_cpu and x.layout == torch.strided and not x.is_conj() and not x.is_neg()
        if not is_plain or type(x) not in (Tensor, torch.nn.Parameter):
            raise Declined("it has a kind of tensor that a trace cannot hold")
        buffer = self.buffer_of(x) if x.numel() else Buffer(0)
        if buffer is None:
            raise Declined("it adds to earlier gradients, or reads a tensor from NumPy, a cache or another thread")
        return View(buffer, x.dtype, int(x.storage_offset()), tuple(x.shape), x.stride())

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_aside or operation.namespace == "profiler":
            return operation(*args, **kwargs)
        if len(self.nodes) > MOST_NODES:
            raise Declined(f"it has over {MOST_NODES:,} operations")
        for way in (self.by_parts, self.as_made, self.as_appended, self.as_node, self.by_rewrite):
            if (result := way(operation, args, kwargs)) is not NotImplemented:
                return result
        return self.as_call(operation, args, kwargs)

    def by_parts(self, operation: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return operation.decompose(*args, **kwargs)

    def by_rewrite(self, operation: Any, args: Any, kwargs: Any) -> Any:
        has_out = any(argument.is_out for argument in operation._schema.arguments)
        is_usual = all(x.dtype in KINDS for x in tensors_in(args)) or operation.namespace == "prims"
        if has_out or not is_usual or operation in self.rewriting or not (rewrite := rewrite_of(operation)):
            return NotImplemented
        self.rewriting.append(operation)
        try:
            with self:
                return rewrite(*args, **kwargs)
        finally:
            self.rewriting.pop()

    def as_made(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """Views, and tensors whose values do not depend on another's."""
        name = operation.overloadpacket.__name__
        if name == "lift_fresh":  # torch.tensor made it
            return self.constant(args[0])
        if (operation.is_view and operation.namespace != "prims") or name in VIEWS:
            return operation(*args, **kwargs)
        if torch.Tag.inplace_view in operation.tags and not name.startswith(("resize", "set")):
            return operation(*args, **kwargs)
        if "empty" in name:
            result = operation(*args, **kwargs)
            self.register(result)
            return result
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        if is_random or (tensors_in((args, kwargs)) and name not in FACTORIES):
            return NotImplemented
        result = operation(*args, **kwargs)
        return self.constant(result) if isinstance(result, Tensor) else result

    def constant(self, x: Tensor) -> Tensor:
        """A copy, as the function may change it in place."""
        result = torch.empty_like(x)
        self.register(result)
        first = x.flatten()[:1]
        if x.numel() and x.dtype in KINDS and (x == first).all():
            return self.add_map("copy", x.dtype, result.copy_(x), [first.item()])
        self.register(x).kept = x
        with self:
            return result.copy_(x)

    def as_appended(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """`cat` of an input's end and something short, as a sliding window does. Given room, nothing is moved."""
        if operation is not torch.ops.aten.cat.default or len(args[0]) != 2 or len(args) != 2:
            return NotImplemented
        (old, new), axis = args[0], args[1] % args[0][0].ndim
        window = self.windows.get(self.view(old).buffer)
        if not window or not window.can_take(old, new, axis):
            return NotImplemented
        window.take(axis, new.shape[axis])
        if not window.has_room:
            return NotImplemented
        whole = resized(old, axis, old.shape[axis] + new.shape[axis])
        with self:
            whole.narrow(axis, old.shape[axis], new.shape[axis]).copy_(new)
        return whole

    def as_node(self, operation: Any, args: Any, kwargs: Any) -> Any:
        name = operation.overloadpacket.__name__.removesuffix("_")
        is_usual = all(x.dtype in KINDS and x.numel() for x in tensors_in(args))
        if not is_usual or operation.namespace != "aten" or kwargs.get("dtype") not in (None, *KINDS):
            return NotImplemented
        if name in ("clone", "_to_copy", "copy", "fill"):
            out = operation(*args, **kwargs)
            return self.add_map("copy", out.dtype, out, [args[name in ("copy", "fill")]])
        if name == "flip":
            return self.add_flip(operation(*args), *args)
        if name in REDUCTIONS and kwargs.keys() <= {"dtype"}:
            return self.add_reduction(REDUCTIONS[name], operation(*args, **kwargs), *args)
        if kwargs:
            return NotImplemented
        if operation.overloadpacket.__name__ in ("mm", "bmm", "addmm") and args[0].is_floating_point():
            return self.add_product(operation, args)
        is_elementary = name in ON_ANY or (name in OPERATIONS and args[0].is_floating_point())
        if not is_elementary or len(args) > (3 if name == "where" else 2):
            return NotImplemented
        out = operation(*args)
        return self.add_map(name, torch.result_type(*args) if name in COMPARISONS else out.dtype, out, args)

    def add_map(self, name: str, dtype: torch.dtype, out: Tensor, operands: Any) -> Tensor:
        views = [self.view(x.expand_as(out)) if isinstance(x, Tensor) else x for x in operands]
        self.register(out)
        self.nodes.append(make_map(name, dtype, self.view(out), views, self.view(out)))
        return out

    def add_flip(self, out: Tensor, x: Tensor, axes: list[int]) -> Tensor:
        """A tensor cannot have a negative stride, but a view here can."""
        self.register(out)
        view = self.view(x)
        offset, strides = view.offset, list(view.strides)
        for axis in axes if x.ndim else ():
            offset += (x.shape[axis] - 1) * strides[axis]
            strides[axis] *= -1
        backwards = view._replace(offset=offset, strides=tuple(strides))
        self.nodes.append(make_map("copy", out.dtype, self.view(out), [backwards], self.view(out)))
        return out

    def add_reduction(self, name: str, out: Tensor, x: Tensor, axes: Any = None, *_: Any) -> Tensor:
        axes = {axis % max(x.ndim, 1) for axis in axes or range(x.ndim)}
        self.register(out)
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        totals = self.view(out.view(kept).expand_as(x))
        node = make_map(name, out.dtype, totals, [totals, self.view(x)], self.view(x))
        self.add_map("copy", out.dtype, out, [neutral(node)])
        self.nodes.append(node)
        return out

    def add_product(self, operation: Any, args: Any) -> Tensor:
        *start, a, b = args
        rows, terms = a.shape[-2:]
        is_dense = b.stride(-1) == 1
        with self:
            if terms == 1:  # these are no matrices to speak of
                return sum(start, a * b)
            if b.shape[-1] == 1:
                return sum(start, (a * b.mT).sum(-1, keepdim=True))
            if rows == 1 and not is_dense:
                return sum(start, (a * b.mT).sum(-1).unsqueeze(-2))
        b = b if is_dense else self.transposed(b)
        out = operation(*start, a, b)
        self.register(out)
        views = [self.view(x if x.ndim == 3 else x[None]) for x in (out, a, b, *(x.expand_as(out) for x in start))]
        self.nodes.append(Product(views[0], views[1], views[2], views[3] if start else None))
        return out

    def transposed(self, b: Tensor) -> Tensor:
        """A copy with dense rows, made a strip of columns at a time, so that the lines being read stay in the cache."""
        out = b.contiguous()
        self.register(out)
        width = LANES if b.shape[-1] % LANES == 0 else b.shape[-1]
        strips, old = (self.view(x.unflatten(-1, (-1, width)).transpose(-2, -3)) for x in (out, b))
        self.nodes.append(Map("copy", out.dtype, strips.merged(), (old.merged(),)))
        return out

    def as_call(self, operation: Any, args: Any, kwargs: Any) -> Any:
        inputs = tensors_in((args, kwargs))
        by_numbers = operation is torch.ops.aten.index.Tensor and all(x.dtype != torch.bool for x in inputs[1:])
        if torch.Tag.dynamic_output_shape in operation.tags and not by_numbers:
            raise Declined("the shape of a tensor depends on its values, as with x[mask]")
        if torch.Tag.inplace_view in operation.tags:
            raise Declined("it resizes a tensor in place")
        fill = filler((args, kwargs))

        def call(*tensors: Tensor) -> Any:
            args, kwargs = fill(iter(tensors))
            return operation(*args, **kwargs)

        schema = operation._schema.arguments
        given = dict(zip((argument.name for argument in schema), args)) | kwargs
        changed = tensors_in([given.get(x.name) for x in schema if x.alias_info and x.alias_info.is_write])
        if torch.Tag.data_dependent_output in operation.tags:
            return self.add_check(call, inputs)
        return self.add_call(call, inputs, changed)

    def add_check(self, read: Callable[..., Any], inputs: list[Tensor]) -> Any:
        if any(view.buffer.kept is not None for node in self.nodes for view in node.writes):
            raise Declined("Python reads a tensor's value, as `.item()` does, after a weight has changed")
        value = read(*inputs)

        def check(*tensors: Tensor) -> None:
            if read(*tensors) != value:
                raise Deviation

        self.nodes.append(Call(check, [*map(self.view, inputs)], []))
        return value

    def add_call(self, function: Callable[..., Any], inputs: list[Tensor], changed: list[Tensor]) -> Any:
        """It may change some of its inputs, and return those or new tensors."""
        reads = [*map(self.view, inputs)]
        with self.aside():
            result = function(*inputs)
        outputs = tensors_in(result)
        fresh = [n for n, x in enumerate(outputs) if not any(x is other for other in changed)]
        for n in fresh:
            self.register(outputs[n])
        count = len(inputs)

        def call(*tensors: Tensor) -> None:
            results = tensors_in(function(*tensors[:count]))
            for n, place in zip(fresh, tensors[count:]):
                place.copy_(results[n])

        self.nodes.append(Call(call, reads, [*map(self.view, [*(outputs[n] for n in fresh), *changed])]))
        return result


def outside_torch(function: Callable[..., Any], inputs: list[Tensor], changed: list[Tensor] | None = None) -> Any:
    """Call a function that works on the tensors' memory, as a kernel does. A trace then calls it too."""
    if Recorder.active and not Recorder.active.is_aside:
        return Recorder.active.add_call(function, inputs, changed or [])
    return function(*inputs)
