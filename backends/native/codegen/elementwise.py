"""Emits the scalar operations that take only a few instructions, for scalars and vectors alike.

Each gives NumPy's result for every input, and none can trap.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

from unified_api.backends.native.codegen.builder import BOOL, WORD, IRValue
from unified_api.backends.native.codegen.elementary_functions import fmod


def _extremum(wins: Callable[[IRValue, IRValue], IRValue], a: IRValue, b: IRValue) -> IRValue:
    """Return the maximum or minimum, by the comparison `wins`. It is NaN if either input is."""
    # Kept apart from the test for NaN, this selection is a single instruction on x86.
    best = wins(a, b).select(a, b)
    return a.differs(a).select(a, best) if a.type.kind == "f" else best


def _integer_divmod(a: IRValue, b: IRValue) -> tuple[IRValue, IRValue]:
    """Return Python's `divmod(a, b)`, or `(0, 0)` if `b` is 0."""
    is_signed = b.type.kind == "i"
    by_zero = b.equals(0)
    # The processor traps on a division by 0, and on the lowest integer divided by -1.
    may_trap = by_zero | b.equals(-1) if is_signed else by_zero
    divisor = may_trap.select(1, b)
    quotient = a // divisor
    remainder = a % divisor
    if is_signed:  # the instructions round toward zero, and Python rounds down
        rounded_up = remainder.differs(0) & ((remainder ^ b) < 0)
        quotient = b.equals(-1).select(-a, rounded_up.select(quotient - 1, quotient))
        remainder = rounded_up.select(remainder + b, remainder)
    return by_zero.select(0, quotient), remainder


def _floor_divide(a: IRValue, b: IRValue) -> IRValue:
    """Return Python's `a // b`, but for floats `a / b` if `b` is 0 or either is infinite."""
    if a.type.kind != "f":
        quotient, _ = _integer_divmod(a, b)
        return quotient
    a, b = a.f.unify(a, b)
    remainder = fmod(a, b)
    nearly_whole = (a - remainder) / b
    rounded_up = remainder.differs(0) & ((remainder < 0) ^ (b < 0))
    nearly_whole = rounded_up.select(nearly_whole - 1, nearly_whole)
    below = _intrinsic("floor", nearly_whole)
    whole = (nearly_whole - below > 0.5).select(below + 1, below)
    plain = a / b
    is_special = abs(a).equals(math.inf) | abs(b).equals(math.inf) | b.equals(0)
    return is_special.select(plain, _intrinsic("copysign", whole, plain))


def _remainder(a: IRValue, b: IRValue) -> IRValue:
    """Return Python's `a % b`, which has the sign of `b`."""
    if a.type.kind != "f":
        _, remainder = _integer_divmod(a, b)
        return remainder
    remainder = fmod(*a.f.unify(a, b))
    has_wrong_sign = (remainder < 0) ^ (b < 0)
    corrected = has_wrong_sign.select(remainder + b, remainder)
    return remainder.equals(0).select(a.f.intrinsic("copysign", 0, b), corrected)


def _integer_power(base: IRValue, exponent: IRValue) -> IRValue:
    """Return a power by repeated squaring, with one step for each bit of the largest exponent."""
    f = base.f
    base, exponent = f.unify(base, exponent)
    all_bits = reduce(operator.or_, map(exponent.lane, range(exponent.type.lanes)))
    leading_zeros = f.call("llvm.ctlz.i64", WORD, all_bits.cast(WORD), f.constant(BOOL, False))
    initial = [f.constant(base.type, 1), base, exponent]
    with f.loop(leading_zeros, WORD.bits, carried=initial) as loop:
        power, square, bits = loop.carried
        power = (bits & 1).differs(0).select(power * square, power)
        loop.carried = [power, square * square, bits >> 1]
    return power


def _step_bits(grows: IRValue, x: IRValue) -> IRValue:
    """Return the float after `x` in magnitude if `grows`, and else the float before it."""
    bits = x.bitcast("u")
    return grows.select(bits + 1, bits - 1).bitcast(x.type.kind)


def _shift(shift: Callable[[IRValue, IRValue], IRValue], a: IRValue, count: IRValue) -> IRValue:
    """Shift `a`. As in NumPy, a count that is negative or too large shifts every bit out."""
    max_count = a.type.bits - 1
    keeps_sign = shift is operator.rshift and a.type.kind == "i"
    all_shifted_out = a >> max_count if keeps_sign else 0
    is_too_far = count.bitcast("u") > max_count
    return is_too_far.select(all_shifted_out, shift(a, count & max_count))


def _clamp_index(index: IRValue, size: IRValue) -> IRValue:
    """Wrap a negative index, and replace an index that is still out of range by the last one.

    A check normally rejects such an index first, but a graph from a file need not have the check.
    """
    wrapped = (index < 0).select(index + size, index)
    return wrapped.bitcast("u").at_most((size - 1).bitcast("u")).bitcast("i")


def _intrinsic(name: str, *operands: IRValue) -> IRValue:
    return operands[0].f.intrinsic(name, *operands)


# The emitter of each operation, by its name in `ir/operations.py`.
SIMPLE_OPERATIONS: dict[str, Callable[..., IRValue]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": operator.abs,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "integer_power": _integer_power,
    "product_error": lambda a, b: _intrinsic("fma", a, b, -(a * b)),
    "step_bits": _step_bits,
    "maximum": partial(_extremum, operator.gt),
    "minimum": partial(_extremum, operator.lt),
    "equal": IRValue.equals,
    "not_equal": IRValue.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "signbit": lambda x: x.bitcast("i") < 0,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": partial(_shift, operator.lshift),
    "bitwise_right_shift": partial(_shift, operator.rshift),
    "where": IRValue.select,
    "clamp": _clamp_index,
    "round": partial(_intrinsic, "rint"),
    **{name: partial(_intrinsic, name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign")},
}
