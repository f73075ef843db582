"""The definitions of the reductions and the running totals, from the primitives `sum` and `max`.

Products and running totals combine neighbouring elements in pairs, so the number of ops in their
definitions grows only with the logarithm of the length of an axis.
"""

import math
from collections.abc import Callable
from functools import partial

from unified_api.core import Ints, Tensor, dtypes
from unified_api.core.context import define
from unified_api.ops.creation import arange, ones
from unified_api.ops.elementwise import add, isnan, multiply, where
from unified_api.ops.manipulation import concat, moveaxis, reshape
from unified_api.ops.reductions import any_op, argmax_op, max_op, min_op, sum_op
from unified_api.ops.tensor.conversion import cast


def _reverse_order(x: Tensor) -> Tensor:
    """Return values that compare in the opposite order. Applied twice, this gives `x` back.

    Integers are inverted bitwise, since negating an unsigned or the most negative integer wraps.
    """
    return -x if x.spec.inexact else ~x


def _argmax(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    """Return the first flat position that holds the maximum, or the first that holds NaN."""
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    count = math.prod(shape)
    # If there is a NaN, the maximum is NaN too, and so equals nothing.
    is_largest = (x == max_op(x, axes=axes, keepdims=True)) | isnan(x)
    positions = where(is_largest, reshape(arange(count), shape), count)
    return min_op(positions, axes=axes, keepdims=keepdims)


def _prod(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    """Multiply in pairs of neighbours, whose products are the likeliest to stay in range."""
    if keepdims:
        result_shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    else:
        result_shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    count = math.prod([x.shape[axis] for axis in axes])
    factors = reshape(moveaxis(x, axes, range(len(axes))), (count, *result_shape))
    while len(factors) > 1:
        products = factors[:-1:2] * factors[1::2]
        has_unpaired_factor = len(factors) % 2 == 1
        factors = concat([products, factors[-1:]]) if has_unpaired_factor else products
    return factors[0] if count else ones(result_shape, x.dtype)


def _prefix_scan(combine: Callable[..., Tensor], x: Tensor, axis: int) -> Tensor:
    """Return the running totals along an axis, by a parallel scan whose work is linear.

    The totals at the odd positions are the running totals of the pairs of neighbours. The total at
    an even position is the total before it, combined with one more element.
    """
    x = moveaxis(x, axis, 0)
    if len(x) > 1:
        odd_totals = _prefix_scan(combine, combine(x[:-1:2], x[1::2]), 0)
        result = x.at[1::2].set(odd_totals)
        even_totals = combine(odd_totals[: (len(x) - 1) // 2], x[2::2])
        x = result.at[2::2].set(even_totals)
    return moveaxis(x, 0, axis)


define("min", lambda x, **attrs: _reverse_order(max_op(_reverse_order(x), **attrs)))
define("any", lambda x, **attrs: sum_op(cast(x, dtypes.int64), **attrs) > 0)
define("all", lambda x, **attrs: ~any_op(~x, **attrs))
define("argmax", _argmax)
define("argmin", lambda x, **attrs: argmax_op(_reverse_order(x), **attrs))
define("prod", _prod)
define("cumulative_sum", partial(_prefix_scan, add))
define("cumulative_prod", partial(_prefix_scan, multiply))
