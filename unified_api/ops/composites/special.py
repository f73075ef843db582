"""The definitions of the scaled Bessel functions, `sinc`, `logit` and a few smaller functions.

A definition writes an op in terms of simpler ops, for a backend that has no kernel for it. The
functions that are related to the gamma function are in `gamma.py`, and the functions of the normal
distribution are in `normal.py`.
"""

import functools
import math

import numpy as np

from unified_api.core import Tensor
from unified_api.core.context import define
from unified_api.ops.composites.series import polynomial, sin_and_cos_pi
from unified_api.ops.elementwise import cos, exp, isnan, log, log1p, sign, sqrt, where

# A Bessel function uses its power series where `abs(x)` is below the start, and its asymptotic
# series elsewhere. With these numbers of terms, both series reach float64's precision.
_BESSEL_ASYMPTOTIC_START = 22.0
_BESSEL_POWER_TERMS = 38
_BESSEL_ASYMPTOTIC_TERMS = 28

# `sinc` uses this many terms of its Taylor series where `abs(pi * x)` is below this radius. Its
# higher derivatives use more terms and a larger radius.
_SINC_TAYLOR_RADIUS = 1.5
_SINC_TAYLOR_TERMS = 12


def _scaled_bessel(order: int, x: Tensor, n: int = 0) -> Tensor:
    """Return the `n`th derivative of `exp(-abs(x)) * I(order, x)`.

    `I` is the modified Bessel function of the first kind. Its series are differentiated term by
    term, since the usual formulas for the derivatives subtract nearly equal values at a large `x`.
    """
    t = abs(x)
    by_power_series = exp(-t) * polynomial(t, _bessel_power_series(order, n))
    asymptotic_series = _bessel_asymptotic_series(order, n) / math.sqrt(math.tau)
    by_asymptotic_series = polynomial(1 / t, asymptotic_series) / sqrt(t) * t**-n
    y = where(t < _BESSEL_ASYMPTOTIC_START, by_power_series, by_asymptotic_series)
    is_odd_function = (order + n) % 2 == 1
    return sign(x) * y if is_odd_function else y


def _bessel_power_series(order: int, n: int) -> np.ndarray:
    """Return the coefficients of the polynomial `p`, from the constant term up.

    For a small `t`, the `n`th derivative of `exp(-t) * I(order, t)` is `exp(-t) * p(t)`.
    """
    coefficients = np.zeros(2 * _BESSEL_POWER_TERMS + order)
    for k in range(_BESSEL_POWER_TERMS):
        coefficient = 0.25**k / 2**order / math.factorial(k) / math.factorial(k + order)
        coefficients[2 * k + order] = coefficient
    for _ in range(n):  # by the product rule, each derivative replaces `p` by `p' - p`
        coefficients = np.append(np.polynomial.polynomial.polyder(coefficients), 0) - coefficients
    return coefficients


def _bessel_asymptotic_series(order: int, n: int) -> np.ndarray:
    """Return the coefficients `c` of the series for the `n`th derivative of `_scaled_bessel`.

    For a large `t`, that derivative is the sum of `c[k] * t ** -(k + n + 0.5) / sqrt(2 * pi)`.
    """
    k = np.arange(_BESSEL_ASYMPTOTIC_TERMS)
    ratios = ((2 * k[1:] - 1) ** 2 - 4 * order**2) / (8 * k[1:])  # of each term to the term before
    coefficients = np.cumprod(np.append(1.0, ratios), dtype=np.float64)
    for derivatives_taken in range(n):
        coefficients = coefficients * -(k + derivatives_taken + 0.5)
    return coefficients


def _sinc(x: Tensor, n: int) -> Tensor:
    """Return the `n`th derivative of `sin(pi * x) / (pi * x)`.

    A recurrence gives each derivative from the derivative before. It divides by `z = pi * x` at
    each step, which magnifies rounding errors near 0, so the Taylor series is used there.
    """
    z = math.pi * x
    parity = n % 2  # an even derivative has only even powers, and an odd derivative only odd powers
    powers = range(parity, 2 * (_SINC_TAYLOR_TERMS + n), 2)
    coefficients = [(-1) ** ((k + n) // 2) / (math.factorial(k) * (k + n + 1)) for k in powers]
    by_taylor = polynomial(z * z, coefficients) * z**parity

    # The recurrence is Leibniz's rule, applied to `z * f(z) = sin(z)`.
    sine, cosine = sin_and_cos_pi(x)
    by_recurrence = sine / z
    for k in range(1, n + 1):
        sine_derivative = (-1) ** (k // 2) * (cosine if k % 2 == 1 else sine)
        by_recurrence = (sine_derivative - k * by_recurrence) / z
    is_near_zero = abs(z) < max(_SINC_TAYLOR_RADIUS, n / 2)
    return math.pi**n * where(is_near_zero, by_taylor, by_recurrence)


def _logit(p: Tensor) -> Tensor:
    """Return `log(p / (1 - p))`.

    Near `p = 0.5` the result is near 0, so `log1p` is needed for accuracy. That form is used for
    every `p >= 0.25`, where `2 * p - 1` is exact.
    """
    return where(p < 0.25, log(p / (1 - p)), log1p((2 * p - 1) / (1 - p)))


define("i0e", functools.partial(_scaled_bessel, 0))
define("i1e", functools.partial(_scaled_bessel, 1))
define("i0e_derivative", functools.partial(_scaled_bessel, 0))
define("i1e_derivative", functools.partial(_scaled_bessel, 1))
define("sinc", _sinc)
# A turn is a full circle, or `2 * pi` radians.
define("cos_of_turns", lambda x: cos(math.tau * x))
define("logit", _logit)
# These two are 0 where `x` is 0, even if `y` is 0 or infinite, but they keep a NaN in `y`.
define("xlogy", lambda x, y: where((x == 0) & ~isnan(y), 0, x * log(y)))
define("xdivy", lambda x, y: where((x == 0) & ~isnan(y), 0, x / y))
