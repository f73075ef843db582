"""Variances, standard deviations and `logsumexp`, composed of the reductions.

The textbook formulas overflow, or lose their digits to cancellation. So each function here first
shifts or scales its input by a value that the result does not depend on, and which therefore needs
no gradient.
"""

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
    """Return the variance of the elements along the given axes.

    Args:
        x: The values. Integers and booleans are converted to float64.
        axis: The axis or axes to reduce. By default, all of them.
        correction: The sum of squared deviations is divided by the number of elements less this.
            It is NumPy's `ddof`. Pass 1 for a sample's estimate, which is PyTorch's default.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        A tensor without the reduced axes, in the dtype of the real part of `x`. It is NaN if there
        are no elements, or no more than `correction`.

    Raises:
        ShapeError: If an axis is out of range or repeated.

    Example:
        >>> ua.var(np.array([1.0, 2.0, 3.0]), correction=1)
        Tensor(1., dtype=float64)
    """
    tensor, axes = _inexact_and_axes("var", x, axis)
    variance = _mean_square(_deviations(tensor, axes), axes, correction)
    return _real_result(variance, tensor, axes, keepdims)


@deferrable
def std(
    x: Data, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False
) -> Tensor:
    """Return the standard deviation along the given axes, which is the square root of `var`.

    Where all the elements are equal, the result and its gradient are exactly 0.

    Args:
        x: The values. Integers and booleans are converted to float64.
        axis: The axis or axes to reduce. By default, all of them.
        correction: The sum of squared deviations is divided by the number of elements less this.
            It is NumPy's `ddof`. Pass 1 for a sample's estimate, which is PyTorch's default.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        A tensor without the reduced axes, in the dtype of the real part of `x`. It is NaN if there
        are no elements, or no more than `correction`.

    Raises:
        ShapeError: If an axis is out of range or repeated.
    """
    tensor, axes = _inexact_and_axes("std", x, axis)
    deviations = _deviations(tensor, axes)
    if not tensor.size:
        return _real_result(_mean_square(deviations, axes, correction), tensor, axes, keepdims)
    # In units of the largest deviation, the squares neither overflow nor vanish.
    peak = max(abs(stop_gradient_op(deviations)), axes, keepdims=True)
    # This is 1 where all elements are equal, and otherwise 0. Adding it avoids a division by 0, and
    # the infinite derivative of `sqrt` at 0. It is subtracted again at the end.
    all_equal = cast(equal(peak, 0), peak.dtype)
    scale = peak + all_equal
    square_term = lambda part: elementwise.norm_term_op(part, peak)
    variance = _mean_square(deviations / scale, axes, correction, square_term)
    deviation = scale * sqrt(variance + all_equal) - all_equal
    return _real_result(deviation, tensor, axes, keepdims)


