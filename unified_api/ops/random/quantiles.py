"""Quantile functions, which turn a uniform `u` in (0, 1) into a draw. All of them take float64.

This is inverse transform sampling. Unlike rejection sampling it needs no loop, and for a fixed `u`
the draw is a smooth function of the distribution's parameters. So the gradient of a draw is its
true derivative, which the gradient checker can confirm.

`ndtr` is the distribution function of the standard normal distribution, as in SciPy.
"""

import math

from unified_api.core import Tensor
from unified_api.ops.elementwise import clip, erf, exp, isinf, log, where
from unified_api.ops.elementwise_factory import elementwise_op
from unified_api.ops.markers import stop_gradient
from unified_api.ops.special import FLOAT64_ONLY, erfinv_op, log_ndtr_inverse_op, log_ndtr_op

_ROOT_TWO = math.sqrt(2)
# Below this magnitude, `erfinv` is well conditioned. Nearer to 1 it would magnify rounding errors.
_MAX_CENTRAL_ERF = 0.5

# `gamma_quantile(a, u)` is `log(x / a)`, where `x` is the quantile at `u` of the gamma distribution
# of shape `a`. `x` itself would underflow for a tiny shape, and round to `a` for a huge shape.
gamma_quantile_op = elementwise_op("gamma_quantile", FLOAT64_ONLY, inputs=2)
# `gamma_quantile_slope(a, r)` is the derivative of `r = gamma_quantile(a, u)` with respect to `a`.
gamma_quantile_slope_op = elementwise_op("gamma_quantile_slope", FLOAT64_ONLY, inputs=2)


def truncated_normal_quantile(
    u: Tensor, low: Tensor, high: Tensor, mean: Tensor, std: Tensor
) -> Tensor:
    """Return the quantile at `u` of a normal distribution that is restricted to `[low, high]`.

    In standard units, the result `z` solves `ndtr(z) = (1 - u) * ndtr(start) + u * ndtr(end)`.
    Near the mean that is solved with `erf`, which keeps the digits of a small `z`. Elsewhere it is
    solved with the logarithm of the nearer tail, which neither underflows nor rounds to 1.
    """
    start = _standardize_bound(low, mean, std)
    end = _standardize_bound(high, mean, std)
    erf_of_result = (1 - u) * erf(start / _ROOT_TWO) + u * erf(end / _ROOT_TWO)

    # A result above the mean is found as its mirror image below the mean.
    is_below_mean = erf_of_result < 0
    mirrored_z = _quantile_below_mean(
        start=where(is_below_mean, start, -end),
        end=where(is_below_mean, end, -start),
        start_weight=where(is_below_mean, 1 - u, u),
        end_weight=where(is_below_mean, u, 1 - u),
    )
    is_central = abs(erf_of_result) < _MAX_CENTRAL_ERF
    central_z = _ROOT_TWO * erfinv_op(erf_of_result)
    tail_z = where(is_below_mean, mirrored_z, -mirrored_z)
    z = where(is_central, central_z, tail_z)

    x = mean + std * z
    # Rounding may have crossed a bound. The result has the clipped value, and the gradient of `x`.
    return stop_gradient(clip(x, low, high)) + (x - stop_gradient(x))


def _standardize_bound(bound: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Return `(bound - mean) / std`. An infinite bound is a constant, to avoid NaN gradients."""
    return where(isinf(bound), stop_gradient(bound), (bound - mean) / std)


def _quantile_below_mean(
    start: Tensor, end: Tensor, start_weight: Tensor, end_weight: Tensor
) -> Tensor:
    """Return the `z <= 0` whose `ndtr` is `start_weight * ndtr(start) + end_weight * ndtr(end)`."""
    log_start, log_end = log_ndtr_op(start), log_ndtr_op(end)
    # As in `logsumexp`, a shift keeps the terms in range. It cancels, so it needs no gradient.
    shift = stop_gradient(log_end)
    # A bound of -inf adds nothing, and must not bring its infinite derivative into the gradient.
    start_term = where(isinf(log_start), 0, start_weight * exp(log_start - shift))
    log_p = shift + log(start_term + end_weight * exp(log_end - shift))
    # So far out that even the logarithm overflows, all the mass is at the bound nearer the mean.
    return where(isinf(log_end), end, log_ndtr_inverse_op(log_p))
