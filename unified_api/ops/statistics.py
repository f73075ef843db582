"""Statistics that are composed of reductions, in forms that neither overflow nor cancel."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unified_api.core import Axes, Data, Ints, Tensor, dtypes
from unified_api.ops import elementwise
from unified_api.ops.elementwise import abs, clip, equal, exp, imag, log, real, sqrt, square
from unified_api.ops.markers import reassign, stop_gradient_op
from unified_api.ops.partial.deferred import deferrable
from unified_api.ops.reductions import max, mean, sum, widened
from unified_api.ops.shapes import as_axes
from unified_api.ops.tensor.conversion import cast, promote


@deferrable
def var(
    x: Data, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The variance over the given axes; by default, over all.

    The squared deviations are divided by their count less `correction`, NumPy's `ddof`. If that is
    not positive, the result is NaN.

    >>> ua.var(np.array([1.0, 2.0, 3.0]), correction=1)
    Tensor(1., dtype=float64)
    """
    tensor, axes = _operand("var", x, axis)
    variance = _mean_square(_deviations(tensor, axes), axes, correction)
    return _result(variance, tensor, axes, keepdims)


@deferrable
def std(
    x: Data, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """The square root of `var`. Where all elements are equal, it and its gradient are exactly 0."""
    tensor, axes = _operand("std", x, axis)
    deviations = _deviations(tensor, axes)
    if not tensor.size:
        return _result(_mean_square(deviations, axes, correction), tensor, axes, keepdims)
    # In units of the largest deviation, the squares neither overflow nor vanish.
    unit = max(abs(stop_gradient_op(deviations)), axes, keepdims=True)
    constant = cast(equal(unit, 0), unit.dtype)
    scale = unit + constant
    squared = lambda part: elementwise.norm_term_op(part, unit)
    variance = _mean_square(deviations / scale, axes, correction, squared)
    return _result(scale * sqrt(variance + constant) - constant, tensor, axes, keepdims)


@deferrable
def logsumexp(x: Data, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` without overflow. An entry of `-inf` adds nothing and gets no gradient.

    >>> ua.grad(ua.logsumexp)(np.array([1000.0, 1000.0, -np.inf]))
    Tensor([0.5, 0.5, 0. ], dtype=float64)
    """
    tensor, axes = _operand("logsumexp", x, axis)
    wide = widened(tensor)
    if not tensor.size:
        return log(sum(tensor, axes, keepdims=keepdims))
    peak = max(real(stop_gradient_op(wide)), axes, keepdims=True)
    # The largest float stands in for an infinity, so that `inf - inf` never comes up.
    largest = float(np.finfo(peak.dtype).max)
    if wide.dtype in dtypes.FLOATING:
        wide = reassign(clip(stop_gradient_op(wide), max=largest), wide)
    total = sum(exp(wide - clip(peak, -largest, largest)), axes, keepdims=True)
    # A row of `-inf` has the total 0. To `where` it would put a mask on every gradient upstream.
    result = log(total + equal(peak, -math.inf)) + peak
    return cast(_squeezed(result, axes, keepdims), tensor.dtype)


class Moments(NamedTuple):
    """The mean is `pivot + offset`, in two parts since one float would round it too coarsely.

    The deviations from the mean are `shifted - offset`. All four keep the axes of the input.
    """

    pivot: Tensor
    shifted: Tensor
    offset: Tensor
    variance: Tensor


def moments(x: Tensor, axes: Ints) -> Moments:
    """The statistics of a normalization, which would magnify any rounding of the mean.

    The pivot is a first estimate of the mean, and is exact if all elements are equal. No result
    depends on its value, so it needs no gradient.
    """
    fixed = stop_gradient_op(x)
    first = _first(fixed, axes)
    pivot = first + mean(fixed - first, axes, keepdims=True)
    shifted = x - pivot
    # These two sums can share a pass. The offset is too small for the difference to cancel.
    offset = mean(shifted, axes, keepdims=True)
    variance = mean(square(shifted), axes, keepdims=True) - square(offset)
    return Moments(pivot, shifted, offset, variance)


def _first(x: Tensor, axes: Ints) -> Tensor:
    return x[tuple(slice(1 if i in axes else None) for i in range(x.ndim))]


def _operand(name: str, x: Any, axis: Any) -> tuple[Tensor, Ints]:
    (tensor,) = promote(name, x, inexact=True)
    return tensor, as_axes(name, axis, len(tensor.spec.dims))


def _deviations(x: Tensor, axes: Ints) -> Tensor:
    """`x` less its mean. Starting from one of its elements makes equal ones give exactly 0."""
    x = widened(x)
    x = x - _first(stop_gradient_op(x), axes)
    return x - mean(x, axes, keepdims=True)


def _mean_square(
    x: Tensor, axes: Ints, correction: float, square: Callable[[Tensor], Tensor] = square
) -> Tensor:
    squares = square(real(x)) + square(imag(x)) if x.dtype in dtypes.COMPLEX else square(x)
    count = math.prod([x.shape[i] for i in axes])
    freedom = count - float(correction)
    return sum(squares, axes, keepdims=True) / (freedom if count and freedom > 0 else math.nan)


def _squeezed(y: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    return y if keepdims else y.reshape([n for i, n in enumerate(y.shape) if i not in axes])


def _result(y: Tensor, x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    return cast(_squeezed(y, axes, keepdims), dtypes.real_dtype(x.dtype))
