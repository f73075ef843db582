"""Gradients of elementwise ops. `g` is the cotangent of the output `y`."""

import math
from collections.abc import Callable

from unified_api.core import OPS, Tensor, dtypes
from unified_api.gradients.cotangents import Masked, selected
from unified_api.gradients.forward import PUSHES, by_transposing
from unified_api.gradients.table import Formula, define
from unified_api.ops.conversion import cast
from unified_api.ops.creation import zeros_like
from unified_api.ops.elementwise import (
    abs, conj, copysign, cos, cosh, divide_no_nan, equal, exp, floor_divide, fractional_pow_op,
    greater_equal, hypot, isinf, less_equal, log, logaddexp, logical_not, real, reciprocal, sign,
    sin, sinh, sqrt, square, tanh_backward, where,
)  # fmt: skip


def flat(g: Tensor, *_: Tensor) -> Masked:
    """The rule of an op that is constant between its jumps, so that nothing passes through it."""
    return Masked(zeros_like(g), cast(False, dtypes.bool))


def _share(stays: Callable[[Tensor, Tensor], Tensor], g: Tensor, a: Tensor, b: Tensor) -> Masked:
    return selected(stays(a, b), where(equal(a, b), g * 0.5, g))


def _extremum(stays: Callable[[Tensor, Tensor], Tensor]) -> tuple[Formula, Formula]:
    return (lambda g, y, a, b: _share(stays, g, a, b)), (lambda g, y, a, b: _share(stays, g, b, a))


