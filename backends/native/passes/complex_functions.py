"""The elementwise functions of complex numbers, as formulas in their real and imaginary parts.

A formula cannot branch, so it computes each case and chooses with `where`. At zeros, infinities,
NaN and branch cuts the results are those of C99, which NumPy and the Array API follow. Throughout,
`z` is `x + iy`.

The order of the arithmetic is deliberate, and so is each product with a part that may be 0. An
expression that is equal on paper may overflow, cancel, or put a zero on the other side of a cut.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unified_api.backends.native.passes.internal_ops import log_hypot_op
from unified_api.core import Tensor, dtypes
from unified_api.ops import elementwise as ew
from unified_api.ops.elementwise import copysign, isinf, isnan, where
from unified_api.ops.tensor.conversion import cast

# NumPy multiplies out a whole exponent that is smaller than this, so that `1j ** 2` is exact.
_MULTIPLIED_POWER_LIMIT = 100


class ComplexParts(NamedTuple):
    """The real and imaginary parts of a complex tensor."""

    real: Tensor
    imag: Tensor

    def swapped(self) -> "ComplexParts":
        """Return `y + ix`."""
        return ComplexParts(self.imag, self.real)


def _select(condition: Tensor, a: ComplexParts, b: ComplexParts) -> ComplexParts:
    return ComplexParts(where(condition, a.real, b.real), where(condition, a.imag, b.imag))


def _number(real: float, imag: float, like: ComplexParts) -> ComplexParts:
    """Return a constant that has the dtype of `like`."""
    return ComplexParts(cast(real, like.real.dtype), cast(imag, like.real.dtype))


def _scaled(z: ComplexParts, factor: Tensor | float) -> ComplexParts:
    return ComplexParts(z.real * factor, z.imag * factor)


def _is_not_finite(x: Tensor) -> Tensor:
    """Return where `x` is infinite or NaN."""
    return ~(abs(x) < math.inf)


def _is_zero(z: ComplexParts) -> Tensor:
    return (z.real == 0) & (z.imag == 0)


def _exp_limit(x: Tensor) -> int:
    """Return a number a little below that at which `exp` overflows in the dtype of `x`."""
    return math.floor(math.log(np.finfo(x.dtype).max))


# Arithmetic


def multiply(a: ComplexParts, b: ComplexParts) -> ComplexParts:
    return ComplexParts(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _smith_weights(divisor: ComplexParts) -> tuple[Tensor, Tensor, Tensor]:
    """Return the parts of a divisor over its larger part, and the product that replaces its norm.

    This is Smith's method, which squares nothing. The weights are also scaled by a power of 2,
    which cancels in a quotient, so that its sums neither overflow nor lose digits as denormals.
    """
    x, y = divisor
    info = np.finfo(x.dtype)
    is_steep = abs(x) < abs(y)
    larger = where(is_steep, y, x)
    ratio = where(is_steep, x, y) / larger
    scale = where(abs(larger) < float(info.tiny / info.eps), cast(float(1 / info.eps), x.dtype), 1)
    scale = where(abs(larger) >= 2, 0.5, scale)
    x_weight = where(is_steep, ratio * scale, scale)
    y_weight = where(is_steep, scale, ratio * scale)
    return x_weight, y_weight, x * x_weight + y * y_weight


def _divide(a: ComplexParts, b: ComplexParts) -> ComplexParts:
    """Return `a / b`. As in NumPy, a `b` of 0 divides each part of `a` by 0.0."""
    x_weight, y_weight, denominator = _smith_weights(b)
    real = a.real * x_weight + a.imag * y_weight
    imag = a.imag * x_weight - a.real * y_weight
    by_zero = _is_zero(b)
    real, imag = _select(by_zero, a, ComplexParts(real, imag))
    denominator = where(by_zero, 0, denominator)
    return ComplexParts(real / denominator, imag / denominator)


def _reciprocal(z: ComplexParts) -> ComplexParts:
    x_weight, y_weight, denominator = _smith_weights(z)
    return ComplexParts(x_weight / denominator, -y_weight / denominator)


def _root_of_scale(z: ComplexParts) -> Tensor:
    """Return a power of 2 whose square moves `abs(z)` away from overflow and the denormals."""
    info = np.finfo(z.real.dtype)
    size = abs(z.real) + abs(z.imag)
    raised = where(size < float(info.tiny / info.eps), cast(float(1 / info.eps), size.dtype), 1)
    return where(size > 1, 0.5, raised)


def _sign(z: ComplexParts) -> ComplexParts:
    """Return `z / abs(z)`, or 0 at 0. If just one part is infinite, it alone sets the direction."""
    x, y = _scaled(z, ew.square(_root_of_scale(z)))
    size = ew.hypot(x, y)
    direction = ComplexParts(x / size, y / size)
    along_axis = ComplexParts(*[where(isinf(part), copysign(1, part), 0) for part in z])
    direction = _select(isinf(x) ^ isinf(y), along_axis, direction)
    return _select(size == 0, _number(0, 0, z), direction)


def _sqrt(z: ComplexParts) -> ComplexParts:
    """Return the square root. Its larger part needs no subtraction, and gives the smaller part."""
    x, y = z
    root_of_scale = _root_of_scale(z)
    scaled_x, scaled_y = _scaled(z, ew.square(root_of_scale))
    larger = ew.sqrt(0.5 * (abs(scaled_x) + ew.hypot(scaled_x, scaled_y))) / root_of_scale
    smaller = where(larger == 0, 0, abs(y) / (2 * larger))
    larger, smaller = (where(isinf(y), math.inf, part) for part in (larger, smaller))
    is_left = x < 0
    real = where(is_left, smaller, larger)
    return ComplexParts(real, copysign(where(is_left, larger, smaller), y))


# Exponentials and logarithms


def _exp(z: ComplexParts) -> ComplexParts:
    """Return `exp(x) * (cos(y) + i * sin(y))`. An `exp(x)` that overflows is applied in halves."""
    x, y = z
    is_large = x > _exp_limit(x)
    first = ew.exp(where(is_large, 0.5 * x, x))
    second = where(is_large, first, 1)
    ignores_angle = isinf(x) & _is_not_finite(y)
    real = where(ignores_angle, first, first * ew.cos(y) * second)
    stays_real = (y == 0) | (ignores_angle & (x < 0))
    return ComplexParts(real, where(stays_real, copysign(0, y), first * ew.sin(y) * second))


def _expm1(z: ComplexParts) -> ComplexParts:
    x, y = z
    real, imag = _exp(z)
    near_zero = ew.expm1(x) * ew.cos(y) - 2 * ew.square(ew.sin(0.5 * y))
    return ComplexParts(where((abs(x) < 1) & ~_is_zero(z), near_zero, real - 1), imag)


def _log(z: ComplexParts) -> ComplexParts:
    return ComplexParts(log_hypot_op(*z), ew.atan2(z.imag, z.real))


def _log1p(z: ComplexParts) -> ComplexParts:
    x, y = z
    real, imag = _log(ComplexParts(1 + x, y))
    near_zero = 0.5 * ew.log1p(x * (2 + x) + y * y)
    return ComplexParts(where((abs(x) < 0.5) & (abs(y) < 1), near_zero, real), imag)


def _natural_power(base: ComplexParts, exponent: Tensor, largest: int) -> ComplexParts:
    """Return a power by repeated squaring, for whole exponents from 0 to `largest`."""
    bits = exponent
    power = _number(1, 0, base)
    is_first = cast(True, dtypes.bool)  # a product with the initial 1 would spoil an infinity
    for _ in range(max(largest, 1).bit_length()):
        higher_bits = ew.floor(0.5 * bits)
        is_set = bits != 2 * higher_bits
        power = _select(is_set, _select(is_first, base, multiply(power, base)), power)
        is_first = is_first & ~is_set
        base = multiply(base, base)
        bits = higher_bits
    return power


def _fractional_pow(base: ComplexParts, exponent: ComplexParts) -> ComplexParts:
    """Return `exp(exponent * log(base))`, with NumPy's results for a base of 0."""
    power = _exp(multiply(exponent, _log(base)))
    of_zero = where(exponent.real > 0, 0, cast(math.nan, base.real.dtype))
    return _select(_is_zero(base), ComplexParts(of_zero, of_zero), power)


