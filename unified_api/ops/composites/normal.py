"""Definitions of the normal distribution's tails and of their inverses, from `erf` and `ndtr`."""

import math

from unified_api.core import Tensor
from unified_api.core.context import define
from unified_api.ops.composites.series import LOG_ROOT_TAU, polynomial
from unified_api.ops.elementwise import erf, exp, log, log1p, sqrt, where
from unified_api.ops.nn.activations import normal_cdf_op
from unified_api.ops.special import log_ndtr_inverse_op, log_ndtr_op, log_ndtr_slope_op, ndtri_op

_ROOT_TWO = math.sqrt(2)
_TAIL, _DEPTH = -6.0, 22  # below that, a continued fraction this deep has converged
_FAR = 1e9  # beyond this, `log_ndtr(-x)` is `-x**2 / 2` to the last digit
_HALLEY_STEPS = 2  # each triples the digits, and the first guesses have three


def _tail_slope(x: Tensor) -> Tensor:
    """The density over the distribution function, by Laplace's continued fraction."""
    fraction = -x
    for k in range(_DEPTH, 0, -1):
        fraction = k / fraction - x
    return fraction


def _log_ndtr(x: Tensor) -> Tensor:
    smaller = normal_cdf_op(where(x < 0, x, -x))
    tail = -x / 2 * x - LOG_ROOT_TAU - log(_tail_slope(x))
    return where(x < _TAIL, tail, where(x < 0, log(smaller), log1p(-smaller)))


def _log_ndtr_slope(x: Tensor) -> Tensor:
    body = exp(-x / 2 * x) / (math.sqrt(math.tau) * normal_cdf_op(x))
    return where(x < _TAIL, _tail_slope(x), where(x > _FAR, 0, body))


def _log_ndtr_inverse(log_p: Tensor) -> Tensor:
    t = _ROOT_TWO * sqrt(-log_p)
    # Hastings's approximation: Abramowitz and Stegun, 26.2.23.
    above, below = [2.515517, 0.802853, 0.010328], [1, 1.432788, 0.189269, 0.001308]
    x = polynomial(t, above) / polynomial(t, below) - t
    for _ in range(_HALLEY_STEPS):
        slope = log_ndtr_slope_op(x)
        step = (log_ndtr_op(x) - log_p) / slope
        x = x - step / (1 + step * (x + slope) / 2)
    return where(t > _FAR, -t, x)


def _central_erfinv(y: Tensor) -> Tensor:
    """For `abs(y) <= 0.5`, where going by way of a tail would lose the digits of a small `y`."""
    half_root_pi = math.sqrt(math.pi) / 2
    x = half_root_pi * y * polynomial(math.pi * y * y, [1, 1 / 12, 7 / 480])
    for _ in range(_HALLEY_STEPS):
        step = (erf(x) - y) * half_root_pi * exp(x * x)
        x = x - step / (1 + step * x)
    return x


def _erfinv(y: Tensor) -> Tensor:
    tail = ndtri_op((1 - abs(y)) / 2) / _ROOT_TWO
    return where(abs(y) <= 0.5, _central_erfinv(y), where(y < 0, tail, -tail))


def _ndtri(p: Tensor) -> Tensor:
    tail = log_ndtr_inverse_op(log(where(p < 0.5, p, 1 - p)))
    centre = _ROOT_TWO * _central_erfinv(2 * p - 1)
    return where(p < 0.25, tail, where(p <= 0.75, centre, -tail))


define("erfc", lambda x: 2 * normal_cdf_op(-_ROOT_TWO * x))
define("erfinv", _erfinv)
define("log_ndtr", _log_ndtr)
define("log_ndtr_slope", _log_ndtr_slope)
define("log_ndtr_inverse", _log_ndtr_inverse)
define("ndtri", _ndtri)
