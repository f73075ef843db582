"""Emits `exp`, `log`, `sin` and their kin as vector code, accurate to 2 units in the last place.

Each function reduces its argument to a small range, evaluates a polynomial from `coefficients.py`,
and undoes the reduction. Where one float is too coarse, a number is held as the sum of two: a
`high` part, and a small `low` part or `error`. Rare, difficult arguments go to the C library. A
lane's result never depends on the other lanes.

The order of the arithmetic decides the rounding errors, so do not simplify it algebraically.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from unified_api.backends.native.codegen import coefficients
from unified_api.backends.native.codegen.builder import DOUBLE, IRValue, ValueOrNumber

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582")
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525")
_LN10 = Fraction("2.30258509299404568401799145468436420760110148862877298")

# These dictionaries are keyed by the width of a float in bits.
_MANTISSA_BITS = {32: 23, 64: 52}
_EXPONENT_BIAS = {32: 127, 64: 1023}
_EXP_LIMIT = {32: 105.0, 64: 750.0}  # beyond this magnitude, `exp` is 0 or infinite
_LN2_HIGH_BITS = {32: 15, 64: 41}  # few enough that the product with any exponent is exact
_DOUBLE_SIGN_BIT = 63
# The square of a number is well within range if its magnitude is within this factor of 1.
_SAFE_TO_SQUARE = {32: 2.0**48, 64: 2.0**448}
_RESCALE_BITS = {32: 102, 64: 627}  # a shift of the exponent that makes any other number as safe

_EXP_NEGLIGIBLE = 40  # `exp(-x)` is lost when it is added to 1, from this `x` on
_EXPM1_LINEAR = 2.0**-60  # below this magnitude, `expm1(x)` rounds to `x`
# Beyond this magnitude, 1 is lost beside a square. Below its inverse, the square is lost beside 1.
_SQUARE_DOMINATES = {32: 2.0**12, 64: 2.0**26}
_TANH_POLYNOMIAL_LIMIT = 0.625  # the end of the range that `coefficients.TANH` was fitted on
_SINH_POLYNOMIAL_LIMIT = 1  # likewise for `coefficients.SINH`
_ATAN_POLYNOMIAL_LIMIT = 0.5625  # and for `coefficients.ATAN`
_ASIN_POLYNOMIAL_LIMIT = 0.5  # and for `coefficients.ASIN`
_ERF_LIMIT = 6  # from here on, `erf` rounds to 1
_NORMAL_TAIL_LIMIT = 39  # from here on, the normal distribution's tail underflows to 0
_MAX_ANGLE = 2.0**20  # reducing a larger angle takes more digits of pi than two floats hold
# More digits are also needed if the remainder is below this times the number of quarter turns.
_ANGLE_CANCELLATION = 2.0**-29


def call_libm(name: str, *operands: IRValue) -> IRValue:
    """Call the C library's function on each lane. `name` is its name for doubles."""
    f = operands[0].f
    values = f.unify(*operands)
    type = values[0].type
    symbol = f"{name}f" if type.bits == 32 else name
    scalar = type.with_lanes(1)
    results = [f.call(symbol, scalar, *[x.lane(i) for x in values]) for i in range(type.lanes)]
    return f.vector(results)


def _libm_where(is_hard: IRValue, result: IRValue, name: str, *operands: IRValue) -> IRValue:
    """Return `result`, with the C library's function `name` computing the lanes where `is_hard`.

    The library is called only if there is such a lane.
    """
    patched = lambda: [is_hard.select(call_libm(name, *operands), result)]
    (result,) = result.f.replace_if(is_hard.any(), [result], patched)
    return result


def _fma(a: IRValue, b: ValueOrNumber, c: ValueOrNumber) -> IRValue:
    """Return `a * b + c`, rounded once if the processor can do that."""
    return a.f.intrinsic("fmuladd", a, b, c)


def _product_error(a: IRValue, b: ValueOrNumber, product: IRValue) -> IRValue:
    """Return exactly what rounding has left out of `product = a * b`."""
    return a.f.intrinsic("fma", a, b, -product)


