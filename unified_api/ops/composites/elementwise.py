"""The definitions of the elementwise ops, which write each op in terms of simpler ops.

A backend that has no kernel for an op runs its definition. For real inputs, the definitions give
the right results at infinities and NaN too.
"""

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
    is_negative = ew.signbit(x) if x.spec.inexact else x < 0  # `x < 0` would miss -0.0
    return where(is_negative, -x, x)


def _sign(x: Tensor) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        return ew.divide_no_nan(x, abs(x))
    return where(isnan(x), x, cast(x > 0, x.dtype) - cast(x < 0, x.dtype))


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    """Return `sqrt(a**2 + b**2)`, with the longer side factored out so that no square overflows.

    If either input is infinite, so is the result, even if the other input is NaN.
    """
    longer = ew.maximum(abs(a), abs(b))
    shorter = ew.minimum(abs(a), abs(b))
    length = longer * ew.sqrt(1 + ew.square(ew.divide_no_nan(shorter, longer)))
    return where(isinf(a) | isinf(b), math.inf, length)


def _round(x: Tensor) -> Tensor:
    """Round to the nearest whole number, and a tie to the even neighbour."""
    if x.dtype in dtypes.COMPLEX:
        return _round(real(x)) + 1j * _round(imag(x))
    if not x.spec.inexact:
        return x
    below = floor(x)
    is_nearer_above = x - below > 0.5
    is_tie_above_odd = (x - below == 0.5) & (below % 2 == 1)
    rounded = where(is_nearer_above | is_tie_above_odd, below + 1, below)
    return copysign(rounded, x)  # so that -0.3 gives -0.0


def _integer_pow(x: Tensor, exponent: int) -> Tensor:
    """Return `x ** exponent` by repeated squaring, with a step for each bit after the leading 1."""
    if exponent == 0:
        return ones_like(x)
    base = widened(x)  # half precision would round at every step
    power = base
    for bit in f"{abs(exponent):b}"[1:]:
        power = power * power
        if bit == "1":
            power = power * base
    return cast(power if exponent > 0 else 1 / power, x.dtype)


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """Return `log(exp(a) + exp(b))`, with the larger term factored out to avoid overflow."""
    gap = where(a == b, 0, abs(a - b))  # the difference of equal infinities would be NaN
    return ew.maximum(a, b) + ew.log1p(exp(-gap))


def _tan(x: Tensor) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        # Far from the real axis, the sine and the cosine would both overflow.
        return ew.tanh(x * 1j) * -1j
    return ew.sin(x) / ew.cos(x)


def _sinh(x: Tensor) -> Tensor:
    """Use `2 * sinh(x / 2) * cosh(x / 2)`, since `exp(x)` overflows before `sinh(x)` does.

    `expm1` keeps the result accurate for a small `x`.
    """
    return (expm1(x / 2) - expm1(-x / 2)) / 2 * (exp(x / 2) + exp(-x / 2))


def _cosh(x: Tensor) -> Tensor:
    """Return `exp(x) / 2 + exp(-x) / 2`.

    `exp(x)` overflows before `cosh(x)` does, so it is split into two factors of `exp(x / 2)`, and
    one factor is halved before they are multiplied.
    """
    return exp(x / 2) / 2 * exp(x / 2) + exp(-x / 2) / 2 * exp(-x / 2)


def _isinf(x: Tensor) -> Tensor:
    if x.dtype in dtypes.COMPLEX:
        return isinf(real(x)) | isinf(imag(x))
    if x.spec.inexact:
        return abs(x) == math.inf
    return x != x  # false for every integer and boolean


# The ops below exist to make gradients accurate. Some have an input that does not affect their
# values, and is there only for their own gradient rules. The result must still broadcast with that
# input, which `_broadcast_with` ensures.


def _broadcast_with(x: Tensor, other: Tensor) -> Tensor:
    """Return `x` in the shape that `x` and `other` broadcast to."""
    return broadcast_arrays(x, other)[0]


def _norm_term(x: Tensor, peak: Tensor) -> Tensor:
    """Return `x**2`, a term of a vector's 2-norm.

    `peak` is the vector's largest magnitude. The gradient rule uses it to find a zero vector.
    """
    return _broadcast_with(ew.square(x), peak)


def _divide_backward(g: Tensor, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
    """Return the cotangent of `b` for the cotangent `g` of `y = a / b`, without squaring `b`."""
    return _broadcast_with(-(g / b * y), a)


def _tanh_backward(g: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return `g / cosh(x)**2`, which is the cotangent of `x` for the cotangent `g` of `tanh(x)`.

    `y` is `tanh(x)`. The usual `g * (1 - y**2)` would lose its accuracy where `y` is near -1 or 1.
    """
    x = widened(_broadcast_with(x, y))
    # The function is even, so choose the sign of `x` for which `exp` cannot overflow.
    unsigned = where(real(x) < 0, -x, x) if x.dtype in dtypes.COMPLEX else abs(x)
    decay = exp(-2 * unsigned)
    return cast(g * (4 * decay / ew.square(1 + decay)), g.dtype)


def _chain_product(incoming: Tensor, derivative: Tensor, x: Tensor, forward: bool) -> Tensor:
    """Return the chain rule's `incoming * derivative`, for a derivative that was computed from `x`.

    `incoming` is a tangent if `forward`, and otherwise a cotangent. Where an infinite `x` makes the
    derivative infinite, a cotangent of 0 gives 0, and not NaN. Any finite tangent gives 0 there
    too, since a finite change leaves an infinite `x` as it is.
    """
    vanishes = ew.isfinite(incoming) if forward else incoming == 0
    return where(vanishes & isinf(x) & isinf(derivative), 0, incoming * derivative)


# Arithmetic
define("subtract", lambda a, b: a + -b)
define("positive", identity)
define("square", lambda x: x * x)
define("reciprocal", lambda x: 1 / x)
define("divide_no_nan", lambda a, b: where(b == 0, 0, a / b))
define("integer_pow", _integer_pow)
define("fractional_pow", ew.pow_op)
# A NaN in `b` fails the comparison and so is chosen, but a NaN in `a` needs a test of its own.
define("maximum", lambda a, b: where((a > b) | isnan(a), a, b))
define("minimum", lambda a, b: where((a < b) | isnan(a), a, b))
define("abs", _abs)
define("sign", _sign)
define("copysign", lambda a, b: where(ew.signbit(a) ^ ew.signbit(b), -a, a))
define("hypot", _hypot)
define("ceil", lambda x: -floor(-x))
define("trunc", lambda x: where(x < 0, ew.ceil(x), floor(x)))
define("round", _round)

# Logarithms, and trigonometric and hyperbolic functions
define("log2", lambda x: ew.log(x) / math.log(2))
define("log10", lambda x: ew.log(x) / math.log(10))
define("logaddexp", _logaddexp)
define("tan", _tan)
define("sinh", _sinh)
define("cosh", _cosh)

# Comparisons and logic. `less_equal` is not the negation of `greater`, since both fail for NaN.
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

# The ops of gradient rules
define("norm_term", _norm_term)
define("divide_backward", _divide_backward)
define("tanh_backward", _tanh_backward)
define("chain_product", _chain_product)