def _pow_base(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    # 0 ** 0 is flat in the base, though 0 ** -1 is infinite.
    return g * (b * where(equal(a, 0) & equal(b, 0), 1, a) ** (b - 1))


def _pow_exponent(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return g * (y * log(where(equal(a, 0) | equal(y, 0), 1, a)))


def _integer_pow(g: Tensor, y: Tensor, x: Tensor, exponent: int) -> Tensor:
    return g * (x ** (exponent - 1) * exponent) if exponent else zeros_like(g)


def _cosine(side: Tensor, hypotenuse: Tensor) -> Tensor:
    """Their ratio, with its limit for an infinite side, and 0 at the origin."""
    return where(isinf(side), sign(side), divide_no_nan(side, hypotenuse))


def _turn(side: Tensor, other: Tensor) -> Tensor:
    """`side / (side**2 + other**2)`, without the squares, which may overflow or vanish."""
    hypotenuse = hypot(side, other)
    return divide_no_nan(_cosine(side, hypotenuse), hypotenuse)


def _weight(a: Tensor, b: Tensor) -> Tensor:
    """`exp(a) / (exp(a) + exp(b))`. The shorter `exp(a - y)` is lost in rounding a large `y`."""
    return exp(-logaddexp(where(isinf(a) & equal(a, b), 0, b - a), 0))


def _by_kind(on_reals: Formula, on_complex: Formula) -> Formula:
    return lambda g, y, x: (on_complex if x.dtype in dtypes.COMPLEX else on_reals)(g, y, x)


define("add", lambda g, y, a, b: g, lambda g, y, a, b: g)
define("subtract", lambda g, y, a, b: g, lambda g, y, a, b: -g)
define("multiply", lambda g, y, a, b: g * b, lambda g, y, a, b: g * a)
define("divide", lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b * y))
define(
    "divide_no_nan",
    lambda g, y, a, b: divide_no_nan(g, b),
    lambda g, y, a, b: -(divide_no_nan(g, b) * y),
)
define("floor_divide", flat, flat)
define("remainder", lambda g, y, a, b: g, lambda g, y, a, b: -g * floor_divide(a, b))
define("pow", _pow_base, _pow_exponent)
define("integer_pow", _integer_pow)
define("fractional_pow", lambda g, y, a, b: g * (b * fractional_pow_op(a, b - 1)))
define("maximum", *_extremum(greater_equal))
define("minimum", *_extremum(less_equal))
define("negative", lambda g, y, x: -g)
define("positive", lambda g, y, x: g)
define("abs", lambda g, y, x: g * conj(sign(x)))
define("sign", _by_kind(flat, lambda g, y, x: divide_no_nan(g - conj(y) * real(g * y), abs(x))))
# The one elementwise slope that is not its own transpose.
PUSHES[OPS["sign"]] = lambda ts, ys, xs: (
    by_transposing(OPS["sign"], ts, ys, xs, {}) if xs[0].dtype in dtypes.COMPLEX else [None]
)
define("square", lambda g, y, x: g * (x * 2))
define("reciprocal", lambda g, y, x: -(g * y * y))
define("hypot", lambda g, y, a, b: g * _cosine(a, y), lambda g, y, a, b: g * _cosine(b, y))

define("ceil", flat)
define("floor", flat)
define("trunc", flat)
define("round", flat)
define("copysign", lambda g, y, a, b: g * (sign(a) * copysign(1, b)), flat)
define("nextafter", lambda g, y, a, b: g, flat)

define("exp", lambda g, y, x: g * y)
define("expm1", lambda g, y, x: g * exp(x))
define("log", lambda g, y, x: g / x)
define("log1p", lambda g, y, x: g / (x + 1))
define("log2", lambda g, y, x: g * math.log2(math.e) / x)
define("log10", lambda g, y, x: g * math.log10(math.e) / x)
define("logaddexp", lambda g, y, a, b: g * _weight(a, b), lambda g, y, a, b: g * _weight(b, a))
define("sqrt", lambda g, y, x: g / (y * 2))

define("sin", lambda g, y, x: g * cos(x))
define("cos", lambda g, y, x: -(g * sin(x)))
define(
    "tan",
    _by_kind(lambda g, y, x: g * (1 + y * y), lambda g, y, x: tanh_backward(g, x * 1j, y * 1j)),
)
define("sinh", lambda g, y, x: g * cosh(x))
define("cosh", lambda g, y, x: g * sinh(x))
define("tanh", lambda g, y, x: tanh_backward(g, x, y))
define(
    "tanh_backward",
    lambda g, y, a, x, tanh: tanh_backward(g, x, tanh),
    lambda g, y, a, x, tanh: g * (y * tanh * -2),
)

# No `x * x` here: it overflows far out, and cancels against 1 near the ends. For complex input, a
# slope in terms of `y` is on the same side of a branch cut as `y` is.
define("asin", _by_kind(lambda g, y, x: g / sqrt((1 - x) * (1 + x)), lambda g, y, x: g / cos(y)))
define("acos", _by_kind(lambda g, y, x: -g / sqrt((1 - x) * (1 + x)), lambda g, y, x: -g / sin(y)))
define("asinh", _by_kind(lambda g, y, x: g / hypot(x, 1), lambda g, y, x: g / cosh(y)))
define(
    "acosh", _by_kind(lambda g, y, x: g / (sqrt(x - 1) * sqrt(x + 1)), lambda g, y, x: g / sinh(y))
)
define(
    "atan",
    _by_kind(
        lambda g, y, x: g * square(reciprocal(hypot(x, 1))),
        lambda g, y, x: g * (reciprocal(x + 1j) * reciprocal(x - 1j)),
    ),
)
define("atanh", lambda g, y, x: g * (reciprocal(1 - x) * reciprocal(1 + x)))
define("atan2", lambda g, y, a, b: g * _turn(b, a), lambda g, y, a, b: -g * _turn(a, b))

define("real", lambda g, y, x: g)
define("imag", lambda g, y, x: cast(g, x.dtype) * -1j)
define("conj", lambda g, y, x: conj(g))

define(
    "where",
    None,
    lambda g, y, chosen, a, b: selected(chosen, g),
    lambda g, y, chosen, a, b: Masked(where(chosen, 0, g), logical_not(chosen)),
)