def _polynomial(x: IRValue, terms: Sequence[float]) -> IRValue:
    """Evaluate a polynomial, whose coefficients start with the lowest power.

    Horner's rule runs in `x * x` over pairs of terms, which halves its latency. The constant term
    is added last and alone, which keeps the accuracy.
    """
    constant, *higher = terms
    square = x * x
    pairs = [_fma(x, b, a) for a, b in zip(higher[::2], higher[1::2])]
    if len(higher) % 2:
        pairs.append(x.f.constant(x.type, higher[-1]))
    total = pairs.pop()
    for pair in reversed(pairs):
        total = _fma(total, square, pair)
    return _fma(total, x, constant)


def _split(number: Fraction, high_bits: int) -> tuple[float, float]:
    """Split a number into `high + low`. With few bits in `high`, its multiples are exact."""
    _, exponent = math.frexp(number)
    low = number % Fraction(2) ** (exponent - high_bits)
    return float(number - low), float(low)


def _split_ln2(x: IRValue) -> tuple[float, float]:
    return _split(_LN2, _LN2_HIGH_BITS[x.type.bits])


def _nearest_integer(x: IRValue, scale: float, bias: int = 0) -> tuple[IRValue, IRValue]:
    """Round `x * scale` to `k`. Return `k` as a float, and a word whose low bits are `k + bias`.

    Adding a number so large that it has no bits for a fraction does the rounding.
    """
    large = 1.5 * 2.0 ** _MANTISSA_BITS[x.type.bits] + bias
    shifted = _fma(x, scale, large)
    return shifted - large, shifted.bitcast("u")


def _power_of_two(biased_exponent: IRValue) -> IRValue:
    """Return the float whose exponent field is the low bits of a word, and whose mantissa is 0."""
    return (biased_exponent << _MANTISSA_BITS[biased_exponent.type.bits]).bitcast("f")


def _reduce_exp(
    x: IRValue, bias: int, x_error: IRValue | None = None
) -> tuple[IRValue, IRValue, IRValue]:
    """Write `exp(x + x_error)` as `2**k * (1 + high + low)`, where `high` has no rounding error.

    Return a word whose low bits are `k + bias`, and then `high` and `low`.
    """
    k, biased_k = _nearest_integer(x, 1 / math.log(2), bias)
    ln2_high, ln2_low = _split_ln2(x)
    high = _fma(k, -ln2_high, x)
    low = k * -ln2_low if x_error is None else _fma(k, -ln2_low, x_error)
    r = high + low
    return biased_k, high, _fma(r * r, _polynomial(r, coefficients.EXP[x.type.bits]), low)


def exp(x: IRValue, x_error: IRValue | None = None, halvings: int = 0) -> IRValue:
    """Return `exp(x + x_error) / 2**halvings`. The optional `x_error` is far smaller than `x`."""
    limit = _EXP_LIMIT[x.type.bits]
    clipped = x.at_most(limit).at_least(-limit)
    bias = 2 * _EXPONENT_BIAS[x.type.bits] - halvings
    biased_k, high, low = _reduce_exp(clipped, bias, x_error)
    if x_error is None:
        y = 1 + (high + low)
    else:  # this is nearly correctly rounded, so that `pow` is exact where a float can be
        y = 1 + high
        y += (high - (y - 1)) + low
    # Scaling by two factors reaches both the denormals and infinity, which one factor cannot.
    half = biased_k >> 1
    return y * _power_of_two(half) * _power_of_two(biased_k - half)


def expm1(x: IRValue) -> IRValue:
    """Return `exp(x) - 1`, computed at half the scale so that it does not overflow too soon."""
    bias = _EXPONENT_BIAS[x.type.bits]
    past_overflow = (bias + 1.25) * math.log(2)
    clipped = x.at_most(past_overflow).at_least(-_EXP_NEGLIGIBLE)
    biased_k, high, low = _reduce_exp(clipped, bias - 1)
    half_scale = _power_of_two(biased_k)
    is_linear = abs(x) < _EXPM1_LINEAR
    half_result = _fma(half_scale, low, _fma(half_scale, high, half_scale - 0.5))
    return is_linear.select(x, 2 * half_result)


