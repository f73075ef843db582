"""The definitions of the gamma distribution's quantile, and of its derivative with respect to `a`.

`a` is the distribution's shape parameter. The lower tail at `x` is the probability of a value below
`x`, and the upper tail is the probability of a value above it.

The quantile `x` can underflow or round to `a`, so both definitions work on `r = log(x / a)`, in
float64. The density of `r` is `exp(_log_peak(a) - a * _exp_remainder(r))`, and peaks at 0.

The quantile is found by Halley's method on the logarithm of a tail's probability. Where `x` is
small, the lower tail is a power series. Elsewhere, Gauss-Legendre quadrature integrates the tail
that leads away from the peak. Either method lays its terms along a new last axis. The numbers of
terms and of steps are fixed, so the definitions have no loop that depends on values.
"""

import math

import numpy as np

from unified_api.core import Tensor
from unified_api.core.context import define
from unified_api.ops.composites.gamma import (
    BERNOULLI,
    STIRLING_START,
    gammaln_near_two,
    stirling_remainder,
)
from unified_api.ops.composites.series import LOG_ROOT_TAU, polynomial
from unified_api.ops.elementwise import exp, expm1, hypot, log, log1p, maximum, minimum, sqrt, where
from unified_api.ops.markers import stop_gradient
from unified_api.ops.special import digamma_op, gammaln_op, ndtri_op

# The power series alternates, so it would cancel for a larger `x`. At this `x`, the last of these
# terms is below float64's precision.
_MAX_X_FOR_SERIES = 2.0
_SERIES_TERMS = 24
# Above this probability, the logarithm of the lower tail is too flat, so the upper tail is used.
_MAX_LOWER_TAIL = 0.9

_QUADRATURE_NODES = 32
_LOG_DECAY = 37.0  # a tail is integrated until its density has fallen by `exp(-37)`, or 1e-16
_NEWTON_STEPS = 2  # for the length of that interval, which need only be long enough

_HALLEY_STEPS = 3  # each step triples the correct digits of the first guess
_MIN_SHAPE_FOR_WILSON_HILFERTY = 0.3  # for a smaller shape, the distribution is too skewed for it
_MIN_EXPONENT_FOR_UPPER_GUESS = 0.5  # the upper tail's asymptotic form is no guide nearer to 0
_MAX_SHAPE_FOR_LOWER_GUESS = 1e6  # beyond this, the logarithms of `gamma(a)` and `a**a` cancel

# Below this magnitude, `expm1(r) - r` would cancel, and six terms of its series are enough.
_MAX_R_FOR_TAYLOR = 0.01


def _exp_remainder(r: Tensor) -> Tensor:
    """Return `exp(r) - 1 - r`, without cancellation near 0."""
    taylor = r * r * polynomial(r, [1 / math.factorial(k) for k in range(2, 8)])
    return where(abs(r) < _MAX_R_FOR_TAYLOR, taylor, expm1(r) - r)


def _gammaln_1p(a: Tensor) -> Tensor:
    """Return `gammaln(1 + a)`, accurately for an `a` so small that `1 + a` would round it away."""
    return where(a < 0.5, gammaln_near_two(a) - log1p(a), gammaln_op(1 + a))


def _log_peak(a: Tensor) -> Tensor:
    """Return the log density of `r` at 0. Stirling's series avoids cancellation at large `a`."""
    by_stirling = log(a) / 2 - LOG_ROOT_TAU - stirling_remainder(a)
    return where(a < STIRLING_START, a * (log(a) - 1) - gammaln_op(a), by_stirling)


def _log_peak_derivative(a: Tensor) -> Tensor:
    """Return the derivative of `_log_peak`, which is `log(a) - digamma(a)`."""
    coefficients = [bernoulli / k for k, bernoulli in BERNOULLI.items()]
    by_stirling = 0.5 / a + polynomial(a**-2, [0, *coefficients])
    return where(a < STIRLING_START, log(a) - digamma_op(a), by_stirling)


def _series_terms(a: Tensor, log_x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the terms `(-x)**k / k! / (a + k)` for `k = 1, 2, ...`, and their divisors `a + k`.

    The lower tail at `x` is `x**a / gamma(1 + a) * (1 + a * sum(terms))`.
    """
    k = np.arange(1.0, _SERIES_TERMS + 1)
    divisors = a[..., None] + k
    return exp(log_x[..., None] * k) * np.cumprod(-1 / k) / divisors, divisors


def _tail_quadrature(a: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nodes and the masses that integrate the tail that leads from `r` away from 0.

    A node's mass is its quadrature weight times the density there, so the masses sum to the tail.
    They are divided by the density at `r`, so that they do not underflow far out in a tail.
    """
    # Over a step of `t`, the log density falls by `rate * abs(t) + curvature * _exp_remainder(t)`.
    # A parabola gives the first estimate of the length over which it falls by `_LOG_DECAY`.
    rate = abs(a * expm1(r))
    curvature = a * exp(r)
    length = 2 * _LOG_DECAY / (rate + hypot(rate, math.sqrt(2 * _LOG_DECAY) * sqrt(curvature)))
    direction = where(r < 0, -1.0, 1.0)
    # In the upper tail the fall is exponential, so the parabola can overshoot by far.
    length = where(r < 0, length, minimum(length, log1p(_LOG_DECAY / curvature + length)))
    for _ in range(_NEWTON_STEPS):  # the fall is convex, so a step ends at or past the true length
        shortfall = _LOG_DECAY - rate * length - curvature * _exp_remainder(direction * length)
        length = length + shortfall / (rate + curvature * abs(expm1(direction * length)))

    # The integral does not depend on where it is cut off, so the length needs no gradient.
    signed_length = stop_gradient(direction * length)
    a, r, signed_length = (x[..., None] for x in (a, r, signed_length))
    nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_NODES)  # for the interval [-1, 1]
    t = signed_length * ((nodes + 1) / 2)
    fall = a * expm1(r) * t + a * exp(r) * _exp_remainder(t)
    return r + t, exp(-fall) * abs(signed_length) * (weights / 2)


