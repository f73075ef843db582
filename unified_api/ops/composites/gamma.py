"""The definitions of `gammaln`, `digamma`, `polygamma` and `betaln`, in float64.

For a large argument, each uses Stirling's series or a derivative of it. The recurrence
`gamma(x + 1) = x * gamma(x)` moves a smaller argument to where a series converges, and the
reflection formula `gamma(x) * gamma(1 - x) = pi / sin(pi * x)` handles a negative argument. The
values at the poles and at the infinities follow SciPy.
"""

import math

import numpy as np

from unified_api.core import Tensor
from unified_api.core.context import define
from unified_api.ops.composites.series import LOG_ROOT_TAU, polynomial, sin_and_cos_pi
from unified_api.ops.elementwise import floor, isinf, log, log1p, round, where
from unified_api.ops.special import digamma_op, gammaln_op

# From this argument on, Stirling's series with the terms below gives all the digits of a float64.
STIRLING_START = 10
# The Bernoulli numbers, by their index, from which the terms of that series are made.
BERNOULLI = {
    2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6,
    16: -3617 / 510, 18: 43867 / 798, 20: -174611 / 330,
}  # fmt: skip
# In `gammaln_near_two` the terms shrink at least fourfold, so this many reach float64's precision.
_TAYLOR_TERMS = 28
# The positive zero of `digamma`, as the nearest float64 and what that rounding left out.
_DIGAMMA_ZERO = 1.4616321449683622
_DIGAMMA_ZERO_REMAINDER = 9.549995429965697e-17


def stirling_remainder(x: Tensor) -> Tensor:
    """Return `gammaln(x) - ((x - 0.5) * log(x) - x + LOG_ROOT_TAU)`, for `x >= STIRLING_START`."""
    inverse = 1 / x
    coefficients = [bernoulli / (k * (k - 1)) for k, bernoulli in BERNOULLI.items()]
    return inverse * polynomial(inverse**2, coefficients)


def gammaln_near_two(t: Tensor) -> Tensor:
    """Return `gammaln(2 + t)` for `abs(t) <= 0.5`, by its Taylor series."""
    from scipy.special import zetac  # imported here, since SciPy is slow to import

    higher_coefficients = [(-1) ** k * zetac(k) / k for k in range(2, _TAYLOR_TERMS)]
    return t * polynomial(t, [1 - np.euler_gamma, *higher_coefficients])


def _is_pole(x: Tensor) -> Tensor:
    """Return where `x` is 0 or a negative whole number."""
    return (x <= 0) & (x == floor(x))


def _gammaln(x: Tensor) -> Tensor:
    """Return `log(abs(gamma(x)))`, by a Taylor series for a small `x`, and else by Stirling's."""
    is_reflected = x < -0.5
    z = where(is_reflected, -x, x)

    # A small `z` is moved to `2 + t`. Moving it up to Stirling's series would subtract large
    # logarithms, and so lose the digits near the zeros of `gammaln` at 1 and 2.
    whole = round(z)
    t = z - whole
    # `factors` is `gamma(2 + t) / abs(gamma(z))` if `whole` is below 2, and else its reciprocal.
    factors = where(whole == 0, abs(z) * (1 + z), where(whole == 1, z, 1))
    for k in range(2, STIRLING_START):
        factors = factors * where(k < whole, k + t, 1)
    by_taylor = gammaln_near_two(t) + where(whole < 2, -1, 1) * log(factors)

    # With `log(z) - 1` as one factor, the product overflows no sooner than the result does.
    by_stirling = (z - 0.5) * (log(z) - 1) + (LOG_ROOT_TAU - 0.5 + stirling_remainder(z))
    y = where(z < STIRLING_START, by_taylor, by_stirling)

    # This form of the reflection formula relates `x` to `-x`, which unlike `1 - x` is exact.
    sine, _ = sin_and_cos_pi(z)
    y = where(is_reflected, log(math.pi / abs(z * sine)) - y, y)
    return where(isinf(x), x, where(_is_pole(x), math.inf, y))


def _digamma_difference(x: Tensor, base: Tensor | float, gap: Tensor) -> Tensor:
    """Return `digamma(x) - digamma(base)` for positive arguments, given `gap = x - base`.

    The recurrence moves both arguments up to where Stirling's series holds. Each pair of terms is
    subtracted by algebra, which leaves a multiple of `gap`, so nothing cancels when `gap` is small.
    """
    u = 1 / (x + STIRLING_START)
    v = 1 / (base + STIRLING_START)
    # Horner's rule for the series at `v * v`, and for its divided difference from there to `u * u`.
    series_at_base = 0 * v
    divided_difference = 0 * u
    for k, bernoulli in reversed(BERNOULLI.items()):
        series_at_base = series_at_base * (v * v) + bernoulli / k
        divided_difference = divided_difference * (u * u) + series_at_base
    total = log1p(gap * v) + gap / (x + STIRLING_START) * v * (0.5 + (u + v) * divided_difference)
    for k in reversed(range(STIRLING_START)):  # the recurrence's terms, from the smallest
        total = total + gap / (x + k) / (base + k)
    return total


