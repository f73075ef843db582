"""Definitions of the special functions that belong to neither `gamma.py` nor `normal.py`."""

import functools
import math

import numpy as np

from unified_api.core import Tensor
from unified_api.core.context import define
from unified_api.ops.composites.series import polynomial, sin_and_cos_pi
from unified_api.ops.elementwise import cos, exp, isnan, log, log1p, sign, sqrt, where

# The power series has converged below this, and the asymptotic one above.
_BESSEL_SWITCH, _POWER_TERMS, _ASYMPTOTIC_TERMS = 22.0, 38, 28
_SINC_TERMS = 12


def _scaled_bessel(order: int, x: Tensor, n: int = 0) -> Tensor:
    """The `n`th derivative of `exp(-abs(x)) * I(order, x)`, from its series term by term."""
    power = np.zeros(2 * _POWER_TERMS + order)
    for k in range(_POWER_TERMS):
        power[2 * k + order] = 0.25**k / 2**order / math.factorial(k) / math.factorial(k + order)
    terms = np.arange(_ASYMPTOTIC_TERMS)
    ratios = ((2 * terms[1:] - 1) ** 2 - 4 * order**2) / (8 * terms[1:])
    asymptotic = np.cumprod(np.append(1.0, ratios), dtype=np.float64)
    for done in range(n):
        power = np.append(np.polynomial.polynomial.polyder(power), 0) - power
        asymptotic = asymptotic * -(terms + done + 0.5)
    t = abs(x)
    near = exp(-t) * polynomial(t, power)
    far = polynomial(1 / t, asymptotic / math.sqrt(math.tau)) / sqrt(t) * t**-n
    y = where(t < _BESSEL_SWITCH, near, far)
    return sign(x) * y if (order + n) % 2 else y


def _sinc(x: Tensor, n: int) -> Tensor:
    z = math.pi * x
    powers = range(n % 2, 2 * (_SINC_TERMS + n), 2)
    taylor = [(-1) ** ((k + n) // 2) / (math.factorial(k) * (k + n + 1)) for k in powers]
    near = polynomial(z * z, taylor) * z ** (n % 2)
    # Leibniz's rule on `z * f = sin(z)` gives each derivative from the one before.
    waves = sin_and_cos_pi(x)
    far = waves[0] / z
    for k in range(1, n + 1):
        far = ((-1) ** (k // 2) * waves[k % 2] - k * far) / z
    return math.pi**n * where(abs(z) < max(1.5, n / 2), near, far)


define("i0e", functools.partial(_scaled_bessel, 0))
define("i1e", functools.partial(_scaled_bessel, 1))
define("i0e_derivative", functools.partial(_scaled_bessel, 0))
define("i1e_derivative", functools.partial(_scaled_bessel, 1))
define("sinc", _sinc)
define("cos_of_turns", lambda x: cos(math.tau * x))
define("logit", lambda p: where(p < 0.25, log(p / (1 - p)), log1p((2 * p - 1) / (1 - p))))
define("xlogy", lambda x, y: where((x == 0) & ~isnan(y), 0, x * log(y)))
define("xdivy", lambda x, y: where((x == 0) & ~isnan(y), 0, x / y))