def _reduce_log(x: IRValue) -> tuple[IRValue, IRValue]:
    """Return floats `k` and `f` with `x = 2**k * (1 + f)` and `sqrt(1/2) <= 1 + f < sqrt(2)`."""
    mantissa_bits = _MANTISSA_BITS[x.type.bits]
    bias = _EXPONENT_BIAS[x.type.bits]
    one_bits = bias << mantissa_bits
    sqrt_half_bits = ((bias - 1) << mantissa_bits) + int((math.sqrt(2) - 1) * 2**mantissa_bits)
    is_denormal = x < 2.0 ** (1 - bias)
    normal = is_denormal.rarely_select(x * 2.0**mantissa_bits, x)
    # This addition carries into the exponent just when the mantissa is at least sqrt(2).
    word = normal.bitcast("u") + (one_bits - sqrt_half_bits)
    # Placing the exponent in the mantissa of `2**mantissa_bits` converts it to a float.
    large_bits = (bias + mantissa_bits) << mantissa_bits
    k = ((word >> mantissa_bits) | large_bits).bitcast("f") - (2.0**mantissa_bits + bias)
    k = is_denormal.rarely_select(k - mantissa_bits, k)
    mantissa = word & (2**mantissa_bits - 1)
    return k, (mantissa + sqrt_half_bits).bitcast("f") - 1


def _log_terms(f: IRValue, low: IRValue | float) -> IRValue:
    """Return `f - log(1 + f) - low`, for an `f` from `_reduce_log` and a small `low`."""
    s = f / (2 + f)  # log(1 + f) is 2 * atanh(s)
    half_square = 0.5 * f * f
    z = s * s
    series = _fma(z, _polynomial(z, coefficients.LOG[f.type.bits]), half_square)
    return half_square - _fma(s, series, low)


def _with_log_edges(x: IRValue, y: IRValue) -> IRValue:
    """Return `y` where `x` is positive and finite, and elsewhere what any logarithm gives."""
    outside = x.equals(0).select(x.f.constant(x.type, -math.inf), math.nan)
    return (x <= 0).rarely_select(outside, (~(x < math.inf)).rarely_select(x, y))


def log(x: IRValue, correction: IRValue | None = None) -> IRValue:
    """Return `log(x)`, plus an optional small `correction` that is added before the rounding."""
    k, f = _reduce_log(x)
    ln2_high, ln2_low = _split_ln2(x)
    low = k * ln2_low if correction is None else _fma(k, ln2_low, correction)
    return _with_log_edges(x, _fma(k, ln2_high, f - _log_terms(f, low)))


def _log_to_base(x: IRValue, log_of_base: Fraction) -> IRValue:
    """Return `log(x) / log_of_base`, which is exact where `x` is a whole power of the base."""
    k, f = _reduce_log(x)
    per_octave_high, per_octave_low = _split(_LN2 / log_of_base, _LN2_HIGH_BITS[x.type.bits])
    scale_high, scale_low = _split(1 / log_of_base, _MANTISSA_BITS[x.type.bits] + 1)
    low = _fma(_log_terms(f, 0), -scale_high, _fma(f, scale_low, k * per_octave_low))
    return _with_log_edges(x, _fma(k, per_octave_high, _fma(f, scale_high, low)))


def log2(x: IRValue) -> IRValue:
    return _log_to_base(x, _LN2)


def log10(x: IRValue) -> IRValue:
    return _log_to_base(x, _LN10)


def log1p(x: IRValue) -> IRValue:
    """Return `log(1 + x)`, corrected to first order for the rounding of `1 + x`."""
    rounded = 1 + x
    is_zero = x.equals(0)  # which must keep its sign
    correction = (x - (rounded - 1)) / rounded
    return is_zero.select(x, log(rounded, correction))


def _half_exp(size: IRValue) -> IRValue:
    """Return `exp(size) / 2`, nearly correctly rounded, even where `exp(size)` would overflow."""
    return exp(size, x_error=size.f.constant(size.type, 0), halvings=1)


