"""The definition of the gamma distribution's quantile, and of its derivative in the shape `a`.

Both work on `r = log(x / a)`, whose density is `exp(_log_peak(a) - a * _excess(r))`. The smaller
tail at `r` is a power series where `x` is small, and a Gauss-Legendre sum elsewhere. The terms of
either lie along a new last axis, and their number is the same for every shape.
"""

import math

import numpy as np

from unified_api.core import Tensor
from unified_api.core.context import define
from unified_api.ops.composites.gamma import BERNOULLI, LARGE, gammaln_near_two, stirling_remainder
from unified_api.ops.composites.series import LOG_ROOT_TAU, polynomial
from unified_api.ops.elementwise import exp, expm1, hypot, log, log1p, maximum, minimum, sqrt, where
from unified_api.ops.markers import stop_gradient
from unified_api.ops.special import digamma_op, gammaln_op, ndtri_op

_SMALL, _TERMS = 2.0, 24  # for an `x` below that, the power series needs this many terms
_NODES = 32
_DECAY = 37.0  # a tail is integrated until its density has fallen by `exp(-_DECAY)`, or 1e-16
_HUGE = 1e6  # a shape at which logarithms of `gamma(a)` and `a**a` cancel too far to be of use
_HALLEY_STEPS = 3


def _excess(r: Tensor) -> Tensor:
    """`exp(r) - 1 - r`, without cancellation near 0."""
    series = r * r * polynomial(r, [1 / math.factorial(k) for k in range(2, 8)])
    return where(abs(r) < 0.01, series, expm1(r) - r)


def _gammaln_1p(a: Tensor) -> Tensor:
    """`gammaln(1 + a)`, for an `a` that may be lost in that sum."""
    return where(a < 0.5, gammaln_near_two(a) - log1p(a), gammaln_op(1 + a))


def _log_peak(a: Tensor) -> Tensor:
    stirling = log(a) / 2 - LOG_ROOT_TAU - stirling_remainder(a)
    return where(a < LARGE, a * (log(a) - 1) - gammaln_op(a), stirling)


def _log_peak_slope(a: Tensor) -> Tensor:
    stirling = 0.5 / a + polynomial(a**-2, [0, *(b / k for k, b in BERNOULLI.items())])
    return where(a < LARGE, log(a) - digamma_op(a), stirling)


def _series(a: Tensor, log_x: Tensor) -> tuple[Tensor, Tensor]:
    """The lower tail is `x**a / gamma(1 + a) * (1 + a * sum(terms))`. Those, and `a + k`."""
    k = np.arange(1.0, _TERMS + 1)
    shifted = a[..., None] + k
    return exp(log_x[..., None] * k) * np.cumprod(-1 / k) / shifted, shifted


def _quadrature(a: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes in the tail that leads away from 0, and their masses over the density at `r`."""
    # The log density falls by `a * (abs(expm1(r) * t) + exp(r) * _excess(t))` over a step of `t`.
    # A parabola gives the first estimate of the length over which it falls by `_DECAY`.
    rate, curvature = abs(a * expm1(r)), a * exp(r)
    length = 2 * _DECAY / (rate + hypot(rate, math.sqrt(2 * _DECAY) * sqrt(curvature)))
    side = where(r < 0, -1.0, 1.0)
    length = where(r < 0, length, minimum(length, log1p(_DECAY / curvature + length)))
    for _ in range(2):  # Newton's steps, which end at or past the true length
        missing = _DECAY - rate * length - curvature * _excess(side * length)
        length = length + missing / (rate + curvature * abs(expm1(side * length)))
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    a, r, reach = (x[..., None] for x in (a, r, stop_gradient(side * length)))
    t = reach * ((nodes + 1) / 2)
    fall = a * expm1(r) * t + a * exp(r) * _excess(t)
    return r + t, exp(-fall) * abs(reach) * (weights / 2)


def _first_guess(a: Tensor, u: Tensor) -> Tensor:
    wilson_hilferty = 3 * log1p(maximum(ndtri_op(u) / (3 * sqrt(a)) - 1 / (9 * a), -1))
    # The upper tail nears `x**a * exp(-x) / (gamma(a) * (x + 1 - a))`. Solve that for the `x` in
    # the exponent, with a rough one elsewhere.
    y = -log1p(-u) - gammaln_op(a)
    rough = 0.6 * y
    far_out = where(y > 0.5, log((y + a * log(rough) - log(rough + 1 - a)) / a), -math.inf)
    first_term = (log(u) + _gammaln_1p(a)) / a - log(a)  # of the series, which is a lower bound
    guess = maximum(first_term, where(a < 0.3, far_out, wilson_hilferty))
    return where(a < _HUGE, guess, wilson_hilferty)


def _gamma_quantile(a: Tensor, u: Tensor) -> Tensor:
    r, log_peak, log_a = _first_guess(a, u), _log_peak(a), log(a)
    for _ in range(_HALLEY_STEPS):  # on the logarithm of a tail, which is concave
        log_x, log_density = r + log_a, log_peak - a * _excess(r)
        by_series = a * log_x - _gammaln_1p(a) + log1p(a * _series(a, log_x)[0].sum(-1))
        by_nodes = log_density + log(_quadrature(a, r)[1].sum(-1))
        small = log_x < math.log(_SMALL)
        upper = where(small, by_series > math.log(0.9), r >= 0)
        log_tail = where(small, where(upper, log(-expm1(by_series)), by_series), by_nodes)
        slope = where(upper, -1.0, 1.0) * exp(log_density - log_tail)
        step = (log_tail - where(upper, log1p(-u), log(u))) / slope
        r = r - step / (1 + step * (a * expm1(r) + slope) / 2)
    return r


def _gamma_quantile_slope(a: Tensor, r: Tensor) -> Tensor:
    """The tail's derivative in `a` over the density, with the sign that keeps the tail constant."""
    small = r + log(a) < math.log(_SMALL)
    # The method that is not chosen gets a harmless point, or its NaN would reach a gradient.
    log_x, r = where(small, r + log(a), 0), where(small, 0, r)
    terms, shifted = _series(a, log_x)
    total = terms.sum(-1)
    growth = (log_x - digamma_op(1 + a)) * (1 + a * total) + total - a * (terms / shifted).sum(-1)
    nodes, masses = _quadrature(a, r)
    moment = ((_log_peak_slope(a)[..., None] - _excess(nodes)) * masses).sum(-1)
    return where(small, -(exp(exp(log_x)) * growth + 1) / a, where(r < 0, -moment, moment))


define("gamma_quantile", _gamma_quantile)
define("gamma_quantile_slope", _gamma_quantile_slope)
