"""Definitions of the gamma function's family.

Each steps its argument up to where Stirling's series holds, and reflects a negative one.
"""

import math

import numpy as np

from unified_api.core import Tensor
from unified_api.core.context import define
from unified_api.ops.composites.series import LOG_ROOT_TAU, polynomial, sin_and_cos_pi
from unified_api.ops.elementwise import floor, isinf, log, log1p, round, where
from unified_api.ops.special import digamma_op, gammaln_op

LARGE = 10  # from here on, the Bernoulli numbers below give all the digits of a float64
BERNOULLI = {
    2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6,
    16: -3617 / 510, 18: 43867 / 798, 20: -174611 / 330,
}  # fmt: skip
_TAYLOR_TERMS = 28  # each is at most a quarter of the one before
_ROOT, _ROOT_ROUNDING = 1.4616321449683622, 9.549995429965697e-17  # `digamma` is 0 at their sum


def stirling_remainder(x: Tensor) -> Tensor:
    """`gammaln(x) - ((x - 0.5) * log(x) - x + LOG_ROOT_TAU)`, for a large `x`."""
    inverse = 1 / x
    return inverse * polynomial(inverse**2, [b / (k * (k - 1)) for k, b in BERNOULLI.items()])


def gammaln_near_two(t: Tensor) -> Tensor:
    """`gammaln(2 + t)` for `abs(t) <= 0.5`, by its Taylor series."""
    from scipy.special import zetac  # slow to import

    higher = [(-1) ** k * zetac(k) / k for k in range(2, _TAYLOR_TERMS)]
    return t * polynomial(t, [1 - np.euler_gamma, *higher])


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (x == floor(x))


def _gammaln(x: Tensor) -> Tensor:
    reflected = x < -0.5
    z = where(reflected, -x, x)
    whole = round(z)
    t = z - whole
    # Stepping to 2, and not up to `LARGE`, keeps the digits near the zeros at 1 and 2.
    factors = where(whole == 0, abs(z) * (1 + z), where(whole == 1, z, 1))
    for k in range(2, LARGE):
        factors = factors * where(k < whole, k + t, 1)
    small = gammaln_near_two(t) + where(whole < 2, -1, 1) * log(factors)
    large = (z - 0.5) * (log(z) - 1) + (LOG_ROOT_TAU - 0.5 + stirling_remainder(z))
    y = where(z < LARGE, small, large)
    y = where(reflected, log(math.pi / abs(z * sin_and_cos_pi(z)[0])) - y, y)
    return where(isinf(x), x, where(_is_pole(x), math.inf, y))


def _digamma_difference(x: Tensor, base: Tensor | float, gap: Tensor) -> Tensor:
    """`digamma(x) - digamma(base)` for positive ones, as a multiple of `gap`, their difference."""
    u, v = 1 / (x + LARGE), 1 / (base + LARGE)
    # Horner's rule for the series at `v * v`, and for its divided difference from there to `u * u`.
    at_base, divided = 0 * v, 0 * u
    for k, b in reversed(BERNOULLI.items()):
        at_base = at_base * (v * v) + b / k
        divided = divided * (u * u) + at_base
    total = log1p(gap * v) + gap / (x + LARGE) * v * (0.5 + (u + v) * divided)
    for k in reversed(range(LARGE)):
        total = total + gap / (x + k) / (base + k)
    return total


def _digamma(x: Tensor) -> Tensor:
    z = where(x < 0, 1 - x, x)
    y = _digamma_difference(z, _ROOT, z - _ROOT - _ROOT_ROUNDING)
    sine, cosine = sin_and_cos_pi(x)
    reflection = where(_is_pole(x), math.nan, y - math.pi * cosine / sine)
    return where(x < 0, reflection, where(x == 0, -1 / x, where(isinf(x), x, y)))


def _polygamma(x: Tensor, n: int) -> Tensor:
    z = where(x < 0, 1 - x, x)
    # `n! * sum((z + k) ** -(n + 1))`, with the factorial inside so that no power underflows early.
    scale = math.factorial(n) ** (1 / (n + 1))
    w = z + LARGE
    terms = [b * math.comb(k + n - 1, n - 1) for k, b in BERNOULLI.items()]
    total = (scale / w) ** n * (scale / n * (polynomial(w**-2, [1, *terms]) + n / 2 / w))
    for k in reversed(range(LARGE)):
        total = total + (scale / (z + k)) ** (n + 1)
    # Each derivative of the cotangent is a polynomial in it.
    slope = np.polynomial.Polynomial([0, 1])
    for _ in range(n):
        slope = slope.deriv() * np.polynomial.Polynomial([-1, 0, -1])
    sine, cosine = sin_and_cos_pi(x)
    reflection = -total - math.pi ** (n + 1) * polynomial(cosine / sine, slope.coef)
    sign = (-1) ** (n + 1)
    return where(_is_pole(x), sign * math.inf, where(x < 0, reflection, sign * total))


def _betaln(a: Tensor, b: Tensor) -> Tensor:
    # The pole of `gamma(a + b)` can cancel another, and the limit is then a reflection.
    cancels = _is_pole(a + b) & (_is_pole(a) ^ _is_pole(b))
    a, b = (where(cancels & _is_pole(x), 1 - (a + b), x) for x in (a, b))
    low, high, total = where(a < b, a, b), where(a < b, b, a), a + b
    ratio, first = low / high, gammaln_op(low)
    # Stirling's series for each large term, with the parts that cancel taken out.
    shared = stirling_remainder(high) - stirling_remainder(total) - (total - 0.5) * log1p(ratio)
    one_large = shared + low * (1 - log(high)) + first
    both_large = shared + low * log(ratio) - log(low) / 2 + LOG_ROOT_TAU + stirling_remainder(low)
    small = first + (gammaln_op(high) - gammaln_op(total))
    y = where(low >= LARGE, both_large, where((high < LARGE) | (total < LARGE), small, one_large))
    y = where((low > 0) & (high == math.inf), -math.inf, y)
    return where(_is_pole(a) & _is_pole(b), math.inf, y)


def _betaln_slope(a: Tensor, b: Tensor) -> Tensor:
    return where(abs(b) < a, -_digamma_difference(a + b, a, b), digamma_op(a) - digamma_op(a + b))


define("gammaln", _gammaln)
define("digamma", _digamma)
define("polygamma", _polygamma)
define("betaln", _betaln)
define("betaln_slope", _betaln_slope)