def sinh(x: IRValue) -> IRValue:
    """Return `sinh(x)`: by a polynomial near 0, and elsewhere as `(exp(x) - exp(-x)) / 2`."""
    size = abs(x)
    z = x * x
    near = _fma(size * z, _polynomial(z, coefficients.SINH[x.type.bits]), size)
    half = _half_exp(size)
    far = half - 0.25 / half
    return x.f.intrinsic("copysign", (size < _SINH_POLYNOMIAL_LIMIT).select(near, far), x)


def cosh(x: IRValue) -> IRValue:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def tanh(x: IRValue) -> IRValue:
    """Return `tanh(x)`: by a polynomial near 0, and elsewhere as `1 - 2 / (exp(2 * x) + 1)`."""
    bits = x.type.bits
    size = abs(x)
    z = x * x
    near = _fma(size * z, _polynomial(z, coefficients.TANH[bits]), size)
    doubled = (size + size).at_most(_EXP_NEGLIGIBLE)
    biased_k, high, low = _reduce_exp(doubled, _EXPONENT_BIAS[bits])
    scale = _power_of_two(biased_k)
    far = 1 - 2 / _fma(scale, high + low, scale + 1)
    return x.f.intrinsic("copysign", (size < _TANH_POLYNOMIAL_LIMIT).select(near, far), x)


def tanh_derivative(x: IRValue) -> IRValue:
    """Return `1 - tanh(x) ** 2`, in a form that does not cancel in the tails."""
    decay = exp(-2 * abs(x))
    return 4 * decay / ((1 + decay) * (1 + decay))


def _log_of_root_plus(x: IRValue, sign: int) -> IRValue:
    """Return `log(x + sqrt(x * x + sign))`, corrected for each rounding. `sign` is 1 or -1."""
    square = x * x
    root = x.f.intrinsic("sqrt", _fma(x, x, sign))
    # The terms of `square + sign - root * root` are added in the order in which they cancel.
    if sign > 0:
        residual = _minus_square(square.at_least(1), root) + square.at_most(1)
    else:
        residual = _minus_square(square - 1, root)
    root_error = _root_error(root, residual + _product_error(x, x, square))
    larger, smaller = (root, x) if sign > 0 else (x, root)
    total = larger + smaller
    correction = (smaller - (total - larger) + root_error) / total
    is_large = x > _SQUARE_DOMINATES[x.type.bits]  # then the total is `2 * x`, which may overflow
    return log(is_large.select(x, total), is_large.select(math.log(2), correction))


def _minus_square(a: IRValue | float, b: IRValue) -> IRValue:
    """Return `a - b * b`, rounded only once."""
    return b.f.intrinsic("fma", -b, b, a)


def _root_error(root: IRValue, residual: IRValue) -> IRValue:
    """Return what a rounded square root lacks, given what its square lacks."""
    return root.equals(0).select(0, residual / (root + root))


def _odd_with_unit_slope(x: IRValue, of_size: IRValue) -> IRValue:
    """Return an odd function from its value at `abs(x)`, or `x` itself where that is tiny."""
    is_linear = abs(x) < 1 / _SQUARE_DOMINATES[x.type.bits]
    return is_linear.select(x, x.f.intrinsic("copysign", of_size, x))


def asinh(x: IRValue) -> IRValue:
    return _odd_with_unit_slope(x, _log_of_root_plus(abs(x), 1))


def acosh(x: IRValue) -> IRValue:
    return (x < 1).select(math.nan, _log_of_root_plus(x, -1))


def atanh(x: IRValue) -> IRValue:
    """Return `log((1 + x) / (1 - x)) / 2`, corrected for each rounding in the quotient."""
    size = abs(x)
    above, below = 1 + size, 1 - size
    quotient = above / below
    residual = _fma(quotient, size - (1 - below), size - (above - 1))
    residual -= _product_error(quotient, below, above)
    return _odd_with_unit_slope(x, 0.5 * log(quotient, residual / above))


def erf(x: IRValue) -> IRValue:
    """Return `erf(x)`: by a polynomial below 1, and above 1 through a fit of `log(erfc(x))`."""
    bits = x.type.bits
    size = abs(x)
    near = _fma(size, _polynomial(x * x, coefficients.ERF[bits]), size)
    far = 1 - exp(_polynomial((size - 1).at_most(_ERF_LIMIT - 1), coefficients.LOG_ERFC[bits]))
    return x.f.intrinsic("copysign", (size < 1).select(near, far), x)