def _pow(base: ComplexParts, exponent: ComplexParts) -> ComplexParts:
    n = exponent.real
    is_whole = (exponent.imag == 0) & (ew.floor(n) == n) & (abs(n) < _MULTIPLIED_POWER_LIMIT)
    is_multiplied = is_whole & (~_is_zero(base) | (n == 0))
    power = _natural_power(base, abs(n), _MULTIPLIED_POWER_LIMIT - 1)
    power = _select(n < 0, _divide(_number(1, 0, base), power), power)
    return _select(is_multiplied, power, _fractional_pow(base, exponent))


def constant_power(base: ComplexParts, exponent: ComplexParts, values: np.ndarray) -> ComplexParts:
    """Return a power whose exponents have known `values`, without the cases that cannot occur."""
    is_multiplied = (values == np.floor(values.real)) & (abs(values) < _MULTIPLIED_POWER_LIMIT)
    if not is_multiplied.any():
        return _fractional_pow(base, exponent)
    if is_multiplied.all() and values.real.min() >= 0:
        return _natural_power(base, exponent.real, int(values.real.max()))
    return _pow(base, exponent)


# Hyperbolic functions


def _sinh_and_cosh(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `sinh(x)` and `cosh(x)` over a factor that keeps both finite, and that factor."""
    is_large = abs(x) > _exp_limit(x)
    reduced = where(is_large, 0.5 * x, x)
    cosh = ew.cosh(reduced)
    return ew.sinh(reduced), cosh, where(is_large, 2 * cosh, 1)


def _sinh(z: ComplexParts) -> ComplexParts:
    x, y = z
    sinh, cosh, factor = _sinh_and_cosh(x)
    ignores_angle = _is_not_finite(y) & ((x == 0) | isinf(x))
    real = where(ignores_angle, x, sinh * ew.cos(y) * factor)
    return ComplexParts(real, where(y == 0, y, cosh * ew.sin(y) * factor))


def _cosh(z: ComplexParts) -> ComplexParts:
    x, y = z
    sinh, cosh, factor = _sinh_and_cosh(x)
    real = where(_is_not_finite(y) & isinf(x), math.inf, cosh * ew.cos(y) * factor)
    stays_real = (y == 0) | (_is_not_finite(y) & (x == 0))
    zero = copysign(0, x) * copysign(1, y)
    return ComplexParts(real, where(stays_real, zero, sinh * ew.sin(y) * factor))


def _tanh(z: ComplexParts) -> ComplexParts:
    """Return `(sinh(x) cosh(x) + i sin(y) cos(y)) / (sinh(x)**2 + cos(y)**2)`.

    The numerator and the denominator are both divided by `cosh(x)**2`, so that neither overflows.
    """
    x, y = z
    tanh = ew.tanh(x)
    cosh = ew.cosh(x)
    cos = ew.cos(y) / cosh
    denominator = tanh * tanh + cos * cos
    real = where((x == 0) | isinf(x), tanh, tanh / denominator)
    stays_real = (y == 0) | (isinf(x) & _is_not_finite(y))
    imag = ew.sin(y) / cosh * cos / denominator
    return ComplexParts(real, where(stays_real, copysign(0, y), imag))


# Inverse functions, after Kahan's "Branch cuts for complex elementary functions"


def _is_far(z: ComplexParts) -> Tensor:
    """Return where `z` is so large that 1 is lost beside it, even if one part is NaN."""
    limit = float(1 / np.finfo(z.real.dtype).eps)
    return (abs(z.real) > limit) | (abs(z.imag) > limit)


def _arcsine_parts(z: ComplexParts) -> tuple[Tensor, Tensor]:
    """Return the real part of `sqrt(1 - z * z)`, and the imaginary part of `asin(z)`."""
    x, y = z
    below = _sqrt(ComplexParts(1 - x, -y))
    above = _sqrt(ComplexParts(1 + x, y))
    is_far = _is_far(z)
    adjacent = where(is_far, abs(y), below.real * above.real - below.imag * above.imag)
    near = ew.asinh(below.real * above.imag - below.imag * above.real)
    imag = where(is_far, log_hypot_op(x, y) + math.log(2), near)
    return where(x == 0, 1, adjacent), copysign(imag, y)


def _asin(z: ComplexParts) -> ComplexParts:
    adjacent, imag = _arcsine_parts(z)
    return ComplexParts(ew.atan2(z.real, adjacent), imag)


def _acos(z: ComplexParts) -> ComplexParts:
    adjacent, imag = _arcsine_parts(z)
    return ComplexParts(ew.atan2(adjacent, z.real), -imag)


def _acosh(z: ComplexParts) -> ComplexParts:
    real, imag = _acos(z)
    return ComplexParts(abs(imag), copysign(real, z.imag))


def _atanh(z: ComplexParts) -> ComplexParts:
    """Return `log((1 + z) / (1 - z)) / 2`, which far from 0 is `1 / z` plus a quarter turn."""
    x, y = abs(z.real), z.imag
    real = 0.25 * ew.log1p(4 * x / (ew.square(1 - x) + y * y))
    # Next to the pole, the square of `y` may underflow.
    is_at_pole = (x == 1) & (abs(y) < float(np.finfo(x.dtype).eps))
    real = where(is_at_pole, 0.5 * (math.log(2) - ew.log(abs(y))), real)
    imag = 0.5 * ew.atan2(2 * y, (1 - x) * (1 + x) - y * y)

    half_size = ew.hypot(0.5 * x, 0.5 * y)
    far_real = where(isinf(half_size), 0, 0.25 * x / half_size / half_size)
    far_imag = where(isnan(y), y, copysign(math.pi / 2, y))
    far_imag = where(isnan(x) & ~isinf(y), x, far_imag)
    real, imag = _select(_is_far(z), ComplexParts(far_real, far_imag), ComplexParts(real, imag))
    return ComplexParts(copysign(where(x == 0, 0, real), z.real), imag)


def _rotated(odd_function: Callable[[ComplexParts], ComplexParts], z: ComplexParts) -> ComplexParts:
    """Return `-i * f(iz)`, as `sin` is of `sinh`. For an odd `f`, swapping the parts does it."""
    return odd_function(z.swapped()).swapped()


# The formula of each op, by name. It takes `ComplexParts` for each complex input, and returns them
# for a complex output. An elementwise op that is not here is replaced by its definition.
COMPLEX_FORMULAS: dict[str, Callable[..., ComplexParts | Tensor]] = {
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "conj": lambda z: ComplexParts(z.real, -z.imag),
    "abs": lambda z: ew.hypot(*z),
    "round": lambda z: ComplexParts(*map(ew.round, z)),
    "equal": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "multiply": multiply,
    "divide": _divide,
    "reciprocal": _reciprocal,
    "sign": _sign,
    "sqrt": _sqrt,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "log2": lambda z: _scaled(_log(z), 1 / math.log(2)),
    "log10": lambda z: _scaled(_log(z), math.log10(math.e)),
    "pow": _pow,
    "fractional_pow": _fractional_pow,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": functools.partial(_rotated, _sinh),
    "cos": lambda z: _cosh(ComplexParts(-z.imag, z.real)),
    "tan": functools.partial(_rotated, _tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": functools.partial(_rotated, _atanh),
    "asinh": functools.partial(_rotated, _asin),
    "acosh": _acosh,
    "atanh": _atanh,
}
