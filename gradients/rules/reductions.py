"""The VJPs of reductions, cumulative sums and products, and sorting.

In each formula, `g` is the cotangent of the output `y`, and `x` is the input.
"""

import math
from dataclasses import replace

import numpy as np

from unified_api.core import Tensor
from unified_api.gradients.analysis.traits import MOVES, Traits
from unified_api.gradients.cotangents import Masked, selected
from unified_api.gradients.table import define
from unified_api.ops.arranging import flip, roll
from unified_api.ops.creation import ones_like, zeros_like
from unified_api.ops.cumulative import cumulative_prod, cumulative_sum
from unified_api.ops.elementwise import abs, equal, floor, isfinite, log2, maximum, not_equal, where
from unified_api.ops.indexing.declarations import gather_op, scatter_add_op
from unified_api.ops.indexing.reads import indices_along_axis
from unified_api.ops.manipulation import broadcast_op, concat, moveaxis, reshape
from unified_api.ops.markers import stop_gradient_op
from unified_api.ops.reductions import max_op, sum_op, widened
from unified_api.ops.sorting import argsort_op
from unified_api.ops.tensor.conversion import cast

# The largest of `_scales` stays this many bits below overflow, to leave room for the cotangent.
_HEADROOM_BITS = 24
_EXTREMUM = Traits(rowwise=True, chooses=True, keeps_infinity=True)


def _with_kept_axes(reduced: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Return a reduction's output, or its cotangent, shaped to broadcast against the input."""
    if reduced.spec.ndim in (0, x.spec.ndim):
        return reduced
    return reshape(reduced, [1 if i in axes else n for i, n in enumerate(x.shape)])


def _sum(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    g = _with_kept_axes(g, x, axes)
    return g if g.spec.shape == x.spec.shape else broadcast_op(g, shape=x.spec.shape)


def _extremum(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Masked:
    """The formula for `max` and `min`, in which tied entries share the cotangent evenly."""
    chosen = equal(x, _with_kept_axes(y, x, axes))
    g = widened(_with_kept_axes(g, x, axes))  # half precision could not count many ties
    return selected(chosen, g / sum_op(cast(chosen, g.dtype), axes=axes, keepdims=True))


def _products_before(x: Tensor) -> Tensor:
    """Return, for each position on the first axis, the product of the elements before it."""
    return cumulative_prod(x, 0, include_initial=True)[:-1]


def _prod(g: Tensor, y: Tensor, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    """Return `g` times the product of the other factors.

    That product is taken as the factors before times the factors after, since `y / x` fails at 0.
    """
    front = range(len(axes))
    moved = moveaxis(x, axes, front)
    factors = reshape(moved, (math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :]))
    others = _products_before(factors) * _products_before(factors[::-1])[::-1]
    return _with_kept_axes(g, x, axes) * moveaxis(reshape(others, moved.shape), front, axes)


def _scales(x: Tensor) -> Tensor:
    """Return powers of 2, at least 1, that follow the running products on the first axis.

    If the products would come near overflow, all the scales are lowered by the same factor.
    """
    bits = log2(abs(stop_gradient_op(x)))
    bits = cumulative_sum(where(isfinite(bits), bits, 0), 0)
    max_bits = np.finfo(bits.dtype).maxexp - _HEADROOM_BITS
    excess = max_op(bits, axes=(0,), keepdims=True) - max_bits
    return 2.0 ** floor(maximum(bits - maximum(excess, 0), 0))


def _cumulative_prod(g: Tensor, y: Tensor, x: Tensor, axis: int) -> Tensor:
    """Return the cotangent of `x`: for each `i`, the product of `x[:i]` times `total[i]`.

    The totals solve `total[i] = g[i] + x[i + 1] * total[i + 1]`, by a parallel scan that doubles
    its reach at each step. Nothing is divided by `x`, so zeros are right at every order. Each total
    is scaled up by its running product, or small factors that follow large ones would underflow.
    """
    if not x.size:
        return g
    x = widened(moveaxis(x, axis, 0))
    scales = _scales(x)
    total = moveaxis(g, axis, 0) * scales
    factors = x[1:] * (scales[:-1] / scales[1:])  # from `total[i + reach]` to `total[i]`
    reach = 1
    while reach < len(x):
        total = concat([total[:-reach] + factors * total[reach:], total[-reach:]])
        factors = factors[:-reach] * factors[reach:]
        reach *= 2
    return moveaxis(_products_before(x) / scales * total, 0, axis)


# These two ops are not differentiated through their definitions, which multiply in pairs and so
# can overflow where the kernels do not.
define("prod", _prod, traits=Traits(rowwise=True))
define("cumulative_prod", _cumulative_prod)

define("sum", _sum, traits=replace(MOVES, adds_up=True))
define("max", _extremum, traits=_EXTREMUM)
define("min", _extremum, traits=_EXTREMUM)
define(
    "cumulative_sum",
    lambda g, y, x, axis: flip(cumulative_sum(flip(g, axis), axis), axis),
    traits=MOVES,
)


def _sort(g: Tensor, y: Tensor, x: Tensor, axis: int) -> Tensor:
    """Send each cotangent back to where its entry came from.

    Each run of equal values shares its cotangents evenly, so that `sort(x)[-1]` has the gradient of
    `max(x)`.
    """
    run_numbers = cumulative_sum(not_equal(y, roll(y, 1, axis)), axis=axis) - 1
    runs = indices_along_axis(x.shape, axis, run_numbers)

    def run_totals(values: Tensor) -> Tensor:
        return gather_op(scatter_add_op(zeros_like(x), values, *runs), *runs)

    shared = run_totals(g) / run_totals(ones_like(x))
    original_places = indices_along_axis(x.shape, axis, argsort_op(x, axis=axis))
    return scatter_add_op(zeros_like(x), shared, *original_places)


define("sort", _sort, traits=replace(MOVES, cheap=False))