def _digamma(x: Tensor) -> Tensor:
    """Return `digamma(x)` as `digamma(x) - digamma(_DIGAMMA_ZERO)`, to be accurate at that zero."""
    z = where(x < 0, 1 - x, x)
    y = _digamma_difference(z, _DIGAMMA_ZERO, gap=z - _DIGAMMA_ZERO - _DIGAMMA_ZERO_REMAINDER)
    sine, cosine = sin_and_cos_pi(x)
    # A negative pole has a different limit on each side. At 0, the sign of the zero picks a side.
    reflection = where(_is_pole(x), math.nan, y - math.pi * cosine / sine)
    return where(x < 0, reflection, where(x == 0, -1 / x, where(isinf(x), x, y)))


def _polygamma(x: Tensor, n: int) -> Tensor:
    """Return the `n`th derivative of `digamma`, for `n >= 1`.

    Up to its sign, that is the sum of `n! / (z + k) ** (n + 1)` over `k = 0, 1, ...`. The first
    terms are added one by one, and the Euler-Maclaurin formula gives the sum of all later terms.
    """
    z = where(x < 0, 1 - x, x)
    # The factorial goes inside each power, so that no power underflows before the result does.
    scale = math.factorial(n) ** (1 / (n + 1))
    w = z + STIRLING_START
    coefficients = [bernoulli * math.comb(k + n - 1, n - 1) for k, bernoulli in BERNOULLI.items()]
    total = (scale / w) ** n * (scale / n * (polynomial(w**-2, [1, *coefficients]) + n / 2 / w))
    for k in reversed(range(STIRLING_START)):  # from the smallest term
        total = total + (scale / (z + k)) ** (n + 1)

    sine, cosine = sin_and_cos_pi(x)
    reflection = -total - math.pi ** (n + 1) * polynomial(cosine / sine, _cotangent_derivative(n))
    sign = (-1) ** (n + 1)
    return where(_is_pole(x), sign * math.inf, where(x < 0, reflection, sign * total))


def _cotangent_derivative(n: int) -> np.ndarray:
    """Return the coefficients of the `n`th derivative of `cot`, as a polynomial in `cot` itself."""
    first_derivative = np.polynomial.Polynomial([-1, 0, -1])
    derivative = np.polynomial.Polynomial([0, 1])
    for _ in range(n):
        derivative = derivative.deriv() * first_derivative  # the chain rule
    return derivative.coef


def _betaln(a: Tensor, b: Tensor) -> Tensor:
    """Return `gammaln(a) + gammaln(b) - gammaln(a + b)`, without cancellation for large inputs."""
    # A pole of `gamma(a + b)` can cancel a pole of one argument. The limit is then the value with
    # that argument replaced by `1 - (a + b)`.
    poles_cancel = _is_pole(a + b) & (_is_pole(a) ^ _is_pole(b))
    a, b = (where(poles_cancel & _is_pole(x), 1 - (a + b), x) for x in (a, b))
    low = where(a < b, a, b)
    high = where(a < b, b, a)
    total = a + b
    ratio = low / high
    gammaln_low = gammaln_op(low)

    # Each large argument gets Stirling's series, with the parts that cancel removed by algebra.
    shared = stirling_remainder(high) - stirling_remainder(total) - (total - 0.5) * log1p(ratio)
    one_large = shared + low * (1 - log(high)) + gammaln_low
    both_large = shared + low * log(ratio) - log(low) / 2 + LOG_ROOT_TAU + stirling_remainder(low)
    direct = gammaln_low + (gammaln_op(high) - gammaln_op(total))

    are_both_large = low >= STIRLING_START
    # A negative `low` can make the total small, even though `high` is large.
    is_direct = (high < STIRLING_START) | (total < STIRLING_START)
    y = where(are_both_large, both_large, where(is_direct, direct, one_large))
    y = where((low > 0) & (high == math.inf), -math.inf, y)  # the limit, where the series give NaN
    return where(_is_pole(a) & _is_pole(b), math.inf, y)  # two poles outweigh the pole of the sum


def _betaln_derivative(a: Tensor, b: Tensor) -> Tensor:
    """Return the derivative of `betaln` with respect to `a`: `digamma(a) - digamma(a + b)`."""
    could_cancel = abs(b) < a  # which also makes both arguments of `digamma` positive
    without_cancellation = -_digamma_difference(a + b, a, gap=b)
    return where(could_cancel, without_cancellation, digamma_op(a) - digamma_op(a + b))


define("gammaln", _gammaln)
define("digamma", _digamma)
define("polygamma", _polygamma)
define("betaln", _betaln)
define("betaln_slope", _betaln_derivative)
