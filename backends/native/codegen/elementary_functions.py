"""Vector forms of the elementary functions, to within 2 ulp. No lane depends on another."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from unified_api.backends.native.codegen import coefficients
from unified_api.backends.native.codegen.builder import DOUBLE, Operand, Value

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582")
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525")
_FRACTION, _BIAS = {32: 23, 64: 52}, {32: 127, 64: 1023}  # of a float, by its bits
_EXP_LIMIT = {32: 105.0, 64: 750.0}  # beyond this `exp` is 0 or infinite
_MANY_TURNS = 2.0**20  # from here on, an angle is reduced by the C library


def from_libm(name: str, *operands: Value) -> Value:
    """The C library's function, lane by lane."""
    f = operands[0].f
    values = f.alike(*operands)
    type = values[0].type
    name += "f" * (type.bits == 32)
    return f.vector(
        [f.call(name, type.times(1), *[x.lane(i) for x in values]) for i in range(type.lanes)]
    )


def _unless(hard: Value, result: Value, name: str, *operands: Value) -> Value:
    """The result, with the C library's in the lanes that are `hard`."""
    patched = lambda: [hard.select(from_libm(name, *operands), result)]
    return result.f.unless(hard.any(), [result], patched)[0]


def _fma(a: Value, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once if the processor can."""
    return a.f.intrinsic("fmuladd", a, b, c)


def _product_error(a: Value, b: Operand, product: Value) -> Value:
    return a.f.intrinsic("fma", a, b, -product)


def _polynomial(x: Value, terms: Sequence[float]) -> Value:
    """In pairs, which halves the latency of Horner's rule. The first terms keep its accuracy."""
    square, rest = x * x, terms[1:]
    pairs = [_fma(x, b, a) for a, b in zip(rest[::2], rest[1::2])]
    pairs += [x.f.constant(x.type, rest[-1])] * (len(rest) % 2)
    total = pairs.pop()
    for pair in reversed(pairs):
        total = _fma(total, square, pair)
    return _fma(total, x, terms[0])


def _pieces(number: Fraction, bits: int) -> tuple[float, float]:
    """Two floats that add up to a number. The first is short, so that its multiples are exact."""
    rest = number % Fraction(2) ** (math.frexp(number)[1] - bits)
    return float(number - rest), float(rest)


def _rounded(x: Value, scale: float, bias: int = 0) -> tuple[Value, Value]:
    """The integer nearest `x * scale`: as a float, and with a bias in the last bits of a word."""
    shift = 1.5 * 2.0 ** _FRACTION[x.type.bits] + bias
    shifted = _fma(x, scale, shift)
    return shifted - shift, shifted.view("u")


def _power_of_two(biased: Value) -> Value:
    return (biased << _FRACTION[biased.type.bits]).view("f")


def _ln2(x: Value) -> tuple[float, float]:
    return _pieces(_LN2, 15 if x.type.bits == 32 else 41)


def _exp_parts(x: Value, bias: int, extra: Value | None = None) -> tuple[Value, Value, Value]:
    """`exp(x + extra)` is `2**k * (1 + head + tail)`, of which `head` is exact."""
    (k, biased), (high, low) = _rounded(x, 1 / math.log(2), bias), _ln2(x)
    head, rest = _fma(k, -high, x), k * -low if extra is None else _fma(k, -low, extra)
    r = head + rest
    return biased, head, _fma(r * r, _polynomial(r, coefficients.EXP[x.type.bits]), rest)


def exp(x: Value, extra: Value | None = None) -> Value:
    limit = _EXP_LIMIT[x.type.bits]
    clipped = x.at_most(limit).at_least(-limit)
    biased, head, tail = _exp_parts(clipped, 2 * _BIAS[x.type.bits], extra)
    if extra is None:
        y = 1 + (head + tail)
    else:  # nearly the correct rounding, so that a power which is exact comes out so
        y = 1 + head
        y += (head - (y - 1)) + tail
    half = biased >> 1  # in two steps, to reach both the denormals and infinity
    return y * _power_of_two(half) * _power_of_two(biased - half)


def expm1(x: Value) -> Value:
    bits = x.type.bits
    top = (_BIAS[bits] + 1.25) * math.log(2)
    biased, head, tail = _exp_parts(x.at_most(top).at_least(-40), _BIAS[bits] - 1)
    half = _power_of_two(biased)
    return (abs(x) < 2.0**-60).select(x, 2 * _fma(half, tail, _fma(half, head, half - 0.5)))


def _log_parts(x: Value) -> tuple[Value, Value]:
    """A positive `x` is `2**k * (1 + f)`, with `1 + f` within a factor of `sqrt(2)` of 1."""
    fraction, bias = _FRACTION[x.type.bits], _BIAS[x.type.bits]
    denormal = x < 2.0 ** (1 - bias)
    root = (bias - 1 << fraction) + int((math.sqrt(2) - 1) * 2**fraction)
    word = denormal.select(x * 2.0**fraction, x).view("u") + ((bias << fraction) - root)
    k = (word >> fraction | bias + fraction << fraction).view("f") - (2.0**fraction + bias)
    return denormal.select(k - fraction, k), ((word & 2**fraction - 1) + root).view("f") - 1


def log(x: Value, extra: Value | None = None) -> Value:
    (k, f), (high, low) = _log_parts(x), _ln2(x)
    s, half_square = f / (2 + f), 0.5 * f * f  # log(1 + f) is 2 * atanh(s)
    z = s * s
    series = _fma(z, _polynomial(z, coefficients.LOG[x.type.bits]), half_square)
    small = _fma(s, series, k * low if extra is None else _fma(k, low, extra))
    y = (x < math.inf).select(_fma(k, high, f - (half_square - small)), x)
    return (x <= 0).select(x.equals(0).select(x.f.constant(x.type, -math.inf), math.nan), y)


def log1p(x: Value) -> Value:
    whole = 1 + x
    return x.equals(0).select(x, log(whole, (x - (whole - 1)) / whole))


def tanh(x: Value) -> Value:
    size, z, bits = abs(x), x * x, x.type.bits
    near = _fma(size * z, _polynomial(z, coefficients.TANH[bits]), size)
    biased, head, tail = _exp_parts((size + size).at_most(40), _BIAS[bits])
    scale = _power_of_two(biased)
    far = 1 - 2 / _fma(scale, head + tail, scale + 1)
    return x.f.intrinsic("copysign", (size < 0.625).select(near, far), x)


def tanh_slope(x: Value) -> Value:
    decay = exp(-2 * abs(x))
    return 4 * decay / ((1 + decay) * (1 + decay))


def erf(x: Value) -> Value:
    size, bits = abs(x), x.type.bits
    near = _fma(size, _polynomial(x * x, coefficients.ERF[bits]), size)
    far = 1 - exp(_polynomial((size - 1).at_most(5), coefficients.LOG_ERFC[bits]))
    return x.f.intrinsic("copysign", (size < 1).select(near, far), x)


def ndtr(x: Value) -> Value:
    """Not held to 2 ulp, but its relative error stays as small far into the lower tail."""
    size = abs(x).at_most(39)
    t, exponent = 4 / (4 + size), size * size * -0.5
    w = size * t * 0.25
    near = _fma(w, _polynomial(w, coefficients.NORMAL_TAIL[x.type.bits]), 0.5)
    ratio = t * _fma(t, near, w * (32 * math.pi) ** -0.5)  # which is exact at 0 and at infinity
    tail = ratio * exp(exponent, _product_error(size, size * -0.5, exponent))
    return (x < 0).select(tail, 1 - tail)


def _wave_of_single(x: Value, quarter: int) -> tuple[Value, Value]:
    """In double precision, one polynomial spans half a turn."""
    wide, (high, low) = x.cast(DOUBLE), _pieces(_PI, 31)
    k, word = _rounded(wide + math.pi / 2 if quarter else wide, 1 / math.pi)
    k = k - 0.5 if quarter else k
    r = _fma(k, -low, _fma(k, -high, wide))
    y = _fma(r * r * r, _polynomial(r * r, coefficients.HALF_SINE[32]), r)
    return (y.view("u") ^ word << 63).view("f").cast(x.type), abs(x) > _MANY_TURNS


def _wave_of_double(x: Value, quarter: int) -> tuple[Value, Value]:
    (k, word), (high, low) = _rounded(x, 2 / math.pi, quarter), _pieces(_PI / 2, 33)
    head, is_odd = _fma(k, -high, x), (word & 1).differs(0)
    r = _fma(k, -low, head)
    rest, z = _fma(k, -low, head - r), r * r
    sign = (x.f.constant(x.type, 1).view("u") | word >> 1 << 63).view("f")
    sine = sign * r + _fma(sign * r * z, _polynomial(z, coefficients.SINE[64]), sign * rest)
    curve = _fma(sign * z * z, _polynomial(z, coefficients.COSINE[64]), -sign * r * rest)
    cosine = sign + _fma(z, sign * -0.5, curve)
    cancelled = abs(r) < abs(k) * 2.0**-29  # so near a quarter turn, it takes more digits of pi
    return is_odd.select(cosine, sine), (abs(x) > _MANY_TURNS) | cancelled


def sin(x: Value) -> Value:
    y, hard = (_wave_of_single if x.type.bits == 32 else _wave_of_double)(x, 0)
    if x.type.lanes == 1:  # where a branch is off the path that a loop waits for
        return _unless(hard | x.equals(0), y, "sin", x)
    return x.equals(0).select(x, _unless(hard, y, "sin", x))


def cos(x: Value) -> Value:
    y, hard = (_wave_of_single if x.type.bits == 32 else _wave_of_double)(x, 1)
    return _unless(hard, y, "cos", x)


def _long_log(x: Value) -> tuple[Value, Value]:
    """A logarithm as the sum of two doubles, with the ten more bits that a large power needs."""
    (k, f), (high, low) = _log_parts(x), _ln2(x)
    divisor = 2 + f
    s = f / divisor
    s_rest = (-_product_error(s, divisor, f) - s * (f - (divisor - 2))) / divisor
    z = s * s
    cube, third = z * s, _pieces(Fraction(2, 3), 53)
    cube_rest = _fma(_product_error(s, s, z), s, _product_error(z, s, cube))
    term = cube * third[0]
    rest = _product_error(cube, third[0], term) + _fma(cube_rest, third[0], cube * third[1])
    rest += _fma(cube * z, _polynomial(z, coefficients.LOG_REST[64]), 2 * s_rest / (1 - z))
    total, rest = k * high, _fma(k, low, rest)
    for part in (s + s, term):
        total, before = total + part, total
        rest += part - (total - before)
    whole = total + rest
    return whole, rest - (whole - total)


def pow_(x: Value, y: Value) -> Value:
    if x.type.bits == 32:
        power = exp(y.cast(DOUBLE) * log(x.cast(DOUBLE))).cast(x.type)
    else:
        whole, rest = _long_log(x)
        exponent = y * whole
        extra = _fma(y, rest, _product_error(y, whole, exponent))
        power = exp(exponent, (abs(exponent) < _EXP_LIMIT[64]).select(extra, 0))
    return _unless(~((x > 0) & (x < math.inf) & (abs(y) < math.inf)), power, "pow", x, y)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    f.__name__.strip("_"): f
    for f in (exp, expm1, log, log1p, tanh, tanh_slope, erf, ndtr, sin, cos, pow_)
}
