"""Rules for `pow`, on integers and on floats.

A float power is `exp(y * log(abs(x)))`, with the logarithm in twice the precision, times a factor
for the sign. Whatever depends on only the base or only the exponent is computed before it is
broadcast. So many powers of one base cost one `exp` each, and `power_tables.py` avoids even that
for whole exponents that are constants.
"""

import decimal
import math

import numpy as np

from unified_api.backends.native.ir.lazy_arrays import LazyArray, literal, pointwise
from unified_api.backends.native.rules.power_tables import power_by_table
from unified_api.backends.native.schedule.scheduler import OpSite, Scheduler, arithmetic_rules
from unified_api.core import Ints, dtypes

# Storing the logarithm takes two passes, one for each half, so it pays from this many uses on.
_MIN_LOGARITHM_USES = 3
_LOGARITHM_DIGITS = 40  # more than two doubles hold


@arithmetic_rules
def pow_(s: Scheduler, site: OpSite, base: LazyArray, exponent: LazyArray) -> LazyArray:
    shape = site.output.dims
    if base.dtype in dtypes.INTEGRAL:
        return _integer_power(s.broadcast(base, shape), s.broadcast(exponent, shape))
    if _number(exponent) == 0.5:
        return _power_of_one_half(s.for_reuse(s.broadcast(base, shape)))
    from_table = power_by_table(s, base, exponent, shape, _general_power)
    return from_table or _general_power(s, base, exponent, shape)


arithmetic_rules["fractional_pow"] = pow_


def _general_power(s: Scheduler, base: LazyArray, exponent: LazyArray, shape: Ints) -> LazyArray:
    """Return a power of floats, in the shape that they broadcast to."""
    base, exponent = s.for_reuse(base), s.for_reuse(exponent)
    magnitude = _magnitude(s, base, exponent, shape)
    known_base = _number(base)
    if known_base is not None and known_base > 0:
        return magnitude
    return pointwise("multiply", magnitude, _sign(s, base, exponent, shape))


def _number(x: LazyArray) -> float | None:
    """Return the value of a literal, or `None` for any other array."""
    return None if x.expr.literal is None else np.frombuffer(x.expr.literal, x.dtype).item()


def _test(name: str, *operands: LazyArray | float) -> LazyArray:
    return pointwise(name, *operands, dtype=dtypes.bool)


def _integer_power(base: LazyArray, exponent: LazyArray) -> LazyArray:
    """Return a power of integers. A check rejects a negative exponent, which here counts as 0."""
    exponent = pointwise("maximum", exponent, 0)
    if _number(base) == 2:
        return pointwise("bitwise_left_shift", 1, exponent)
    return pointwise("integer_power", base, exponent)


def _power_of_one_half(x: LazyArray) -> LazyArray:
    """Return `x ** 0.5` by a square root, corrected so that -0.0 gives 0.0 and -inf gives inf."""
    root = pointwise("sqrt", pointwise("add", x, 0))
    return pointwise("where", _test("equal", x, -math.inf), math.inf, root)


def _magnitude(s: Scheduler, base: LazyArray, exponent: LazyArray, shape: Ints) -> LazyArray:
    """Return `abs(base) ** exponent`, in the shape that they broadcast to."""
    exponent = s.broadcast(exponent, shape)
    known_base = _number(base)
    if known_base is not None and 0 < abs(known_base) < math.inf:
        context = decimal.Context(prec=_LOGARITHM_DIGITS)
        logarithm = context.ln(decimal.Decimal.from_float(abs(known_base)))
        high = float(base.dtype.type(float(logarithm)))
        low = float(context.subtract(logarithm, decimal.Decimal.from_float(high)))
        return pointwise("exp_of_product", exponent, high, low)
    size = pointwise("abs", base)
    if base.size * _MIN_LOGARITHM_USES > exponent.size:
        return pointwise("unsigned_power", s.broadcast(size, shape), exponent)
    halves = [s.broadcast(pointwise(name, size), shape) for name in ("log_high", "log_low")]
    return pointwise("exp_of_product", exponent, *halves)


def _sign(s: Scheduler, base: LazyArray, exponent: LazyArray, shape: Ints) -> LazyArray:
    """Return the factor that turns the magnitude of a power into the power: 1, -1 or NaN.

    A fractional power of a negative number is NaN, unless that number is -0.0 or infinite.
    """
    of_edge, of_ordinary = (s.broadcast(x, shape) for x in _signs_for_negative_base(exponent))
    is_ordinary = _test("bitwise_and", _test("less", base, 0), _test("less", -math.inf, base))
    of_negative = pointwise("where", s.broadcast(is_ordinary, shape), of_ordinary, of_edge)
    return pointwise("where", s.broadcast(_test("signbit", base), shape), of_negative, 1)


def _signs_for_negative_base(exponent: LazyArray) -> tuple[LazyArray, LazyArray]:
    """Return `_sign` for a base of -0.0 or `-inf`, and for any other negative base."""
    dtype, shape = exponent.dtype, exponent.shape
    known = _number(exponent)
    if known is not None and math.isfinite(known):
        sign = -1 if known % 2 == 1 else 1
        ordinary = sign if known.is_integer() else math.nan
        return literal(sign, dtype, shape), literal(ordinary, dtype, shape)
    evened = pointwise("multiply", pointwise("trunc", pointwise("multiply", exponent, 0.5)), 2)
    is_odd = _test("equal", pointwise("abs", pointwise("subtract", exponent, evened)), 1)
    of_edge = pointwise("where", is_odd, -1, literal(1, dtype, shape))
    is_whole = _test("equal", pointwise("trunc", exponent), exponent)
    return of_edge, pointwise("where", is_whole, of_edge, math.nan)
