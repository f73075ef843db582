"""The definitions of the normal distribution's tails and of their inverses, in float64.

The names are SciPy's: `ndtr` is the standard normal distribution function, and `ndtri` is its
inverse. Everything here is built on the ops `erf` and `ndtr`. Each inverse refines a first guess by
Halley's method, which is Newton's method with a correction for the second derivative.
"""

import math

from unified_api.core import Tensor
from unified_api.core.context import define
from unified_api.ops.composites.series import LOG_ROOT_TAU, polynomial
from unified_api.ops.elementwise import erf, exp, log, log1p, sqrt, where
from unified_api.ops.nn.activations import normal_cdf_op
from unified_api.ops.special import log_ndtr_inverse_op, log_ndtr_op, log_ndtr_slope_op, ndtri_op

_ROOT_TWO = math.sqrt(2)
# Below this `x`, a continued fraction of this depth has converged. It takes over from `ndtr`, which
# underflows further out.
_TAIL_START = -6.0
_FRACTION_DEPTH = 22
_FAR_TAIL = 1e9  # beyond this, `log_ndtr(-x)` is `-x**2 / 2` to the last digit
_HALLEY_STEPS = 2  # each step triples the correct digits, and the first guesses have three

# Hastings's rational approximation of the quantile, from Abramowitz and Stegun, 26.2.23.
_HASTINGS_NUMERATOR = (2.515517, 0.802853, 0.010328)
_HASTINGS_DENOMINATOR = (1, 1.432788, 0.189269, 0.001308)


def _density_over_tail(x: Tensor) -> Tensor:
    """Return `density(x) / ndtr(x)` for `x < _TAIL_START`, by Laplace's continued fraction."""
    fraction = -x
    for k in range(_FRACTION_DEPTH, 0, -1):
        fraction = k / fraction - x
    return fraction


def _log_ndtr(x: Tensor) -> Tensor:
    """Return `log(ndtr(x))` from the smaller of the two tails, since the larger rounds to 1."""
    smaller_tail = normal_cdf_op(where(x < 0, x, -x))
    log_density = -x / 2 * x - LOG_ROOT_TAU  # halving first delays the overflow
    by_fraction = log_density - log(_density_over_tail(x))
    return where(
        x < _TAIL_START, by_fraction, where(x < 0, log(smaller_tail), log1p(-smaller_tail))
    )


def _log_ndtr_derivative(x: Tensor) -> Tensor:
    """Return `density(x) / ndtr(x)`. Far above the mean, the density is exactly 0."""
    quotient = exp(-x / 2 * x) / (math.sqrt(math.tau) * normal_cdf_op(x))
    return where(x < _TAIL_START, _density_over_tail(x), where(x > _FAR_TAIL, 0, quotient))


def _log_ndtr_inverse(log_p: Tensor) -> Tensor:
    """Return the `x` whose `log_ndtr` is `log_p`, for a probability of at most a half."""
    t = _ROOT_TWO * sqrt(-log_p)
    x = polynomial(t, _HASTINGS_NUMERATOR) / polynomial(t, _HASTINGS_DENOMINATOR) - t
    for _ in range(_HALLEY_STEPS):
        derivative = log_ndtr_slope_op(x)
        newton_step = (log_ndtr_op(x) - log_p) / derivative
        # The second derivative of `log_ndtr` is `-(x + derivative) * derivative`.
        x = x - newton_step / (1 + newton_step * (x + derivative) / 2)
    return where(t > _FAR_TAIL, -t, x)  # `-t` is exact there, and the polynomials may overflow


def _central_erfinv(y: Tensor) -> Tensor:
    """Return `erfinv(y)` for `abs(y) <= 0.5`. Going by way of a tail would round a small `y`."""
    half_root_pi = math.sqrt(math.pi) / 2
    # The first guess is three terms of the Maclaurin series.
    x = half_root_pi * y * polynomial(math.pi * y * y, [1, 1 / 12, 7 / 480])
    for _ in range(_HALLEY_STEPS):
        newton_step = (erf(x) - y) * half_root_pi * exp(x * x)
        # The second derivative of `erf` is `-2 * x` times its first derivative.
        x = x - newton_step / (1 + newton_step * x)
    return x


def _erfinv(y: Tensor) -> Tensor:
    """Return the inverse of `erf`, by `ndtri` for `abs(y) > 0.5`, where `1 - abs(y)` is exact."""
    negative_result = ndtri_op((1 - abs(y)) / 2) / _ROOT_TWO
    return where(abs(y) <= 0.5, _central_erfinv(y), where(y < 0, negative_result, -negative_result))


def _ndtri(p: Tensor) -> Tensor:
    """Return the inverse of `ndtr`.

    Between the quartiles `2 * p - 1` is exact, so `erfinv` is used. Elsewhere the result comes from
    the logarithm of the smaller tail.
    """
    negative_result = log_ndtr_inverse_op(log(where(p < 0.5, p, 1 - p)))
    central_result = _ROOT_TWO * _central_erfinv(2 * p - 1)
    return where(p < 0.25, negative_result, where(p <= 0.75, central_result, -negative_result))


define("erfc", lambda x: 2 * normal_cdf_op(-_ROOT_TWO * x))
define("erfinv", _erfinv)
define("log_ndtr", _log_ndtr)
define("log_ndtr_slope", _log_ndtr_derivative)
define("log_ndtr_inverse", _log_ndtr_inverse)
define("ndtri", _ndtri)
