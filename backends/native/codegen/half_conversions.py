"""Emits the conversions from and to float16 and bfloat16, which round to nearest, ties to even.

A half-precision value is a 16-bit integer in the generated code. Where the processor cannot convert
it, integer arithmetic does, since LLVM would call functions that the process may not have.
"""

from unified_api.backends.native.codegen.builder import DOUBLE, IRType, IRValue, type_of
from unified_api.backends.native.ir.target import converts_float16
from unified_api.core import DType, dtypes

_SINGLE = IRType("f", 32)
_SINGLE_BITS = IRType("u", 32)
_HALF_BITS = IRType("u", 16)
_LLVM_HALF = IRType("f", 16)

_BFLOAT_DROPPED_BITS = 16  # a bfloat16 is the upper half of a float32
_BFLOAT_QUIET_BIT = 0x40

_FLOAT16_DROPPED_BITS = 13  # of float32's mantissa
_FLOAT16_SIGN_SHIFT = 16
_FLOAT16_SIGN = 0x8000
_FLOAT16_INFINITY = 0x7C00
_FLOAT16_NAN = 0x7E00
_FLOAT16_SMALLEST_NORMAL = 2.0**-14
_FLOAT16_MANTISSA = 0x3FF
_EXPONENT_GAP = (127 - 15) << 23  # between the two biases, in float32's exponent field
_HALF_AS_BITS = 0x3F000000  # the float32 0.5, whose last place is the smallest float16
_FLOAT16_SMALLEST = 2.0**-24


def convert(x: IRValue, old: DType, new: DType) -> IRValue:
    """Convert each lane between any two real dtypes, like `astype`."""
    if old == new:
        return x
    if old in dtypes.HALF:
        x = _widen(x, old)
    if new not in dtypes.HALF:
        return x.cast(type_of(new))
    single = _rounded_to_odd(x) if old == dtypes.float64 else x.cast(_SINGLE)
    return _to_float16(single) if new == dtypes.float16 else _to_bfloat16(single)


def _widen(x: IRValue, dtype: DType) -> IRValue:
    """Return a half-precision value as a float32, which is exact."""
    if dtype == dtypes.bfloat16:
        return (x.cast(_SINGLE_BITS) << _BFLOAT_DROPPED_BITS).bitcast("f")
    if converts_float16():
        return x.bitcast("f").cast(_SINGLE)
    bits = x.cast(_SINGLE_BITS)
    size = bits & (_FLOAT16_SIGN - 1)
    normal = (size << _FLOAT16_DROPPED_BITS) + _EXPONENT_GAP
    normal = (size >= _FLOAT16_INFINITY).select(normal + _EXPONENT_GAP, normal)
    denormal = (size.bitcast("i").cast(_SINGLE) * _FLOAT16_SMALLEST).bitcast("u")
    unsigned = (size <= _FLOAT16_MANTISSA).select(denormal, normal)
    return (unsigned | ((bits & _FLOAT16_SIGN) << _FLOAT16_SIGN_SHIFT)).bitcast("f")


def _rounded_to_odd(x: IRValue) -> IRValue:
    """Return a float64 as a float32, choosing the neighbour whose last bit is 1 if it is inexact.

    Such a number is never a tie in half precision, so rounding it again is like rounding only once.
    """
    nearest = x.cast(_SINGLE)
    back = nearest.cast(DOUBLE)
    truncated = nearest.bitcast("u") - (abs(back) > abs(x)).cast(_SINGLE_BITS)
    return (truncated | back.differs(x).cast(_SINGLE_BITS)).bitcast("f")


def _shift_rounding(bits: IRValue, count: int) -> IRValue:
    """Return `bits / 2**count`, rounded to nearest with ties to even."""
    is_odd = (bits >> count) & 1
    return (bits + ((1 << (count - 1)) - 1) + is_odd) >> count


def _to_bfloat16(x: IRValue) -> IRValue:
    bits = x.bitcast("u")
    nan = (bits >> _BFLOAT_DROPPED_BITS) | _BFLOAT_QUIET_BIT  # rounding could make it infinite
    return x.differs(x).select(nan, _shift_rounding(bits, _BFLOAT_DROPPED_BITS)).cast(_HALF_BITS)


def _to_float16(x: IRValue) -> IRValue:
    if converts_float16():
        return x.cast(_LLVM_HALF).bitcast("u")
    size = abs(x)
    normal = _shift_rounding(size.bitcast("u") - _EXPONENT_GAP, _FLOAT16_DROPPED_BITS)
    denormal = (size + 0.5).bitcast("u") - _HALF_AS_BITS  # the addition does the rounding
    is_denormal = size < _FLOAT16_SMALLEST_NORMAL
    unsigned = is_denormal.select(denormal, normal.at_most(_FLOAT16_INFINITY))
    sign = (x.bitcast("u") >> _FLOAT16_SIGN_SHIFT) & _FLOAT16_SIGN
    return (x.differs(x).select(_FLOAT16_NAN, unsigned) | sign).cast(_HALF_BITS)
