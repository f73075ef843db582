"""Quantile functions, which turn a uniform `u` in (0, 1) into a draw. All take float64.

Unlike rejection, this needs no loop, and a draw is a smooth function of its parameters. So its
implicit gradient is its true derivative, which the gradient checker can confirm.
"""

import math

from unified_api.core import Tensor
from unified_api.ops.elementwise import clip, elementwise_op, erf, exp, isinf, log, where
from unified_api.ops.markers import stop_gradient
from unified_api.ops.special import DOUBLE, erfinv_op, log_ndtr_inverse_op, log_ndtr_op

_ROOT_TWO = math.sqrt(2)

# Of `a` and `u`: `log(x / a)`, where `x` is that quantile of the gamma distribution of shape `a`.
# `x` itself would underflow for a tiny shape, and round to `a` for a huge one.
gamma_quantile_op = elementwise_op("gamma_quantile", DOUBLE, inputs=2)
# Of `a` and that result: its derivative in `a`.
gamma_quantile_slope_op = elementwise_op("gamma_quantile_slope", DOUBLE, inputs=2)


def truncated_normal_quantile(
    u: Tensor, low: Tensor, high: Tensor, mean: Tensor, std: Tensor
) -> Tensor:
    """That of a normal distribution, given that it lies between the bounds."""
    start, end = (where(isinf(x), stop_gradient(x), (x - mean) / std) for x in (low, high))
    # `erf` of the result keeps its digits near 0, and the logarithm of a tail does elsewhere.
    centred = (1 - u) * erf(start / _ROOT_TWO) + u * erf(end / _ROOT_TWO)
    sign = where(centred < 0, 1.0, -1.0)
    far, near = where(centred < 0, start, -end), where(centred < 0, end, -start)
    tail = sign * _lower_quantile(where(centred < 0, u, 1 - u), far, near)
    x = mean + std * where(abs(centred) < 0.5, _ROOT_TWO * erfinv_op(centred), tail)
    # Rounding may have crossed a bound. Undoing that is no reason to change the gradient.
    return stop_gradient(clip(x, low, high)) + (x - stop_gradient(x))


def _lower_quantile(u: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Where `ndtr` is `(1 - u) * ndtr(low) + u * ndtr(high)`, if that is under a half."""
    log_low, log_high = log_ndtr_op(low), log_ndtr_op(high)
    ratio = where(isinf(log_low), 0, exp(log_low - log_high))
    return where(isinf(log_high), high, log_ndtr_inverse_op(log_high + log(u + (1 - u) * ratio)))
