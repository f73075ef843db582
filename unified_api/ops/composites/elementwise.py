"""Definitions of elementwise ops. On real numbers they hold at infinities and NaN too."""

import math

import numpy as np

from unified_api.core import Tensor, dtypes
from unified_api.core.context import define
from unified_api.ops import elementwise as ew
from unified_api.ops.creation import ones_like
from unified_api.ops.elementwise import copysign, exp, expm1, floor, imag, isinf, isnan, real, where
from unified_api.ops.manipulation import broadcast_arrays
from unified_api.ops.markers import identity
from unified_api.ops.reductions import widened
from unified_api.ops.tensor.conversion import cast


def _abs(x: Tensor) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        return ew.hypot(real(x), imag(x))
    return where(ew.signbit(x) if x.spec.inexact else x < 0, -x, x)


def _sign(x: Tensor) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        return ew.divide_no_nan(x, abs(x))
    return where(isnan(x), x, cast(x > 0, x.dtype) - cast(x < 0, x.dtype))


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    long, short = ew.maximum(abs(a), abs(b)), ew.minimum(abs(a), abs(b))
    length = long * ew.sqrt(1 + ew.square(ew.divide_no_nan(short, long)))
    return where(isinf(a) | isinf(b), math.inf, length)


def _norm_term(x: Tensor, peak: Tensor) -> Tensor:
    return broadcast_arrays(ew.square(x), peak)[0]


def _divide_backward(g: Tensor, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
    return broadcast_arrays(-(g / b * y), a)[0]


def _chain_product(step: Tensor, slope: Tensor, x: Tensor, forward: bool) -> Tensor:
    vanishes = ew.isfinite(step) if forward else step == 0
    return where(vanishes & isinf(x) & isinf(slope), 0, step * slope)


def _round(x: Tensor) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        return _round(real(x)) + 1j * _round(imag(x))
    if not x.spec.inexact:
        return x
    below = floor(x)
    up = (x - below > 0.5) | ((x - below == 0.5) & (below % 2 == 1))
    return copysign(where(up, below + 1, below), x)


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    gap = where(a == b, 0, abs(a - b))  # equal infinities have no difference
    return ew.maximum(a, b) + ew.log1p(exp(-gap))


def _isinf(x: Tensor) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        return isinf(real(x)) | isinf(imag(x))
    return abs(x) == math.inf if x.spec.inexact else x != x


def _integer_pow(x: Tensor, exponent: int) -> Tensor:
    if exponent == 0:
        return ones_like(x)
    power = base = widened(x)
    for bit in f"{abs(exponent):b}"[1:]:
        power = power * power * base if bit == "1" else power * power
    return cast(power if exponent > 0 else 1 / power, x.dtype)


def _tanh_backward(g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    x = widened(broadcast_arrays(x, y)[0])
    decay = exp(-2 * (where(real(x) < 0, -x, x) if x.dtype in dtypes.COMPLEX else abs(x)))
    return cast(g * (4 * decay / ew.square(1 + decay)), g.dtype)


def _tan(x: Tensor) -> Tensor:
    # Far from the real axis, the sine and the cosine both overflow.
    return ew.tanh(x * 1j) * -1j if x.dtype in dtypes.COMPLEX else ew.sin(x) / ew.cos(x)


define("subtract", lambda a, b: a + -b)
define("positive", identity)
define("square", lambda x: x * x)
define("reciprocal", lambda x: 1 / x)
define("divide_no_nan", lambda a, b: where(b == 0, 0, a / b))
define("integer_pow", _integer_pow)
define("fractional_pow", ew.pow_op)
define("maximum", lambda a, b: where((a > b) | isnan(a), a, b))
define("minimum", lambda a, b: where((a < b) | isnan(a), a, b))
define("abs", _abs)
define("sign", _sign)
define("copysign", lambda a, b: where(ew.signbit(a) ^ ew.signbit(b), -a, a))
define("hypot", _hypot)
define("norm_term", _norm_term)
define("ceil", lambda x: -floor(-x))
define("trunc", lambda x: where(x < 0, ew.ceil(x), floor(x)))
define("round", _round)

define("log2", lambda x: ew.log(x) / math.log(2))
define("log10", lambda x: ew.log(x) / math.log(10))
define("logaddexp", _logaddexp)
define("tan", _tan)
define("divide_backward", _divide_backward)
define("chain_product", _chain_product)
define("tanh_backward", _tanh_backward)
# By halves, since `exp(x)` overflows before these do.
define("sinh", lambda x: (expm1(x / 2) - expm1(-x / 2)) / 2 * (exp(x / 2) + exp(-x / 2)))
define("cosh", lambda x: exp(x / 2) / 2 * exp(x / 2) + exp(-x / 2) / 2 * exp(-x / 2))

define("not_equal", lambda a, b: ~(a == b))
define("greater", lambda a, b: b < a)
define("less_equal", lambda a, b: (a < b) | (a == b))
define("greater_equal", lambda a, b: (b < a) | (a == b))
define("isnan", lambda x: x != x)
define("isinf", _isinf)
define("isfinite", lambda x: ~(isnan(x) | isinf(x)))
define("logical_and", ew.bitwise_and)
define("logical_or", ew.bitwise_or)
define("logical_xor", ew.bitwise_xor)
define("logical_not", ew.bitwise_invert)
define("bitwise_invert", lambda x: x ^ ~np.zeros((), x.dtype))
