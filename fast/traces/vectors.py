"""Writes LLVM's assembly. Its vectors are portable: LLVM maps them to whatever the CPU has."""

import ctypes
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

KINDS = {torch.float32: "float", torch.int64: "i64", torch.bool: "i1"}
FLOATS = ("float", "double")


class Code:
    """The body of one function, whose vectors have this many lanes."""

    def __init__(self, lanes: int = 1) -> None:
        self.lanes = lanes
        self.variables: list[str] = []
        self.lines: list[str] = []
        self.declarations: set[str] = set()

    def __call__(self, instruction: str) -> str:
        """Returns the name of its result."""
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def text(self) -> str:
        return "\n".join([*self.variables, *self.lines, "ret void"])

    @contextmanager
    def loop(self, count: int | str) -> Iterator[str]:
        """Gives the name of the index. `count` is at least 1."""
        if count == 1:
            yield "0"
            return
        n = len(self.lines)
        self.lines += [f"br label %before{n}", f"before{n}:", f"br label %loop{n}", f"loop{n}:"]
        yield self(f"phi i64 [0, %before{n}], [%next{n}, %after{n}]")
        self.lines += [f"br label %after{n}", f"after{n}:", f"%next{n} = add nuw nsw i64 %v{n + 4}, 1"]
        is_done = self(f"icmp eq i64 %next{n}, {count}")
        self.lines += [f"br i1 {is_done}, label %end{n}, label %loop{n}", f"end{n}:"]

    def moved(self, pointer: str, index: int | str, step: int) -> str:
        """By `index` times `step` bytes."""
        if not step or index in (0, "0"):
            return pointer
        distance = index * step if isinstance(index, int) else self(f"mul nsw i64 {index}, {step}")
        return self(f"getelementptr i8, ptr {pointer}, i64 {distance}")

    def constant(self, kind: str, value: float) -> "Vector":
        if kind in FLOATS:
            rounded = ctypes.c_float(value).value if kind == "float" else value
            literal = "0x" + struct.pack(">d", rounded).hex()
        else:
            literal = str(int(bool(value) if kind == "i1" else value))
        return Vector(self, kind, "<" + ", ".join([f"{kind} {literal}"] * self.lanes) + ">")

    def shuffled(self, kind: str, size: int, name: str, places: list[int]) -> str:
        """These lanes of a vector of that size. The place `size` holds 0."""
        source = f"<{size} x {kind}>"
        mask = ", ".join(f"i32 {place}" for place in places)
        return self(f"shufflevector {source} {name}, {source} zeroinitializer, <{len(places)} x i32> <{mask}>")

    def load(self, kind: str, pointer: str, step: int, live: int) -> "Vector":
        """`live` elements that lie `step` bytes apart. With a step of 0, every lane gets the same."""
        held = "i8" if kind == "i1" else kind
        if not step:
            name = self.shuffled(held, 1, self(f"load <1 x {held}>, ptr {pointer}, align 1"), [0] * self.lanes)
        elif step == size_of(held):
            name = self(f"load <{live} x {held}>, ptr {pointer}, align 1")
            if live < self.lanes:
                name = self.shuffled(held, live, name, [min(lane, live) for lane in range(self.lanes)])
        else:
            name = "zeroinitializer"
            for lane in range(live):
                element = self(f"load {held}, ptr {self.moved(pointer, lane, step)}")
                name = self(f"insertelement <{self.lanes} x {held}> {name}, {held} {element}, i32 {lane}")
        return Vector(self, held, name).to(kind)

    def store(self, x: "Vector", pointer: str, step: int, live: int) -> None:
        x = x.to("i8") if x.kind == "i1" else x
        if step == size_of(x.kind):
            name = x.name if live == self.lanes else self.shuffled(x.kind, self.lanes, x.name, [*range(live)])
            self.lines.append(f"store <{live} x {x.kind}> {name}, ptr {pointer}, align 1")
            return
        for lane in range(live):
            element = self(f"extractelement {x}, i32 {lane}")
            self.lines.append(f"store {x.kind} {element}, ptr {self.moved(pointer, lane, step)}")


def size_of(kind: str) -> int:
    return {"float": 4, "i64": 8, "i8": 1}[kind]


def operator(on_floats: str, on_integers: str = "", on_flags: str = "", swap: bool = False) -> Any:
    """A method of Vector, with these instructions for the three kinds of element."""

    def apply(self: "Vector", other: "Vector | float") -> "Vector":
        a, b = (self.like(other), self) if swap else (self, self.like(other))
        instruction = on_floats if a.kind in FLOATS else on_integers
        if a.kind == "i1" and on_flags:
            instruction = on_flags
        return Vector(a.code, "i1" if "cmp" in instruction else a.kind, a.code(f"{instruction} {a}, {b.name}"))

    return apply


class Vector:
    """Arithmetic on these adds instructions to the code. `contract` allows a fused multiply-add, and nothing else."""

    def __init__(self, code: Code, kind: str, name: str) -> None:
        self.code = code
        self.kind = kind
        self.name = name
        self.type = f"<{code.lanes} x {kind}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = operator("fadd contract", "add", "or")
    __mul__ = __rmul__ = operator("fmul contract", "mul")
    __sub__ = operator("fsub contract", "sub")
    __rsub__ = operator("fsub contract", "sub", swap=True)
    __truediv__ = operator("fdiv")
    __rtruediv__ = operator("fdiv", swap=True)
    __and__ = operator("", "and")
    __or__ = operator("", "or")
    __xor__ = operator("", "xor")
    __lshift__ = operator("", "shl")
    __rshift__ = operator("", "ashr")
    __lt__ = operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = operator("fcmp oge", "icmp sge", "icmp uge")
    equals = operator("fcmp oeq", "icmp eq")
    differs = operator("fcmp une", "icmp ne")

    def like(self, other: "Vector | float") -> "Vector":
        return other if isinstance(other, Vector) else self.code.constant(self.kind, other)

    def choose(self, then: Any, otherwise: Any) -> "Vector":
        """For a vector of flags."""
        model = then if isinstance(then, Vector) else otherwise
        return Vector(self.code, model.kind, self.code(f"select {self}, {model.like(then)}, {model.like(otherwise)}"))

    def cast(self, instruction: str, kind: str) -> "Vector":
        return Vector(self.code, kind, self.code(f"{instruction} {self} to <{self.code.lanes} x {kind}>"))

    def to(self, kind: str) -> "Vector":
        if kind == self.kind:
            return self
        if kind == "i1":
            return self.differs(0)
        if self.kind == "i1":
            return self.cast("uitofp" if kind in FLOATS else "zext", kind)
        return self.cast("sitofp" if kind in FLOATS else "fptosi", kind)

    def apply(self, function: str) -> "Vector":
        """One of LLVM's own, for which CPUs have an instruction."""
        name = f"@llvm.{function}.v{self.code.lanes}f{32 if self.kind == 'float' else 64}"
        self.code.declarations.add(f"declare {self.type} {name}({self.type})")
        return Vector(self.code, self.kind, self.code(f"call {self.type} {name}({self})"))


class Variable:
    """A vector that a loop changes. LLVM keeps it in a register."""

    def __init__(self, first: Vector) -> None:
        self.first = first
        self.code = first.code
        self.place = f"%variable{len(self.code.variables)}"
        self.code.variables.append(f"{self.place} = alloca {first.type}")
        self.set(first)

    def get(self) -> Vector:
        return Vector(self.code, self.first.kind, self.code(f"load {self.first.type}, ptr {self.place}"))

    def set(self, x: Vector) -> None:
        self.code.lines.append(f"store {x}, ptr {self.place}")
