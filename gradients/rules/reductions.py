"""Gradients of reductions, running totals and sorting."""

import math

from unified_api.core import Tensor
from unified_api.gradients.cotangents import Masked, selected
from unified_api.gradients.table import define
from unified_api.ops.arranging import flip, roll
from unified_api.ops.conversion import cast
from unified_api.ops.creation import ones_like, zeros_like
from unified_api.ops.cumulative import cumulative_prod, cumulative_sum
from unified_api.ops.elementwise import equal, not_equal
from unified_api.ops.indexing import along, gather_op, scatter_add_op
from unified_api.ops.manipulation import broadcast_to, concat, moveaxis, reshape
from unified_api.ops.reductions import sum_op, widened
from unified_api.ops.sorting import argsort_op


def with_kept_axes(reduced: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """A reduction's output, or its cotangent, shaped to broadcast against the input."""
    if reduced.ndim in (0, x.ndim):
        return reduced
    return reshape(reduced, [1 if i in axes else n for i, n in enumerate(x.shape)])


def _extremum(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Masked:
    chosen, g = equal(x, with_kept_axes(y, x, axes)), widened(with_kept_axes(g, x, axes))
    return selected(chosen, g / sum_op(cast(chosen, g.dtype), axes=axes, keepdims=True))


def _before(x: Tensor) -> Tensor:
    """For each position on the first axis, the product of the elements before it."""
    return cumulative_prod(x, 0, include_initial=True)[:-1]


# The definitions of these two multiply in pairs, which can overflow where the kernels do not.
def _prod(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    # The product of the others is what comes before times what comes after; `y / x` fails at 0.
    moved = moveaxis(x, axes, front := range(len(axes)))
    factors = reshape(moved, (math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :]))
    others = _before(factors) * _before(factors[::-1])[::-1]
    return with_kept_axes(g, x, axes) * moveaxis(reshape(others, moved.shape), front, axes)


def _cumulative_prod(g: Tensor, y: Tensor, x: Tensor, axis: int) -> Tensor:
    # Solve total[i] = g[i] + x[i + 1] * total[i + 1], doubling the reach at each step. Nothing is
    # divided, so zeros are right at every order.
    total, x = moveaxis(g, axis, 0), moveaxis(x, axis, 0)
    links, reach = x[1:], 1
    while reach < len(x):
        total = concat([total[:-reach] + links * total[reach:], total[-reach:]])
        links, reach = links[:-reach] * links[reach:], 2 * reach
    return moveaxis(_before(x) * total, 0, axis)


define("prod", _prod)
define("cumulative_prod", _cumulative_prod)
define("sum", lambda g, y, x, axes, keepdims: broadcast_to(with_kept_axes(g, x, axes), x.shape))
define("max", _extremum)
define("min", _extremum)
define("cumulative_sum", lambda g, y, x, axis: flip(cumulative_sum(flip(g, axis), axis), axis))


def _sort(g: Tensor, y: Tensor, x: Tensor, axis: int) -> Tensor:
    """Ties share evenly, so that `sort(x)[-1]` has the gradient of `max(x)`."""
    runs = along(x.shape, axis, cumulative_sum(not_equal(y, roll(y, 1, axis)), axis=axis) - 1)

    def run_totals(values: Tensor) -> Tensor:
        return gather_op(scatter_add_op(zeros_like(x), values, *runs), *runs)

    shared = run_totals(g) / run_totals(ones_like(x))
    return scatter_add_op(zeros_like(x), shared, *along(x.shape, axis, argsort_op(x, axis=axis)))


define("sort", _sort)
