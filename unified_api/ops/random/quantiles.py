"""Quantile functions, which turn a uniform `u` in (0, 1) into a draw. All take float64.

Unlike rejection, this needs no loop, and a draw is a smooth function of its parameters. So its
implicit gradient is its true derivative, which the gradient checker can confirm.
"""

import math

from unified_api.core import Tensor
from unified_api.ops.elementwise import clip, erf, exp, isinf, log, where
from unified_api.ops.elementwise_factory import elementwise_op
from unified_api.ops.markers import stop_gradient
from unified_api.ops.special import FLOAT64_ONLY, erfinv_op, log_ndtr_inverse_op, log_ndtr_op

_ROOT_TWO = math.sqrt(2)

# Of `a` and `u`: `log(x / a)`, where `x` is that quantile of the gamma distribution of shape `a`.
# `x` itself would underflow for a tiny shape, and round to `a` for a huge one.
gamma_quantile_op = elementwise_op("gamma_quantile", FLOAT64_ONLY, inputs=2)
# Of `a` and that result: its derivative in `a`.
gamma_quantile_slope_op = elementwise_op("gamma_quantile_slope", FLOAT64_ONLY, inputs=2)


def truncated_normal_quantile(
    u: Tensor, low: Tensor, high: Tensor, mean: Tensor, std: Tensor
) -> Tensor:
    """That of a normal distribution, given that it lies between the bounds."""
    start, end = (where(isinf(x), stop_gradient(x), (x - mean) / std) for x in (low, high))
    # `erf` of the result keeps its digits near 0, and the logarithm of a tail does elsewhere.
    centred = (1 - u) * erf(start / _ROOT_TWO) + u * erf(end / _ROOT_TWO)
    below = centred < 0  # the upper half is the lower one in a mirror
    far, near = where(below, start, -end), where(below, end, -start)
    tail = _lower_quantile(far, near, where(below, 1 - u, u), where(below, u, 1 - u))
    z = where(abs(centred) < 0.5, _ROOT_TWO * erfinv_op(centred), where(below, tail, -tail))
    x = mean + std * z
    # Rounding may have crossed a bound. Undoing that is no reason to change the gradient.
    return stop_gradient(clip(x, low, high)) + (x - stop_gradient(x))


def _lower_quantile(low: Tensor, high: Tensor, of_low: Tensor, of_high: Tensor) -> Tensor:
    """Where `ndtr` is `of_low * ndtr(low) + of_high * ndtr(high)`, if that is under a half."""
    log_low, log_high = log_ndtr_op(low), log_ndtr_op(high)
    # As in `logsumexp`, a constant shift keeps the terms in range and cancels in no gradient.
    peak = stop_gradient(log_high)
    from_low = where(isinf(log_low), 0, of_low * exp(log_low - peak))
    log_p = peak + log(from_low + of_high * exp(log_high - peak))
    return where(isinf(log_high), high, log_ndtr_inverse_op(log_p))