def ndtr(x: IRValue) -> IRValue:
    """Return the standard normal distribution function.

    It is not held to 2 units in the last place, but its relative error stays small far into the
    lower tail. The tail is `exp(-x * x / 2)` times a smooth ratio, which is fitted in the variable
    `w = |x| / (4 + |x|)`, in a form that is exact at 0 and at infinity.
    """
    size = abs(x).at_most(_NORMAL_TAIL_LIMIT)
    t = 4 / (4 + size)  # which is 1 - w
    exponent = size * size * -0.5
    w = size * t * 0.25
    near = _fma(w, _polynomial(w, coefficients.NORMAL_TAIL[x.type.bits]), 0.5)
    ratio = t * _fma(t, near, w * (32 * math.pi) ** -0.5)
    tail = ratio * exp(exponent, _product_error(size, size * -0.5, exponent))
    return (x < 0).select(tail, 1 - tail)


def _sinusoid_of_float32(x: IRValue, is_cosine: bool) -> tuple[IRValue, IRValue]:
    """Do `_sinusoid`'s work in float64, where one polynomial is accurate over half a turn."""
    wide = x.cast(DOUBLE)
    pi_high, pi_low = _split(_PI, high_bits=31)
    half_turns, word = _nearest_integer(wide + math.pi / 2 if is_cosine else wide, 1 / math.pi)
    if is_cosine:
        half_turns -= 0.5
    r = _fma(half_turns, -pi_low, _fma(half_turns, -pi_high, wide))
    y = _fma(r * r * r, _polynomial(r * r, coefficients.HALF_SINE[32]), r)
    signed = (y.bitcast("u") ^ (word << _DOUBLE_SIGN_BIT)).bitcast("f")  # each half turn negates
    return signed.cast(x.type), abs(x) > _MAX_ANGLE


def _reduce_angle(x: IRValue, bias: int = 0) -> tuple[IRValue, IRValue, IRValue, IRValue]:
    """Write a float64 angle as `k` quarter turns plus `r + r_error`, at most an eighth of a turn.

    Return a word whose low bits are `k + bias`, then `r` and `r_error`, and then the lanes that are
    too hard and need the C library.
    """
    k, quadrant = _nearest_integer(x, 2 / math.pi, bias)
    quarter_high, quarter_low = _split(_PI / 2, high_bits=33)
    r_high = _fma(k, -quarter_high, x)
    r = _fma(k, -quarter_low, r_high)
    r_error = _fma(k, -quarter_low, r_high - r)
    has_cancelled = abs(r) < abs(k) * _ANGLE_CANCELLATION
    return quadrant, r, r_error, (abs(x) > _MAX_ANGLE) | has_cancelled


def _sinusoid_of_float64(x: IRValue, is_cosine: bool) -> tuple[IRValue, IRValue]:
    """Do `_sinusoid`'s work. The quadrant picks the sign, and either the sine or the cosine."""
    quadrant, r, r_error, is_hard = _reduce_angle(x, bias=1 if is_cosine else 0)
    is_odd = (quadrant & 1).differs(0)
    z = r * r
    one_bits = x.f.constant(x.type, 1).bitcast("u")
    sign = (one_bits | ((quadrant >> 1) << _DOUBLE_SIGN_BIT)).bitcast("f")
    sine = sign * r + _fma(sign * r * z, _polynomial(z, coefficients.SINE[64]), sign * r_error)
    higher = _fma(sign * z * z, _polynomial(z, coefficients.COSINE[64]), -sign * r * r_error)
    cosine = sign + _fma(z, sign * -0.5, higher)
    return is_odd.select(cosine, sine), is_hard


def _sinusoid(x: IRValue, is_cosine: bool) -> tuple[IRValue, IRValue]:
    """Return the sine or the cosine, and the lanes that are too hard and need the C library."""
    if x.type.bits == 32:
        return _sinusoid_of_float32(x, is_cosine)
    return _sinusoid_of_float64(x, is_cosine)


