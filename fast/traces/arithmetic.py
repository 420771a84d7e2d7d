"""torch's elementary operations, on vectors. None calls a library, which would take one lane at a time."""

import math
import operator
from collections.abc import Callable, Iterable

from .vectors import Vector


def series(x: Vector, coefficients: Iterable[float]) -> Vector:
    """The polynomial with these coefficients, the constant first."""
    *lower, highest = coefficients
    total = x.like(highest)
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def exp(x: Vector) -> Vector:
    """2^k 2^r, for a whole k and |r| ≤ ½. The first is a float's exponent field."""
    power = x * math.log2(math.e)
    power = (power < -127).choose(-127, power)  # in this form, NaN stays NaN
    power = (power > 128).choose(128, power)
    offset = 1.5 * 2**23 + 127  # adding it rounds, and leaves k + 127 in the lowest bits
    rounded = power + offset
    two_to_k = (rounded.cast("bitcast", "i32") << 23).cast("bitcast", "float")
    return two_to_k * series(power - (rounded - offset), [math.log(2) ** n / math.factorial(n) for n in range(8)])


def expm1(x: Vector) -> Vector:
    small = x * series(x, [1 / math.factorial(n) for n in range(1, 9)])
    return (x.apply("fabs") < 0.5).choose(small, exp(x) - 1)


def log(x: Vector) -> Vector:
    """k log 2 + log m, for m between √½ and √2. That is 2 artanh((m - 1) / (m + 1))."""
    is_tiny = x < 2.0**-126
    bits = is_tiny.choose(x * 2.0**23, x).cast("bitcast", "i32")
    k = (bits - 0x3F3504F3) >> 23  # the bits of √½
    m = (bits - (k << 23)).cast("bitcast", "float")
    s = (m - 1) / (m + 1)
    result = is_tiny.choose(k - 23, k).to("float") * math.log(2) + s * series(s * s, [2 / n for n in (1, 3, 5, 7, 9)])
    result = (x < math.inf).choose(result, x)
    result = (x < 0).choose(math.nan, result)
    return x.equals(0).choose(-math.inf, result)


def log1p(x: Vector) -> Vector:
    """The quotient undoes the rounding of 1 + x."""
    total = 1 + x
    return (total.equals(1) | x.equals(math.inf)).choose(x, log(total) * (x / (total - 1)))


def tanh(x: Vector) -> Vector:
    """2 σ(2x) - 1. Near 0 that difference cancels, so a Padé approximant takes over."""
    square = x * x
    is_small = square < 0.25
    above = is_small.choose(x * series(square, [105, 10]), 2)
    below = is_small.choose(series(square, [105, 45, 1]), 1 + exp(x * -2))
    return above / below - is_small.choose(0, x.like(1))


def erf(x: Vector) -> Vector:
    """Abramowitz and Stegun's 7.1.26, whose error is under 2e-7."""
    t = 1 / (1 + 0.3275911 * x.apply("fabs"))
    size = 1 - series(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]) * exp(-1 * x * x)
    return sign(x) * size


def sine(x: Vector, shift: float = 0.0) -> Vector:
    """Half turns are taken off in double precision, and each changes the sign."""
    angle = x.cast("fpext", "double") + shift
    half_turns = (angle * (1 / math.pi)).apply("rint")
    is_odd = half_turns - 2 * (half_turns * 0.5).apply("floor")
    rest = ((angle - half_turns * math.pi) * (1 - 2 * is_odd)).cast("fptrunc", "float")
    return rest * series(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])


def sign(x: Vector) -> Vector:
    return (x > 0).to(x.kind) - (x < 0).to(x.kind)


def maximum(a: Vector, b: Vector) -> Vector:
    return ((a > b) | a.differs(a)).choose(a, b)


def minimum(a: Vector, b: Vector) -> Vector:
    return ((a < b) | a.differs(a)).choose(a, b)


Operations = dict[str, Callable[..., Vector]]

COMPARISONS: Operations = {
    "eq": Vector.equals,
    "ne": Vector.differs,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
ON_ANY: Operations = COMPARISONS | {
    "copy": lambda x: x,
    "where": Vector.choose,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": lambda x: x * -1,
    "maximum": maximum,
    "minimum": minimum,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": lambda x: x ^ -1,
}
OPERATIONS: Operations = ON_ANY | {  # these are for floats alone
    "div": operator.truediv,
    "reciprocal": lambda x: 1 / x,
    "abs": lambda x: x.apply("fabs"),
    "sign": sign,
    "sgn": sign,
    "floor": lambda x: x.apply("floor"),
    "round": lambda x: x.apply("rint"),
    "sqrt": lambda x: x.apply("sqrt"),
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "sigmoid": lambda x: 1 / (1 + exp(x * -1)),
    "tanh": tanh,
    "erf": erf,
    "sin": sine,
    "cos": lambda x: sine(x, math.pi / 2),
}
