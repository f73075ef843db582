"""The code of each operation in `kernels.OPERATIONS`, for scalars and vectors alike."""

import operator
from collections.abc import Callable
from functools import partial

from unified_api.backends.native.codegen.builder import Value
from unified_api.backends.native.codegen.elementary_functions import from_libm


def _extreme(wins: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    best = wins(a, b).select(a, b)  # one instruction on x86, which the test for NaN would prevent
    return a.differs(a).select(a, best) if a.type.kind == "f" else best


def _divided(a: Value, b: Value) -> tuple[Value, Value]:
    """Python's `divmod` for integers, with 0 for a zero divisor. Two divisors would trap."""
    zero, signed = b.equals(0), a.type.kind == "i"
    divisor = (zero | b.equals(-1) if signed else zero).select(1, b)
    quotient, rest = a // divisor, a % divisor
    if signed:
        under = rest.differs(0) & ((rest ^ b) < 0)
        quotient = b.equals(-1).select(-a, under.select(quotient - 1, quotient))
        rest = under.select(rest + b, rest)
    return zero.select(0, quotient), rest


def _remainder(a: Value, b: Value) -> Value:
    if a.type.kind != "f":
        return _divided(a, b)[1]
    rest = from_libm("fmod", a, b)
    moved = ((rest < 0) ^ (b < 0)).select(rest + b, rest)
    return rest.equals(0).select(a.f.intrinsic("copysign", 0, b), moved)


def _shifted(shift: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """As in NumPy, a count that is negative or too large shifts every bit out."""
    last = a.type.bits - 1
    out = a >> last if shift is operator.rshift and a.type.kind == "i" else 0
    return (b.view("u") > last).select(out, shift(a, b & last))


def _clamped(index: Value, size: Value) -> Value:
    """Checks come first, but a graph from a file need have none."""
    return (index < 0).select(index + size, index).view("u").at_most((size - 1).view("u")).view("i")


def _intrinsic(name: str, *operands: Value) -> Value:
    return operands[0].f.intrinsic(name, *operands)


CODE: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": operator.abs,
    "floor_divide": lambda a, b: _divided(a, b)[0],
    "remainder": _remainder,
    "maximum": partial(_extreme, operator.gt),
    "minimum": partial(_extreme, operator.lt),
    "equal": Value.equals,
    "not_equal": Value.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "signbit": lambda x: x.view("i") < 0,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": partial(_shifted, operator.lshift),
    "bitwise_right_shift": partial(_shifted, operator.rshift),
    "where": Value.select,
    "clamp": _clamped,
    "round": partial(_intrinsic, "rint"),
    **{name: partial(_intrinsic, name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign")},
}