def sin(x: IRValue) -> IRValue:
    y, is_hard = _sinusoid(x, is_cosine=False)
    # A zero must keep its sign. For a scalar, a branch adds no latency, while a selection would.
    if x.type.lanes == 1:
        return _libm_where(is_hard | x.equals(0), y, "sin", x)
    return x.equals(0).select(x, _libm_where(is_hard, y, "sin", x))


def cos(x: IRValue) -> IRValue:
    y, is_hard = _sinusoid(x, is_cosine=True)
    return _libm_where(is_hard, y, "cos", x)


def tan(x: IRValue) -> IRValue:
    """Return the reduced angle's sine over its cosine, or in an odd quadrant `-cosine / sine`."""
    quadrant, r, r_error, is_hard = _reduce_angle(x.cast(DOUBLE))
    is_odd = (quadrant & 1).differs(0)
    z = r * r
    sine_rest = _fma(r * z, _polynomial(z, coefficients.SINE[64]), r_error)
    higher = _fma(z * z, _polynomial(z, coefficients.COSINE[64]), -r * r_error)
    cosine_rest = _fma(z, -0.5, higher)
    sine, cosine = r + sine_rest, 1 + cosine_rest
    numerator, denominator = is_odd.select(-cosine, sine), is_odd.select(sine, cosine)
    if x.type.bits == 32:
        y = numerator / denominator
    else:  # three roundings would be too many, so the quotient is corrected for them
        sine_error, cosine_error = sine_rest - (sine - r), cosine_rest - (cosine - 1)
        inverse = 1 / denominator
        y = numerator * inverse
        residual = is_odd.select(-cosine_error, sine_error)
        residual -= _product_error(y, denominator, numerator)
        residual = _fma(-y, is_odd.select(sine_error, cosine_error), residual)
        y = _fma(residual, inverse, y)
    return x.equals(0).rarely_select(x, _libm_where(is_hard, y.cast(x.type), "tan", x))


def _sorted_sizes(x: IRValue, y: IRValue) -> tuple[IRValue, IRValue]:
    """Return the larger and then the smaller of two magnitudes. A NaN may be either."""
    a, b = abs(x), abs(y)
    is_first_larger = a > b
    return is_first_larger.select(a, b), is_first_larger.select(b, a)


def _by_size(size: IRValue, if_huge: float, if_tiny: float, otherwise: float) -> IRValue:
    """Choose a number by whether the square of `size` could overflow, or underflow."""
    limit = _SAFE_TO_SQUARE[size.type.bits]
    unless_huge = (size < 1 / limit).select(size.f.constant(size.type, if_tiny), otherwise)
    return (size > limit).select(if_huge, unless_huge)


def _unless_infinite(x: IRValue, y: IRValue, result: IRValue) -> IRValue:
    """Return `result`, or infinity where `x` or `y` is infinite, even if the other is NaN."""
    return (abs(x).equals(math.inf) | abs(y).equals(math.inf)).select(math.inf, result)


def hypot(x: IRValue, y: IRValue) -> IRValue:
    """Return `sqrt(x * x + y * y)`, with both scaled by a power of 2 if their squares need that."""
    larger, smaller = _sorted_sizes(x, y)
    factor = 2.0 ** _RESCALE_BITS[x.type.bits]
    scale = _by_size(larger, 1 / factor, factor, 1)
    a, b = larger * scale, smaller * scale
    length = x.f.intrinsic("sqrt", _fma(a, a, b * b))
    return _unless_infinite(x, y, length * _by_size(larger, factor, 1 / factor, 1))


def log_hypot(x: IRValue, y: IRValue) -> IRValue:
    """Return `log(x * x + y * y) / 2`, corrected for the rounding of the squares and their sum."""
    larger, smaller = _sorted_sizes(x, y)
    shift = _RESCALE_BITS[x.type.bits]
    scale = _by_size(larger, 2.0**-shift, 2.0**shift, 1)
    a, b = larger * scale, smaller * scale
    a_squared, b_squared = a * a, b * b
    total = a_squared + b_squared
    error = _product_error(a, a, a_squared) + _product_error(b, b, b_squared)
    error += b_squared - (total - a_squared)
    unscaling = _by_size(larger, shift * math.log(2), -shift * math.log(2), 0)
    return _unless_infinite(x, y, _fma(log(total, error / total), 0.5, unscaling))


