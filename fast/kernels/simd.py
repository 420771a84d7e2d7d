"""A Numba type for LANES adjacent floats, which the CPU handles in one instruction.

    for e in range(0, E, LANES):
        store(y, (b, e), 2 * load(x, (b, e)))        # y[b] = 2 x[b]

The last axis of these arrays must be contiguous. Lanes beyond its end load as 0 and are not stored, so any size works.
Left to itself, LLVM vectorises short loops poorly, and keeps no running sum in a register. These vectors are its
portable ones, which it maps to whatever the CPU has.
"""

import operator
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Any = extending.intrinsic  # its stubs count the typing context as an argument

LANES = 16 if "+avx512f" in (vars(config)["CPU_FEATURES"] or get_host_cpu_features()) else 8
INT = ir.IntType(32)
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(INT, LANES)


class VectorType(types.Type):
    pass


VECTOR = VectorType(f"float32x{LANES}")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))

# ---------------------------------------------------- Arithmetic ----------------------------------------------------


def spread(builder: Any, number: Any) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, INT(0))
    return builder.shuffle_vector(first, first, INTS(None))


def operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """The arguments as float32s, which fill all lanes if the result is a vector."""
    if signature.return_type != VECTOR:
        return [context.cast(builder, x, kind, types.float32) for x, kind in zip(values, signature.args)]
    return [
        x if kind == VECTOR else spread(builder, context.cast(builder, x, kind, types.float32))
        for x, kind in zip(values, signature.args)
    ]


def define(operation: Any, instruction: str) -> None:
    """Let this operator take two vectors, or a vector and a number."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*operands(context, builder, signature, values), flags=["contract"])

    type_callable(operation)(lambda _: lambda a, b: VECTOR if VECTOR in (a, b) else None)
    for kinds in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(operation, *kinds)(generate)


for name, instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    define(getattr(operator, name), instruction)
    define(getattr(operator, f"i{name}"), instruction)


@intrinsic
def full(_: Any, number: Any) -> Any:
    """A vector with this number in every lane."""
    return VECTOR(number), lambda *call: operands(*call)[0]


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then if a < b else otherwise`, for vectors or numbers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b, then, otherwise = operands(context, builder, signature, values)
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return (VECTOR if VECTOR in (a, b) else types.float32)(a, b, then, otherwise), generate


@intrinsic
def split_power(_: Any, power: Any) -> Any:
    """2^k and power - k, for the whole k nearest to a power in [-127, 128]. 2^-127 gives 0, and 2^128 infinity."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (power,) = values
        ints = INTS if power.type == FLOATS else INT
        offset = power.type(1.5 * 2**23 + 127)  # adding it rounds, and leaves k + 127 in the lowest bits
        rounded = builder.fadd(power, offset, flags=["contract"])
        two_to_k = builder.bitcast(builder.shl(builder.bitcast(rounded, ints), ints(23)), power.type)
        rest = builder.fsub(power, builder.fsub(rounded, offset, flags=["contract"]), flags=["contract"])
        return context.make_tuple(builder, signature.return_type, [two_to_k, rest])

    return (types.UniTuple(power, 2)(power), generate) if power in (VECTOR, types.float32) else None


def across_lanes(combine: Any) -> Any:
    """A function that reduces a vector to a number, by combining its halves again and again."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def fold(x: Any, half: int) -> Any:
            return combine(builder, x, builder.shuffle_vector(x, x, INTS([lane ^ half for lane in range(LANES)])))

        halves = [LANES >> n for n in range(1, LANES.bit_length())]
        return builder.extract_element(reduce(fold, halves, values[0]), INT(0))

    return intrinsic(lambda _, x: (types.float32(VECTOR), generate))


total = across_lanes(lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
highest = across_lanes(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))

# ------------------------------------------------------ Memory ------------------------------------------------------


def locate(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any, Any]:
    """For an array and an index: the address, whether all lanes lie within the last axis, and which of them do."""
    kind, index_kinds = signature.args[:2]
    array = context.make_array(kind)(context, builder, values[0])
    indices = zip(cgutils.unpack_tuple(builder, values[1]), index_kinds)
    index = [context.cast(builder, i, index_kind, types.intp) for i, index_kind in indices]
    address = builder.bitcast(cgutils.get_item_pointer(context, builder, kind, array, index), FLOATS.as_pointer())
    left = builder.sub(builder.extract_value(array.shape, kind.ndim - 1), index[-1])
    inside = builder.icmp_signed("<", INTS(list(range(LANES))), spread(builder, builder.trunc(left, INT)))
    return address, builder.icmp_signed(">=", left, left.type(LANES)), inside


def call_masked(builder: Any, action: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [x.type for x in values])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.masked.{action}.v{LANES}f32.p0"), values
    )


def suits(array: Any, index: Any) -> bool:
    return array.dtype == types.float32 and array.ndim == len(index) and array.layout != "F"


def loader(beyond: float) -> Any:
    """A function that loads a vector, with this value in the lanes beyond the array's end."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, is_whole, inside = locate(context, builder, signature, values)
        result = cgutils.alloca_once(builder, FLOATS)
        with builder.if_else(is_whole, likely=True) as (whole, part):  # some CPUs are slow with masks
            with whole:
                builder.store(builder.load(address, align=4), result)
            with part:
                builder.store(call_masked(builder, "load", FLOATS, address, INT(4), inside, FLOATS(beyond)), result)
        return builder.load(result)

    return intrinsic(lambda _, array, index: (VECTOR(array, index), generate) if suits(array, index) else None)


load, load_scores = loader(0.0), loader(-float("inf"))


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, is_whole, inside = locate(context, builder, signature, values)
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(values[2], address, align=4)
            with part:
                call_masked(builder, "store", ir.VoidType(), values[2], address, INT(4), inside)

    return (types.void(array, index, VECTOR), generate) if suits(array, index) else None