def _first_guess(a: Tensor, u: Tensor) -> Tensor:
    """Return an estimate of `r` at the probability `u`, from one of three approximations."""
    # Wilson and Hilferty's approximation takes the cube root of `x / a` to be normal. Where it
    # would make `x` negative, this guess is -inf, and the lower guess wins.
    wilson_hilferty = 3 * log1p(maximum(ndtri_op(u) / (3 * sqrt(a)) - 1 / (9 * a), -1))

    # The upper tail tends to `x**a * exp(-x) / (gamma(a) * (x + 1 - a))`. Solve that for the `x` in
    # the exponent, with a rough estimate in place of each other `x`.
    exponent = -log1p(-u) - gammaln_op(a)
    rough_x = 0.6 * exponent
    is_far_out = exponent > _MIN_EXPONENT_FOR_UPPER_GUESS
    upper_x = exponent + a * log(rough_x) - log(rough_x + 1 - a)
    upper_guess = where(is_far_out, log(upper_x / a), -math.inf)

    # The first term of the power series overestimates the lower tail, so it bounds `r` from below.
    lower_guess = (log(u) + _gammaln_1p(a)) / a - log(a)

    guess = where(a < _MIN_SHAPE_FOR_WILSON_HILFERTY, upper_guess, wilson_hilferty)
    guess = maximum(lower_guess, guess)
    return where(a < _MAX_SHAPE_FOR_LOWER_GUESS, guess, wilson_hilferty)


def _gamma_quantile(a: Tensor, u: Tensor) -> Tensor:
    """Return the `r` whose lower tail is `u`.

    The logarithm of either tail is concave in `r`, which suits Halley's method.
    """
    r = _first_guess(a, u)
    log_peak = _log_peak(a)
    log_a = log(a)
    for _ in range(_HALLEY_STEPS):
        log_x = r + log_a
        log_density = log_peak - a * _exp_remainder(r)

        log_leading_term = a * log_x - _gammaln_1p(a)
        terms, _ = _series_terms(a, log_x)
        log_lower_tail = log_leading_term + log1p(a * terms.sum(-1))
        _, masses = _tail_quadrature(a, r)
        by_quadrature = log_density + log(masses.sum(-1))

        uses_series = log_x < math.log(_MAX_X_FOR_SERIES)
        is_upper = where(uses_series, log_lower_tail > math.log(_MAX_LOWER_TAIL), r >= 0)
        by_series = where(is_upper, log(-expm1(log_lower_tail)), log_lower_tail)
        log_tail = where(uses_series, by_series, by_quadrature)

        derivative = where(is_upper, -1.0, 1.0) * exp(log_density - log_tail)
        log_target = where(is_upper, log1p(-u), log(u))
        newton_step = (log_tail - log_target) / derivative
        # The second derivative of `log_tail` is `-(a * expm1(r) + derivative) * derivative`.
        r = r - newton_step / (1 + newton_step * (a * expm1(r) + derivative) / 2)
    return r


def _gamma_quantile_derivative(a: Tensor, r: Tensor) -> Tensor:
    """Return the derivative of `r` with respect to `a`, at a fixed probability.

    By implicit differentiation, that is minus the lower tail's derivative in `a`, over the density.
    """
    uses_series = r + log(a) < math.log(_MAX_X_FOR_SERIES)
    # The method that is not chosen gets a harmless point, or its NaN would reach a gradient.
    log_x = where(uses_series, r + log(a), 0)
    r = where(uses_series, 0, r)

    # This is the lower tail's derivative at a fixed `x`, over its factor `x**a / gamma(1 + a)`.
    terms, divisors = _series_terms(a, log_x)
    total = terms.sum(-1)
    tail_derivative = (
        (log_x - digamma_op(1 + a)) * (1 + a * total) + total - a * (terms / divisors).sum(-1)
    )

    # The quadrature differentiates under the integral, by weighting each mass with the derivative
    # of its log density. The peak's derivative comes first, so that native code can fuse all the
    # work on the nodes into one loop, and need not store them.
    peak_derivative = _log_peak_derivative(a)[..., None]
    nodes, masses = _tail_quadrature(a, r)
    integral = ((peak_derivative - _exp_remainder(nodes)) * masses).sum(-1)

    # The `+ 1` turns the derivative of `log(x)` into the derivative of `log(x / a)`.
    by_series = -(exp(exp(log_x)) * tail_derivative + 1) / a
    by_quadrature = where(r < 0, -integral, integral)  # the upper tail moves against the lower tail
    return where(uses_series, by_series, by_quadrature)


define("gamma_quantile", _gamma_quantile)
define("gamma_quantile_slope", _gamma_quantile_derivative)