@deferrable
def logsumexp(x: Data, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return `log(sum(exp(x)))` along the given axes, even where `exp(x)` would overflow.

    An element of `-inf` adds nothing, and its gradient is 0.

    Args:
        x: The logarithms of the terms. Integers and booleans are converted to float64.
        axis: The axis or axes to reduce. By default, all of them.
        keepdims: Whether the reduced axes stay in the result, with size 1.

    Returns:
        A tensor of the dtype of `x`, without the reduced axes. It is `-inf` for no elements.

    Raises:
        ShapeError: If an axis is out of range or repeated.

    Example:
        >>> ua.grad(ua.logsumexp)(np.array([1000.0, 1000.0, -np.inf]))
        Tensor([0.5, 0.5, 0. ], dtype=float64)
    """
    tensor, axes = _inexact_and_axes("logsumexp", x, axis)
    wide = widened(tensor)
    if not tensor.size:
        return log(sum(tensor, axes, keepdims=keepdims))
    peak = max(real(stop_gradient_op(wide)), axes, keepdims=True)
    # The largest float stands in for an infinity, so that `inf - inf` never comes up.
    largest = float(np.finfo(peak.dtype).max)
    if wide.dtype in dtypes.FLOATING:  # `reassign` clips the values, and keeps their gradient
        wide = reassign(clip(stop_gradient_op(wide), max=largest), wide)
    total = sum(exp(wide - clip(peak, -largest, largest)), axes, keepdims=True)
    # A row of `-inf` has the total 0, where `log` has no finite derivative, so 1 is added there.
    # A `where` would work too, but would slow the gradient of every earlier op with its mask.
    result = log(total + equal(peak, -math.inf)) + peak
    return cast(_drop_axes(result, axes, keepdims), tensor.dtype)


class Moments(NamedTuple):
    """The mean and variance of a tensor `x` over some axes. Every field broadcasts against `x`.

    The mean is `pivot + offset`. It comes in two parts since one float would round it too coarsely.

    Attributes:
        pivot: A first estimate of the mean, which is exact if all the elements are equal.
        shifted: `x - pivot`. The deviations from the mean are `shifted - offset`.
        offset: The mean of `shifted`, which is the error of the pivot.
        variance: The mean of the squared deviations.
    """

    pivot: Tensor
    shifted: Tensor
    offset: Tensor
    variance: Tensor


def moments(x: Tensor, axes: Ints) -> Moments:
    """Return the mean and the variance of `x` over the axes, accurately enough to normalize `x`.

    A normalization divides by the standard deviation, which magnifies any rounding of the mean.
    """
    constant = stop_gradient_op(x)
    first = _first_elements(constant, axes)
    pivot = first + mean(constant - first, axes, keepdims=True)
    shifted = x - pivot
    # These two means can share a pass over memory. The offset is so small that subtracting its
    # square loses no digits.
    offset = mean(shifted, axes, keepdims=True)
    variance = mean(square(shifted), axes, keepdims=True) - square(offset)
    return Moments(pivot, shifted, offset, variance)


def _first_elements(x: Tensor, axes: Ints) -> Tensor:
    """Return the first element along each of the axes, which are kept with size 1."""
    return x[tuple(slice(0, 1) if axis in axes else slice(None) for axis in range(x.ndim))]


def _inexact_and_axes(name: str, x: Any, axis: Any) -> tuple[Tensor, Ints]:
    """Return `x` as a floating or complex tensor, and the axes that the user chose."""
    (tensor,) = promote(name, x, inexact=True)
    return tensor, as_axes(name, axis, len(tensor.spec.dims))


def _deviations(x: Tensor, axes: Ints) -> Tensor:
    """Return `x` less its mean, in at least single precision.

    Subtracting one of the elements first makes equal elements give exactly 0.
    """
    x = widened(x)
    x = x - _first_elements(stop_gradient_op(x), axes)
    return x - mean(x, axes, keepdims=True)


def _mean_square(
    x: Tensor, axes: Ints, correction: float, square: Callable[[Tensor], Tensor] = square
) -> Tensor:
    """Return `sum(abs(x) ** 2) / (count - correction)`, with `square` to square real tensors."""
    squares = square(real(x)) + square(imag(x)) if x.dtype in dtypes.COMPLEX else square(x)
    count = math.prod([x.shape[axis] for axis in axes])
    degrees_of_freedom = count - float(correction)
    is_defined = count > 0 and degrees_of_freedom > 0
    return sum(squares, axes, keepdims=True) / (degrees_of_freedom if is_defined else math.nan)


def _drop_axes(y: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    """Remove the reduced axes, which have size 1, unless `keepdims` is true."""
    if keepdims:
        return y
    return y.reshape([size for axis, size in enumerate(y.shape) if axis not in axes])


def _real_result(y: Tensor, x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    """Return the statistic `y` of `x` as the user gets it: in the real dtype of `x`."""
    return cast(_drop_axes(y, axes, keepdims), dtypes.real_dtype(x.dtype))