def _plus_eighths(eighths: IRValue, t: IRValue, z: IRValue, series: IRValue) -> IRValue:
    """Return the angle `t + t * z * series`, plus at most 4 eighths of a turn."""
    # The high part has two bits to spare, so its multiples up to 4 are exact.
    eighth_high, eighth_low = _split(_PI / 4, high_bits=_MANTISSA_BITS[t.type.bits] - 1)
    return _fma(eighths, eighth_high, t + _fma(t * z, series, eighths * eighth_low))


def _eighths_plus_atan(eighths: IRValue, t: IRValue) -> IRValue:
    z = t * t
    return _plus_eighths(eighths, t, z, _polynomial(z, coefficients.ATAN[t.type.bits]))


def atan2(y: IRValue, x: IRValue) -> IRValue:
    """Return the angle of the point `(x, y)`, as some eighths of a turn plus or minus `atan(t)`.

    `t` is the smaller magnitude over the larger. Near a diagonal it is their difference over their
    sum.
    """
    larger, smaller = _sorted_sizes(x, y)
    is_diagonal = (smaller >= larger * _ATAN_POLYNOMIAL_LIMIT) & larger.differs(0)
    scale = (larger > 1).select(x.f.constant(x.type, 0.5), 1)  # so that the sum cannot overflow
    a, b = smaller * scale, larger * scale
    t = is_diagonal.select(a - b, smaller) / is_diagonal.select(a + b, larger)
    t = smaller.equals(larger).select(0, t)  # two zeros or two infinities would give NaN
    eighths = is_diagonal.select(x.f.constant(x.type, 1), 0)
    is_steep = abs(y) > abs(x)
    is_left = x.bitcast("i") < 0
    eighths = is_steep.select(2 - eighths, eighths)
    eighths = is_left.select(4 - eighths, eighths)
    t = (is_steep ^ is_left).select(-t, t)
    return x.f.intrinsic("copysign", _eighths_plus_atan(eighths, t), y)


def atan(x: IRValue) -> IRValue:
    """Return `atan2(x, 1)`, by a reduction that has fewer steps."""
    size = abs(x)
    is_flat = size < _ATAN_POLYNOMIAL_LIMIT
    is_steep = size > 1 / _ATAN_POLYNOMIAL_LIMIT
    numerator = is_flat.select(size, is_steep.select(-1, size - 1))
    denominator = is_flat.select(1, is_steep.select(size, size + 1))
    eighths = is_flat.select(0, is_steep.select(x.f.constant(x.type, 2), 1))
    return x.f.intrinsic("copysign", _eighths_plus_atan(eighths, numerator / denominator), x)


def _reduce_asin(x: IRValue) -> tuple[IRValue, IRValue, IRValue, IRValue]:
    """Return whether `x` is near 0, and `t`, `z` and `series` for the angle `t + t * z * series`.

    Near 0 that angle is `asin(abs(x))`. Elsewhere it is `acos(abs(x))`, which equals
    `2 * asin(sqrt(z))` for `z = (1 - abs(x)) / 2`.
    """
    size = abs(x)
    is_near_zero = size < _ASIN_POLYNOMIAL_LIMIT
    far_z = _fma(size, -0.5, 0.5)
    z = is_near_zero.select(x * x, far_z)
    t = is_near_zero.select(size, 2 * x.f.intrinsic("sqrt", far_z))
    return is_near_zero, t, z, _polynomial(z, coefficients.ASIN[x.type.bits])


def asin(x: IRValue) -> IRValue:
    is_near_zero, t, z, series = _reduce_asin(x)
    eighths = is_near_zero.select(x.f.constant(x.type, 0), 2)
    angle = _plus_eighths(eighths, is_near_zero.select(t, -t), z, series)
    return x.f.intrinsic("copysign", angle, x)


def acos(x: IRValue) -> IRValue:
    is_near_zero, t, z, series = _reduce_asin(x)
    is_negative = x < 0
    eighths = is_near_zero.select(2, is_negative.select(x.f.constant(x.type, 4), 0))
    return _plus_eighths(eighths, (is_near_zero ^ is_negative).select(-t, t), z, series)


def fmod(a: IRValue, b: IRValue) -> IRValue:
    """Return C's `fmod(a, b)`, which is exact, and has the sign of `a`.

    One fused multiplication gives it, while the quotient is small enough to be off by at most 1.
    """
    f = a.f
    divisor = abs(b)
    quotient = f.intrinsic("trunc", abs(a) / divisor)
    remainder = f.intrinsic("fma", -quotient, divisor, abs(a))
    remainder = (remainder < 0).select(remainder + divisor, remainder)
    is_easy = (quotient < 2.0 ** _MANTISSA_BITS[a.type.bits]) & (divisor < math.inf)
    return _libm_where(~is_easy, f.intrinsic("copysign", remainder, a), "fmod", a, b)


def _extended_log(x: IRValue) -> tuple[IRValue, IRValue]:
    """Return `log(x)` as the sum of two floats, with the ten more bits that a large power needs."""
    if x.type.bits == 32:
        wide = log(x.cast(DOUBLE))
        high = wide.cast(x.type)
        return high, (wide - high.cast(DOUBLE)).cast(x.type)
    high, low = _extended_log_of_float64(x)
    return x.equals(0).select(-math.inf, (x < math.inf).select(high, x)), low


def _extended_log_of_float64(x: IRValue) -> tuple[IRValue, IRValue]:
    """Do `_extended_log`'s work for a positive, finite `x`.

    It sums `k * log(2) + 2 * s + 2/3 * s**3 + ...`, and tracks the error of each large term.
    """
    k, f = _reduce_log(x)
    ln2_high, ln2_low = _split_ln2(x)
    two_thirds_high, two_thirds_low = _split(Fraction(2, 3), high_bits=53)
    divisor = 2 + f
    s = f / divisor
    s_error = (-_product_error(s, divisor, f) - s * (f - (divisor - 2))) / divisor
    z = s * s
    cube = z * s
    cube_error = _fma(_product_error(s, s, z), s, _product_error(z, s, cube))
    cubic_term = cube * two_thirds_high
    low = _product_error(cube, two_thirds_high, cubic_term)
    low += _fma(cube_error, two_thirds_high, cube * two_thirds_low)
    low += _fma(cube * z, _polynomial(z, coefficients.LOG_REST[64]), 2 * s_error / (1 - z))
    high = k * ln2_high
    low = _fma(k, ln2_low, low)
    for term in (s + s, cubic_term):
        previous = high
        high = previous + term
        low += term - (high - previous)
    total = high + low
    return total, low - (total - high)


def log_high(x: IRValue) -> IRValue:
    high, _ = _extended_log(x)
    return high


def log_low(x: IRValue) -> IRValue:
    _, low = _extended_log(x)
    return low


def exp_of_product(y: IRValue, high: IRValue, low: IRValue) -> IRValue:
    """Return `exp(y * (high + low))`. As for a power, it is 1 wherever `y` or `high` is 0."""
    exponent = y * high
    error = _fma(y, low, _product_error(y, high, exponent))
    is_in_range = abs(exponent) < _EXP_LIMIT[y.type.bits]
    return (y.equals(0) | high.equals(0)).select(1, exp(exponent, is_in_range.select(error, 0)))


def unsigned_power(x: IRValue, y: IRValue) -> IRValue:
    return exp_of_product(y, *_extended_log(x))


# The emitter of each function, by its name in `ir/operations.py`.
ELEMENTARY_FUNCTIONS: dict[str, Callable[..., IRValue]] = {
    function.__name__: function
    for function in (
        *(exp, expm1, log, log1p, sinh, cosh, tanh, tanh_derivative, erf, ndtr, sin, cos),
        *(tan, log2, log10, asinh, acosh, atanh, asin, acos),
        *(hypot, log_hypot, atan, atan2, log_high, log_low, exp_of_product, unsigned_power),
    )
}
